"""What `build` needs to know of the photos, without decoding one."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from logitcache.config.build import BuildConfig
from logitcache.config.data import DataConfig
from logitcache.data import discovery, tags
from logitcache.data.listing import Listing
from logitcache.data.locate import HASH_ALL_BYTES
from logitcache.data.media import modalities
from logitcache.stages.build.project import LABELS, key_of


@dataclass(frozen=True)
class Photos:
    count: int
    labelled: int
    classes: list[str]
    are_tagged: bool
    files_key: str  # changes with any file
    labels_key: str
    data: Any  # the source that has labels, if any has
    unlabelled: list[Any]
    keys: dict[str, Any]  # how the user has said that they are read

    @classmethod
    def of(cls, config: BuildConfig, project: Path) -> Self:
        labels = config.labels or (project / LABELS if (project / LABELS).is_file() else None)
        data: Any
        data, unlabelled = (labels, [config.data]) if labels else (config.data, [])
        listings = discovery.listings_of(data, unlabelled, config)
        stated_labels = [label for listing in listings for label in listing.labels]
        names = list(_names(listings))
        stated = sorted((name, str(label)) for name, label in zip(names, stated_labels) if label is not None)
        if not stated:
            data, unlabelled = None, [config.data]
        given = {key: getattr(config, key) for key in DataConfig.model_fields if key in config.model_fields_set}
        return cls(
            count=len(names),
            labelled=len(stated),
            classes=sorted(tags.classes_in(stated_labels)),
            are_tagged=config.lists_tags or any(isinstance(label, tags.Tags) for label in stated_labels),
            files_key=key_of(sorted(names), given),
            labels_key=key_of(stated),
            data=data,
            unlabelled=unlabelled,
            keys=given,
        )

    @property
    def flags(self) -> dict[str, Any]:
        return {"data": self.data, "unlabelled": self.unlabelled}


def _names(listings: list[Listing]) -> Iterator[str]:
    """One for each file, which is the same on any machine: its hash; or in large data, its name and size."""
    sizes = [[stat.size or 0 for stat in listing.root.stat(listing.keys, listing.spans)] for listing in listings]
    is_large = sum(map(sum, sizes)) > HASH_ALL_BYTES
    for listing, own in zip(listings, sizes):
        if is_large or listing.root.is_distant:
            yield from (f"{key} {size}" for key, size in zip(listing.keys, own))
        else:
            yield from map(str, modalities.hashes(listing.root, listing.keys, listing.spans))
