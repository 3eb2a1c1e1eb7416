"""What the teacher makes of each image, and which images are most worth labelling. Only records are read."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from logitcache.errors import ConfigError
from logitcache.replay.pairing import Views
from logitcache.replay.view_loader import ViewLoader
from logitcache.report.evidence import MAX_VIEWS
from logitcache.text import read_rows, write_rows

MAX_CELLS = 1 << 26  # images × classes; beyond that the first images stand for all, as their order is random
MAX_ROWS = 100_000
HEADER = ["path", "label", "suggestion", "probability", "alternative", "alternative_probability"]
_STEP = 1 << 15


@dataclass(frozen=True)
class Guesses:
    """For the first samples, or all: the two likeliest classes by the teacher's mean over their stored views."""

    classes: np.ndarray  # [images, 2]
    probabilities: np.ndarray  # [images, 2]
    labelled: np.ndarray
    shown: np.ndarray  # false for an image that is lost, or has no stored view
    sureness: np.ndarray  # the top class's probability; of tags, that of the decision which is closest to even

    def least_sure(self) -> np.ndarray:
        """The unlabelled samples, or all if there are none, from the least sure up."""
        unlabelled = self.shown & ~self.labelled
        chosen = np.flatnonzero(unlabelled if unlabelled.any() else self.shown)
        return chosen[np.argsort(self.sureness[chosen], kind="stable")]

    def given(self, place: int) -> np.ndarray:
        """The samples that get this class, from the highest probability down."""
        chosen = np.flatnonzero(self.shown & (self.classes[:, 0] == place))
        return chosen[np.argsort(-self.probabilities[chosen, 0], kind="stable")]


def mean_probabilities(loader: ViewLoader, epochs: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """[images, classes] for the first samples, or all; and a mask of those that have a stored view."""
    assert loader.store and loader.targets
    total, classes = len(loader.samples), len(loader.store.manifest.classes)
    count = min(total, MAX_CELLS // classes)
    sums, weights = np.zeros((count, classes), np.float32), np.zeros(count, np.float32)
    for epoch in epochs[: max(1, MAX_VIEWS // total)]:
        for start in range(0, total, _STEP):
            views = Views.of(epoch, np.arange(start, min(start + _STEP, total)))
            views = views[loader.stored(views)]
            mixed = loader.mixed(views)
            records = loader.targets.summarised(loader.store.read(views.epochs, views.rows, mixed.own.seeds))
            # A mixed view speaks about both of its images, mostly about the one that shows more.
            for drawn, share in ((mixed.own, mixed.mixes.ratio), (mixed.other, 1 - mixed.mixes.ratio)):
                kept = drawn.positions < count
                shown, weight = drawn.positions[kept], share[kept] ** 4
                np.add.at(sums, (shown[:, None], records["indices"][kept]), records["probs"][kept] * weight[:, None])
                np.add.at(weights, shown, weight)
    return sums / weights.clip(min=1e-30)[:, None], weights > 0


def gather(loader: ViewLoader, epochs: list[int], lost: np.ndarray) -> Guesses:
    means, seen = mean_probabilities(loader, epochs)
    best = np.argpartition(-means, (0, 1), axis=1)[:, :2]
    probabilities = np.take_along_axis(means, best, 1)
    sureness = np.maximum(means, 1 - means).min(1) if loader.tag_classes else probabilities[:, 0]
    labelled = loader.samples.labelled(loader.label_index)[: len(means)]
    return Guesses(best, probabilities, labelled, seen & ~np.isin(np.arange(len(means)), lost), sureness)


def holds_labels(path: Path) -> bool:
    """Whether it is a list that somebody has begun to fill in."""
    try:
        rows = [cells for _, cells in read_rows(path)] if path.is_file() else []
    except ConfigError:  # a spreadsheet has saved it in its own encoding
        return True
    return any(len(cells) > 1 and cells[1] for cells in rows[1:])


def write_list(path: Path, loader: ViewLoader, guesses: Guesses) -> None:
    """The label column is empty. Files get paths from the list's folder, so that the filled-in list is DATA."""
    assert loader.store
    names, samples = loader.store.manifest.classes, loader.samples

    def row(n: int) -> list[str | float]:
        key, root = samples.keys[n], loader.roots[samples.rows["origin"][n]].name
        if os.path.isfile(os.path.join(root, key)):
            key = Path(os.path.relpath(os.path.join(root, key), path.parent.resolve())).as_posix()
        (first, second), (likeliest, next_likeliest) = guesses.classes[n], guesses.probabilities[n].tolist()
        return [key, "", names[first], likeliest, names[second] if next_likeliest else "", next_likeliest]

    write_rows(path, HEADER, map(row, guesses.least_sure()[:MAX_ROWS].tolist()))
