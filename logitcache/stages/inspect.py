"""`inspect`: what a cache holds and lacks, and what its records say about the labels."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from logitcache import console, files
from logitcache.cache.local import Local
from logitcache.config.commands import InspectConfig
from logitcache.data.source import NOUNS
from logitcache.errors import CacheError, ConfigError, counted
from logitcache.replay import open_cache, probes
from logitcache.report import evidence as evidences
from logitcache.report import guesses as guessing
from logitcache.report import page, tag_evidence
from logitcache.report.evidence import Evidence
from logitcache.report.tag_evidence import Doubts
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.targets.store import TargetStore
from logitcache.text import write_rows

MAX_SUSPECTS = 100_000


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


@puts_back_settings
def inspect(config: InspectConfig) -> InspectResult:
    if config.run and not config.html:
        raise ConfigError("--run adds to the page, so it needs --html FILE.")
    store = TargetStore(config.cache)
    manifest, complete = store.manifest, store.complete_epochs()
    result = InspectResult(
        cache=str(config.cache),
        samples=sum(store.sizes),
        labelled=int(np.count_nonzero(open_cache.stored_samples(store).labelled(open_cache.label_index(manifest)))),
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
        teacher_map=tag_evidence.mean_precision(store),
    )
    return _report(config, store, result) if config.html or config.suspects or config.to_label else result


def _report(config: InspectConfig, store: TargetStore, result: InspectResult) -> InspectResult:
    if not result.epochs:
        raise CacheError(f"{store.folder} has no complete epoch yet. `logitcache save` carries on.", "incomplete_epoch")
    if config.suspects and not result.topk:
        raise ConfigError("--suspects judges labels by the teacher's classes, and this cache holds no logits.")
    if config.to_label and not result.topk:
        raise ConfigError("--to-label ranks images by the teacher's probabilities, and this cache holds no logits.")
    if config.to_label and guessing.holds_labels(config.to_label):
        raise ConfigError(f"{config.to_label} holds labels, which would be lost. Give --to-label another file.")
    probes.verify(store.manifest)
    located = open_cache.find_images(store, config.data, config.unlabelled, config)
    for problem in open_cache.image_problems(located):
        console.warn(str(problem))
    loader, epochs = open_cache.view_loader(store, located), store.complete_epochs()
    evidence: Evidence | Doubts | None = None
    if result.topk:
        evidence = tag_evidence.doubts(loader, epochs) if loader.tag_classes else evidences.gather(loader, epochs)
    labelled, written = loader.samples.labelled(loader.label_index), []
    lacks_labels = evidence is not None and not labelled.all()
    from_names = any(info.prompts for info in store.manifest.teachers)
    guesses = guessing.gather(loader, epochs, located.lost) if config.to_label or lacks_labels or from_names else None
    if config.html:
        summary = f"{result.samples:,} {NOUNS[store.manifest.recipe.modality]}s × {counted(result.epochs, 'epoch')} "
        summary += f"from {' + '.join(result.teachers)}: "
        summary += store.layout.describe() + (
            f". The stored classes hold {evidence.mean_mass:.1%} of the mass."
            if isinstance(evidence, Evidence)
            else "."
        )
        title = f"logitcache: {store.folder.absolute().name}"
        files.write_atomic(
            config.html, page.build(title, summary, loader, epochs[0], located.lost, evidence, guesses, config.run)
        )
        written.append(str(config.html))
    path = config.suspects or (config.html and config.html.with_suffix(".suspects.csv"))
    if path and evidence and (config.suspects or labelled.any()):
        names, keys = [*store.manifest.classes, ""], located.samples.keys
        rows = (
            (keys[n], *evidence.verdict(n, names), float(evidence.support[n]))
            for n in evidence.suspects()[:MAX_SUSPECTS].tolist()
        )
        write_rows(path, ["path", "label", "suggestion", "label_probability"], rows)
        written.append(str(path))
    path = config.to_label or (config.html and config.html.with_suffix(".to-label.csv"))
    if path and guesses:
        if guessing.holds_labels(path):
            console.warn(f"{path} holds labels, so it is left as it is. --to-label FILE writes a new list.")
        else:
            guessing.write_list(path, loader, guesses)
            written.append(str(path))
    return replace(result, written=written)
