"""The page of `inspect --html`."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from logitcache.errors import ConfigError
from logitcache.models.classes import imagenet
from logitcache.replay.pairing import Views
from logitcache.replay.plan import Window
from logitcache.replay.view_loader import ViewLoader
from logitcache.report import galleries, markup, tag_evidence, tag_sections
from logitcache.report.evidence import Evidence
from logitcache.report.guesses import Guesses
from logitcache.report.markup import Html, tag
from logitcache.report.tag_evidence import Doubts
from logitcache.runtime.processes import WorkerOptions

SHOWN = 16  # pictures per section
ROWS = 10
SEARCHED = 8192  # views


def build(
    title: str,
    summary: str,
    loader: ViewLoader,
    epoch: int,
    lost: np.ndarray,
    evidence: Evidence | Doubts | None,
    guesses: Guesses | None,
    run: Path | None,
) -> bytes:
    assert loader.store
    names = [
        (imagenet.description(name) or name).split(",")[0] if imagenet.is_wordnet_id(name) else name
        for name in loader.store.manifest.classes
    ]
    names.append("no label" if loader.samples.classes else "")
    sections = [tag("h1", title), tag("p", summary)]
    if guesses:
        sections += galleries.sections(loader, guesses, names)
    sections += _views(loader, epoch, lost, names)
    if isinstance(evidence, Evidence):
        sections += _teacher(evidence, names)
        if (evidence.labels >= 0).any():
            sections += _suspects(loader, lost, evidence, names)
    elif evidence and (precisions := tag_evidence.precisions(loader, loader.store.complete_epochs())):
        sections += tag_sections.teacher(precisions, names) + tag_sections.suspects(loader, lost, evidence, names)
    if loader.store.manifest.embeddings:
        sections += _neighbours(loader, epoch, lost, names)
    return markup.document(title, *sections, *(_run(run) if run else ()))


def _named(label: Tensor, names: list[str]) -> str:
    """One view's label, which is a class or several-hot. The last name stands for no label."""
    if not label.ndim or label[0] < 0:
        return names[int(label.min())]
    return ", ".join(names[place] for place in label.nonzero()[:, 0].tolist()) or "no tags"


def _intact(loader: ViewLoader, epoch: int, rows: np.ndarray, lost: np.ndarray) -> Views:
    mixed = loader.mixed(views := Views.of(epoch, rows))
    return views[~np.isin([mixed.own.positions, mixed.other.positions], lost).any(0) & loader.stored(views)]


def _views(loader: ViewLoader, epoch: int, lost: np.ndarray, names: list[str]) -> list[Html]:
    rows, figures = np.unique(np.linspace(0, len(loader.samples) - 1, SHOWN).astype(np.int64)), []
    views = _intact(loader, epoch, rows, lost)
    for batch in loader.batches([Window([views], (loader.spec(),))] if len(views) else [], WorkerOptions()):
        assert loader.targets
        records = loader.targets.summarised({name: values.numpy() for name, values in batch.records.items()})
        for n, ratio in enumerate(batch.mix_ratio.tolist()):
            shares = sorted(
                [(ratio, _named(batch.labels[n], names)), (1 - ratio, _named(batch.partner_labels[n], names))],
                reverse=True,
            )
            mix = [
                tag("div", tag("b", f"{share:.0%} {name}"), title=name) for share, name in shares if share > 0 and name
            ]
            top = zip(*(records[key][n, :3].tolist() for key in ("indices", "probs") if key in records))
            lines = [*mix, *(f"{prob:.2f} {names[index]}" for index, prob in top)]
            figures.append(galleries.view(loader, batch.images[n], *lines))
    note = "What the teacher heard." if loader.recipe.modality == "audio" else "What the teacher saw."
    if loader.samples.classes:
        note += " Bold: the labels in the mix."
    if loader.store and loader.store.manifest.topk:
        note += " Below: its likeliest classes."
    return [tag("h2", "Views"), tag("p", note), tag("div", *figures, class_="row")]


