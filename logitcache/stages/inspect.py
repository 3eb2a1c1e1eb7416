"""`inspect`: what a cache holds and lacks, and what its records say about the labels."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from logitcache import console, outputs, public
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
    outputs.require_free(config, "html", "suspects", "to_label")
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
        summary += f"from {' + '.join(map(public.name, result.teachers))}: "
        summary += store.layout.describe() + (
            f". The stored classes hold {evidence.mean_mass:.1%} of the mass."
            if isinstance(evidence, Evidence)
            else "."
        )
        title = f"logitcache: {store.folder.absolute().name}"
        outputs.write(
            config.html, page.build(title, summary, loader, epochs[0], located.lost, evidence, guesses, config.run)
        )
        written.append(str(config.html))
    has_suspects = evidence and (config.suspects or labelled.any())
    if evidence and has_suspects and (path := config.suspects or _beside(config.html, "suspects")):
        names, keys = [*store.manifest.classes, ""], located.samples.keys
        rows = (
            (keys[n], *evidence.verdict(n, names), float(evidence.support[n]))
            for n in evidence.suspects()[:MAX_SUSPECTS].tolist()
        )
        with outputs.replacing(path) as scratch:
            write_rows(scratch, ["path", "label", "suggestion", "label_probability"], rows)
        written.append(str(path))
    if guesses and (path := config.to_label or _beside(config.html, "to-label")):
        with outputs.replacing(path) as scratch:
            guessing.write_list(scratch, loader, guesses)
        written.append(str(path))
    return replace(result, written=written)


def _beside(html: Path | None, kind: str) -> Path | None:
    """Where a list goes that nobody has named, unless the user has a file of their own there."""
    path = html and html.with_suffix(f".{kind}.csv")
    if path and not outputs.is_free(path):
        console.say(f"{path} is not as logitcache wrote it, so it is left as it is. --{kind} FILE writes a new list.")
        return None
    return path
