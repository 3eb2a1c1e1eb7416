"""Writes the page and the lists that `inspect` is asked for."""

from pathlib import Path

from logitcache import console, outputs, public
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


@puts_back_settings
def write(config: InspectConfig) -> list[str]:
    """Returns the files."""
    store = TargetStore(config.cache)
    manifest, epochs = store.manifest, store.complete_epochs()
    if not epochs:
        raise CacheError(f"{store.folder} has no complete epoch yet. `logitcache save` carries on.", "incomplete_epoch")
    if config.suspects and not manifest.topk:
        raise ConfigError("--suspects judges labels by the teacher's classes, and this cache holds no logits.")
    if config.to_label and not manifest.topk:
        raise ConfigError("--to-label ranks images by the teacher's probabilities, and this cache holds no logits.")
    probes.verify(store.manifest)
    located = open_cache.find_images(store, config.data, config.unlabelled, config)
    for problem in open_cache.image_problems(located):
        console.warn(str(problem))
    loader = open_cache.view_loader(store, located)
    evidence: Evidence | Doubts | None = None
    if manifest.topk:
        evidence = tag_evidence.doubts(loader, epochs) if loader.tag_classes else evidences.gather(loader, epochs)
    labelled, written = loader.samples.labelled(loader.label_index), []
    lacks_labels = evidence is not None and not labelled.all()
    from_names = any(info.prompts for info in manifest.teachers)
    guesses = guessing.gather(loader, epochs, located.lost) if config.to_label or lacks_labels or from_names else None
    if config.html:
        summary = f"{sum(store.sizes):,} {NOUNS[manifest.recipe.modality]}s × {counted(len(epochs), 'epoch')} "
        summary += f"from {' + '.join(public.name(info.name) for info in manifest.teachers)}: "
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
        names, keys = [*manifest.classes, ""], located.samples.keys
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
    return written


def _beside(html: Path | None, kind: str) -> Path | None:
    """Where a list goes that nobody has named, unless the user has a file of their own there."""
    path = html and html.with_suffix(f".{kind}.csv")
    if path and not outputs.is_free(path):
        console.say(f"{path} is not as logitcache wrote it, so it is left as it is. --{kind} FILE writes a new list.")
        return None
    return path
