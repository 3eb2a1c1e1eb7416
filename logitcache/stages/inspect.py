"""`inspect`: what a cache holds and lacks, and what its records say about the labels."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from logitcache import outputs
from logitcache.cache import recorded
from logitcache.cache.local import Local
from logitcache.cache.recorded import Recording, RecordResult
from logitcache.cache.store import Store, label_index, stored_samples
from logitcache.config.commands import InspectConfig
from logitcache.errors import ConfigError


@dataclass(frozen=True)
class InspectResult:
    cache: str
    samples: int
    labelled: int
    skipped: list[str]
    classes: int
    topk: int
    embeddings: str | None
    """Their format."""
    embedding_size: int
    epochs: int
    """Complete ones."""
    incomplete_epochs: list[int]
    records: int
    bytes: int
    teachers: list[str]
    img_size: tuple[int, int]
    precision: str
    seed: int
    recipe: dict[str, Any]
    written: list[str]
    """The page and the lists of images, if asked for."""
    task: str = "single"
    teacher_map: float | None = None
    """For a multi-label cache with labels: percent, on stored views that mostly show one image."""


def inspect(config: InspectConfig) -> InspectResult | RecordResult:
    if config.run and not config.html:
        raise ConfigError("--run adds to the page, so it needs --html FILE.")
    outputs.require_free(config, "html", "suspects", "to_label")
    store = recorded.open_either(config.cache, Store)
    if isinstance(store, Recording):
        if config.html or config.suspects or config.to_label:
            raise ConfigError(f"{config.cache} is from `logitcache.record`, so it has no classes for a page or a list.")
        return store.result()
    manifest, complete = store.manifest, store.complete_epochs()
    result = InspectResult(
        cache=str(config.cache),
        samples=sum(store.sizes),
        labelled=int(np.count_nonzero(stored_samples(store).labelled(label_index(manifest)))),
        skipped=sorted({key for segment in store.segments for key in segment.skipped}),
        classes=len(manifest.classes),
        topk=manifest.topk,
        embeddings=manifest.embeddings,
        embedding_size=manifest.embedding_size,
        epochs=len(complete),
        incomplete_epochs=sorted({*range(Local.read(store.folder).epochs), *store.started_epochs()} - set(complete)),
        records=store.record_count(),
        bytes=store.disk_bytes(),
        teachers=[info.name for info in manifest.teachers],
        img_size=manifest.size,
        precision=manifest.precision,
        seed=manifest.seed,
        recipe=manifest.recipe.in_use(),
        written=[],
        task=manifest.task,
    )
    # Only these two read records, which takes torch.
    if manifest.multi_label:
        from logitcache.report.tag_evidence import mean_precision
        from logitcache.targets.store import TargetStore

        result = replace(result, teacher_map=mean_precision(TargetStore(config.cache)))
    if config.html or config.suspects or config.to_label:
        from logitcache.report import writing

        result = replace(result, written=writing.write(config))
    return result
