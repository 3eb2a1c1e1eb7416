"""Which images a `val_fraction` holds out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from logitcache.data import copies
from logitcache.data.class_names import canonical
from logitcache.data.listing import Root
from logitcache.data.samples import Samples, in_share

HELD_OUT = "held_out"  # in a checkpoint: the hashes


def held_out(
    samples: Samples,
    roots: Sequence[Root],
    fraction: float,
    pool: np.ndarray | None = None,
    resumed: Mapping[str, Any] | None = None,
) -> np.ndarray:
    """A mask of the images of the `pool`, by default the labelled ones, whose hashes are in the share.

    Copies go together, as the one with the lowest hash does, even those outside the pool. No class goes whole.
    """
    hashes = samples.rows["hash"]
    pool = samples.rows["label"] >= 0 if pool is None else pool
    drawn = pool & in_share(hashes, fraction)
    if resumed:  # a run that does not list them went by the hashes alone
        return np.isin(hashes, resumed[HELD_OUT].numpy().astype(np.uint64)) if HELD_OUT in resumed else drawn
    if not drawn.any():
        return drawn
    groups = copies.groups(samples, roots, drawn)
    lowest = np.full(len(samples), 2**64 - 1, np.uint64)
    np.minimum.at(lowest, groups[pool], hashes[pool])
    possible = np.isin(groups, groups[drawn]) & ~_dominant(groups, samples.rows["label"])
    held = possible & in_share(lowest[groups], fraction)
    if possible.any() and not held.any():  # a few large groups, which have all missed the share
        held = groups == groups[possible][0]
    tags = samples.tags({canonical(name): n for n, name in enumerate(samples.classes)})
    only_held_out = np.setdiff1d(tags[held][tags[held] >= 0], tags[~held])
    return held & ~np.isin(groups, groups[np.isin(tags, only_held_out).any(1)])


def held_out_beside(stored: Samples, others: Samples, roots: Sequence[Root], fraction: float) -> np.ndarray:
    """A mask of the `others` that stay out of a cache with the `stored` samples."""
    both = Samples.join([others, stored])
    return held_out(both, roots, fraction)[: len(others)] | others.held_out(fraction)


def held_out_from(
    notes: Sequence[Mapping[str, Any]], samples: Samples, roots: Sequence[Root], fraction: float
) -> np.ndarray:
    """The share as the models with these notes held it out: of the labelled images, or of all if none has a label."""
    labelled = samples.rows["label"] >= 0
    pool = labelled if labelled.any() else ~labelled
    if not any(each.get("learnt") for each in notes):  # so they may be from before copies went together
        return pool & in_share(samples.rows["hash"], fraction)
    return pool & held_out(samples, roots, fraction, pool)


def _dominant(groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A mask of the groups that hold over half of the images with some label, which training cannot spare."""
    pairs, counts = np.unique(groups << 32 | labels + 1, return_counts=True)
    totals = np.bincount(labels + 1)[pairs & 0xFFFFFFFF]
    return np.isin(groups, pairs[(counts > 1) & (2 * counts > totals)] >> 32)