def _neighbours(loader: ViewLoader, epoch: int, lost: np.ndarray, names: list[str]) -> list[Html]:
    assert loader.store
    views = _intact(loader, epoch, np.arange(min(len(loader.samples), SEARCHED)), lost)
    if not len(views):
        return []
    stored = loader.store.read(views.epochs, views.rows, loader.pairing.draw(views).seeds)["embedding"].astype(
        np.float32
    )
    stored /= np.linalg.norm(stored, axis=1, keepdims=True).clip(min=1e-9)
    note = f"Each row: a view, then the nearest of {len(views):,} by the cosine of their stored embeddings."
    parts = [tag("h2", "Neighbours"), tag("p", note)]
    for cosines in stored[:: -(-len(views) // 4)] @ stored.T:
        nearest = np.argsort(-cosines)[: SHOWN // 2]
        (batch,) = loader.batches([Window([views[nearest]], (loader.spec(),))], WorkerOptions())
        shown = zip(batch.images, cosines[nearest], batch.main_labels)
        figures = (
            galleries.view(loader, image, f"{cosine:.2f} {_named(label, names)}") for image, cosine, label in shown
        )
        parts.append(tag("div", *figures, class_="row"))
    return parts


def _teacher(evidence: Evidence, names: list[str]) -> list[Html]:
    charts = [
        markup.histogram("Confidence in the top class", evidence.confidence),
        markup.histogram("Mass retained by the top k", evidence.mass),
    ]
    parts = [tag("h2", "The teacher"), tag("p", f"Over {evidence.views:,} views."), tag("div", *charts, class_="row")]
    if evidence.seen.any():
        rates = sorted((evidence.agreed[n] / evidence.seen[n], n) for n in np.flatnonzero(evidence.seen))
        by_class = [(names[n], f"{rate:.0%}", f"{evidence.seen[n]:,}") for rate, n in rates]
        header = ["class, worst first", "agreement with the label", "views"]
        rest = [tag("details", tag("summary", "the other classes"), markup.table(header, by_class[ROWS:]))] * (
            len(by_class) > ROWS
        )
        confused = [(names[a], names[b], f"{count:,}") for (a, b), count in evidence.confusions.most_common(ROWS)]
        tables = (
            tag("div", markup.table(header, by_class[:ROWS]), *rest),
            markup.table(["label", "taken for", "views"], confused),
        )
        parts.append(tag("div", *tables, class_="row wide"))
    return parts


def _suspects(loader: ViewLoader, lost: np.ndarray, evidence: Evidence, names: list[str]) -> list[Html]:
    ranked, figures = evidence.suspects(), []
    for n in ranked[~np.isin(ranked, lost)][:SHOWN].tolist():
        label = tag("div", tag("b", names[evidence.labels[n]]), f" {evidence.support[n]:.3f}")
        rival = f"or {names[evidence.rival[n]]}?" if evidence.rival[n] >= 0 else ""
        figures.append(galleries.whole_image(loader, n, label, rival))
    note = "By the teacher's mean probability of the label. A teacher trained on these labels hides their errors."
    return [tag("h2", "Likeliest mislabelled images"), tag("p", note), tag("div", *figures, class_="row")]


def _run(folder: Path) -> list[Html]:
    try:
        # The last line may still be in the writing.
        lines: list[dict[str, Any]] = [json.loads(line) for line in (folder / "log.jsonl").read_text().split("\n")[:-1]]
    except (OSError, ValueError) as error:
        raise ConfigError(f"{folder} is not the folder of a run: {error}.") from error

    def series(event: str, key: str) -> list[tuple[float, float]]:
        return [(line["epoch"], line[key]) for line in lines if line["event"] == event and line.get(key) is not None]

    views = {"student": "student_acc", "teacher": "teacher_acc", "agreement": "agreement"}
    charts = [
        markup.curves("Training loss", {"loss": series("train", "loss")}),
        markup.curves(
            "Student against teacher on views (%)", {name: series("train", key) for name, key in views.items()}
        ),
        markup.curves("Validation (%)", {key: series("validation", key) for key in ("top1", "balanced", "map")}),
    ]
    return [tag("h2", f"The run {folder.name}"), tag("div", *charts, class_="row")]
