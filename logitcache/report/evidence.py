"""Statistics of a cache's records against its labels. No teacher runs and no image is read."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from logitcache.replay.pairing import Views
from logitcache.replay.view_loader import ViewLoader

MAX_VIEWS = 20_000_000
BINS = 20
_STEP = 1 << 15


@dataclass(frozen=True)
class Evidence:
    views: int
    confidence: np.ndarray  # histograms over 0 to 1
    mass: np.ndarray
    mean_mass: float
    # By class, over the views in which one image has 80% or more:
    seen: np.ndarray
    agreed: np.ndarray
    confusions: Counter[tuple[int, int]]  # (label, teacher's class)
    # By sample:
    labels: np.ndarray
    support: np.ndarray  # the teacher's mean probability of the label
    rival: np.ndarray  # the class that it prefers most strongly instead

    def suspects(self) -> np.ndarray:
        """Labelled samples, the likeliest mislabelled first."""
        labelled = np.flatnonzero(self.labels >= 0)
        return labelled[np.argsort(self.support[labelled], kind="stable")]

    def verdict(self, position: int, names: list[str]) -> tuple[str, str]:
        """A sample's label, and what the teacher suggests instead."""
        return names[self.labels[position]], names[self.rival[position]]


def gather(loader: ViewLoader, epochs: list[int]) -> Evidence:
    assert loader.store
    count, classes = len(loader.samples), len(loader.store.manifest.classes)
    labels, epochs = loader.samples.labels(loader.label_index), epochs[: max(1, MAX_VIEWS // count)]
    confidence, mass, total_mass = np.zeros(BINS, int), np.zeros(BINS, int), 0.0
    seen, agreed, confusions = np.zeros(classes, int), np.zeros(classes, int), Counter[tuple[int, int]]()
    support, weights, strongest, rival = np.zeros(count), np.zeros(count), np.zeros(count), np.full(count, -1)
    for epoch in epochs:
        for start in range(0, count, _STEP):
            views = Views.of(epoch, np.arange(start, min(start + _STEP, count)))
            views = views[loader.stored(views)]
            mixed = loader.mixed(views)
            records = loader.store.read(views.epochs, views.rows, mixed.own.seeds)
            indices, probs = records["indices"], records["probs"].astype(np.float32)
            tail = np.exp(records["log_tail"][:, 0].astype(np.float32))
            confidence += np.histogram(probs[:, 0], BINS, (0, 1))[0]
            mass += np.histogram(1 - tail, BINS, (0, 1))[0]
            total_mass += float((1 - tail).sum())
            # A mixed view speaks about both of its images, mostly about the one that shows more.
            for shown, share in (
                (mixed.own.positions, mixed.mixes.ratio),
                (mixed.other.positions, 1 - mixed.mixes.ratio),
            ):
                label, weight = labels[shown], share**4
                is_label = indices == label[:, None]
                given = np.where(is_label.any(1), (probs * is_label).sum(1), tail / max(classes - probs.shape[1], 1))
                np.add.at(support, shown, weight * given)
                np.add.at(weights, shown, weight)
                others = probs * ~is_label * weight[:, None]
                better = others.max(1) > strongest[shown]
                strongest[shown[better]] = others.max(1)[better]
                rival[shown[better]] = indices[np.arange(len(shown)), others.argmax(1)][better]
                clear = (share >= 0.8) & (label >= 0)
                seen += np.bincount(label[clear], minlength=classes)
                agreed += np.bincount(label[clear & is_label[:, 0]], minlength=classes)
                wrong = clear & ~is_label[:, 0]
                confusions.update(zip(label[wrong].tolist(), indices[wrong, 0].tolist()))
    # An image that was hardly ever seen is given the benefit of the doubt.
    support = (support + 0.01) / (weights + 0.01)
    total = count * len(epochs)
    return Evidence(total, confidence, mass, total_mass / total, seen, agreed, confusions, labels, support, rival)
