"""A cache's store together with the meaning of its records."""

import functools
from dataclasses import replace

from logitcache.cache import manifest as manifests
from logitcache.cache.codec import Columns
from logitcache.cache.manifest import Manifest
from logitcache.cache.store import Store
from logitcache.remote.url import Location
from logitcache.targets import Targets
from logitcache.targets.kind import TargetSpec


def spec_of(manifest: Manifest) -> TargetSpec:
    return TargetSpec(
        manifest.topk,
        len(manifest.classes),
        manifest.absent,
        manifest.embeddings,
        manifest.embedding_size,
        multi_label=manifest.multi_label,
    )


class TargetStore(Store):
    def __init__(self, folder: Location) -> None:
        super().__init__(folder)
        self.layout = Targets(spec_of(self.manifest))
        """Enough to encode, compare and describe records. It needs no head.bin."""
        if not self.layout.kinds or self.layout.columns() != self.manifest.columns:
            raise manifests.damaged(folder, "its columns do not fit its settings")

    @functools.cached_property
    def targets(self) -> Targets:
        """With the teacher's head, for decoding."""
        return Targets(replace(spec_of(self.manifest), head=self.head()))

    def validate(self, columns: Columns) -> None:
        for kind in self.layout.kinds:
            kind.validate(columns)
