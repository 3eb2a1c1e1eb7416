"""Chooses whole widths that use up a budget of MACs."""

import heapq

import numpy as np

from logitcache.models.narrowing.channels import Channels

FLOOR = 0.95  # of the budget
MOST_TRIALS = 2000


def fit(channels: Channels, wanted: np.ndarray, fewest: np.ndarray, budget: float) -> np.ndarray | None:
    """Widths in about the proportions of `wanted` that cost from FLOOR to all of the budget. None if none are found.

    Each is at least its `fewest`, and is a multiple of its unit or whole.
    """
    low, high = 0.0, float((channels.full / wanted).max())
    for _ in range(50):
        scale = (low + high) / 2
        if channels.macs(np.clip(scale * wanted, fewest, channels.full)) <= budget:
            low = scale
        else:
            high = scale
    ideal = np.clip(high * wanted, fewest, channels.full)
    counts = np.where(ideal > channels.full - 1e-6, channels.full, ideal // channels.units * channels.units).astype(int)
    for width in np.argsort((counts - ideal) / channels.units, kind="stable"):  # the largest remainder first
        wider = _moved(channels, counts, width, 1)
        if counts[width] < ideal[width] and channels.macs(wider) <= budget:
            counts = wider
    return _nearest_within(channels, counts, ideal, fewest, budget)


def _moved(channels: Channels, counts: np.ndarray, width: int, direction: int) -> np.ndarray:
    """The same widths, with one of them a unit wider or narrower."""
    unit = channels.units[width]
    moved = counts.copy()
    moved[width] = min((-(-counts[width] // unit) + direction) * unit, channels.full[width])
    return moved


def _nearest_within(
    channels: Channels, start: np.ndarray, ideal: np.ndarray, fewest: np.ndarray, budget: float
) -> np.ndarray | None:
    """A best-first search, for networks whose units are so coarse that rounding misses the range."""

    def entry(counts: np.ndarray) -> tuple[float, float, tuple[int, ...]]:
        cost = channels.macs(counts)
        miss = max(FLOOR * budget - cost, round(cost) - budget, 0)
        return miss, float(np.square((counts - ideal) / channels.full).sum()), tuple(counts)

    waiting, seen = [entry(start)], {tuple(start)}
    for _ in range(MOST_TRIALS):
        if not waiting:
            break
        miss, _, counts = heapq.heappop(waiting)
        if not miss:
            return np.array(counts)
        for width in range(len(counts)):
            for direction in (1, -1):
                moved = _moved(channels, np.array(counts), width, direction)
                if moved[width] >= fewest[width] and tuple(moved) not in seen:
                    seen.add(tuple(moved))
                    heapq.heappush(waiting, entry(moved))
    return None
