"""A multi-label cache's records against its labels. No teacher runs and no image is read."""

from dataclasses import dataclass

import numpy as np
import torch

from logitcache.data.locate import Located
from logitcache.data.samples import several_hot
from logitcache.data.tags import cell_writer
from logitcache.replay import open_cache
from logitcache.replay.pairing import Views
from logitcache.replay.view_loader import ViewLoader
from logitcache.report import guesses
from logitcache.scoring import average_precision
from logitcache.targets.store import TargetStore

MAX_CELLS = 1 << 22  # views × classes that are ranked
OWN_SHARE = 0.8  # of a view that is scored against its own image's tags


def precisions(loader: ViewLoader, epochs: list[int]) -> dict[int, float]:
    """The teacher's average precision by class, on the first stored views that mostly show one labelled image."""
    assert loader.store and loader.targets
    count = max(1, MAX_CELLS // len(loader.store.manifest.classes))
    rows = np.arange(min(len(loader.samples), count))
    views = Views.join([Views.of(epoch, rows) for epoch in epochs[: count // len(rows)]])
    views = views[loader.stored(views)]
    facts = loader.facts(views, loader.mixed(views))
    ratio = facts["mix_ratio"]
    labels = np.where(ratio[:, None] >= 0.5, facts["labels"], facts["partner_labels"])
    clear = (np.maximum(ratio, 1 - ratio) >= OWN_SHARE) & (labels[:, 0] >= 0)
    log_odds = loader.targets.decode({name: torch.tensor(values[clear]) for name, values in facts.items()}).log_odds
    assert log_odds is not None
    return average_precision.by_class(log_odds.numpy(), labels[clear] > 0)


def mean_precision(store: TargetStore) -> float | None:
    """By the labels that the cache was saved with. None unless it has sigmoids for views of labelled images."""
    if not (store.manifest.multi_label and store.manifest.topk and (epochs := store.complete_epochs())):
        return None
    as_saved = Located(open_cache.stored_samples(store), (), np.zeros(0, np.int64), [], [], 0, [])
    by_class = precisions(open_cache.view_loader(store, as_saved), epochs)
    return sum(by_class.values()) / len(by_class) if by_class else None


@dataclass(frozen=True)
class Doubts:
    """For the first samples, or all: the one class on which the teacher and the labels differ most."""

    labels: np.ndarray  # [images, classes]
    doubted: np.ndarray  # that class
    support: np.ndarray  # the teacher's mean probability that the label is right about it
    judged: np.ndarray  # false for an image with no label or no stored view

    def suspects(self) -> np.ndarray:
        """Labelled samples, the likeliest mislabelled first."""
        judged = np.flatnonzero(self.judged)
        return judged[np.argsort(self.support[judged], kind="stable")]

    def verdict(self, position: int, names: list[str]) -> tuple[str, str]:
        """A sample's tags, and the change that the teacher suggests."""
        labels, place = self.labels[position], self.doubted[position]
        own = cell_writer(names)([names[n] for n in np.flatnonzero(labels > 0)])
        return own, f"{'remove' if labels[place] > 0 else 'add'} {names[place]}"


def doubts(loader: ViewLoader, epochs: list[int]) -> Doubts:
    means, seen = guesses.mean_probabilities(loader, epochs)
    samples, index = loader.samples, loader.label_index
    labels = several_hot(samples.tags(index)[: len(means)], means.shape[1])
    in_data = np.isin(np.arange(means.shape[1]), samples.class_places(index))
    support = np.where(labels > 0, means, 1 - means * in_data)
    return Doubts(labels, support.argmin(1), support.min(1), seen & (samples.rows["label"][: len(means)] >= 0))
