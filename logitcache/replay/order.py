"""The order in which views are served: a pure function of a seed and the step, so there is no loader state.

Views flow in one stream, a group of eight samples at a time, with all the epochs that share a decode. A window of
the stream is then dealt out like cards to several batches, which spreads each group and keeps it on one rank.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from logitcache.errors import ConfigError
from logitcache.replay import draws
from logitcache.replay.pairing import GROUP, Pairing, Views

SHUFFLED_CHUNKS = 8  # chunks whose groups are shuffled together
WINDOW_STEPS = 4  # batches per window, for each view per decode


def passes(epochs: Sequence[int], block_epochs: int, per_decode: int) -> list[list[int]]:
    """Epochs cut into runs that can share decodes."""
    blocks = [list(block) for _, block in itertools.groupby(epochs, lambda epoch: epoch // block_epochs)]
    return [block[start : start + per_decode] for block in blocks for start in range(0, len(block), per_decode)]


def cycle(runs: list[list[int]], total: int) -> Iterator[list[int]]:
    """Repeats the runs for ever, cut so that every sample has been seen equally often after `total` epochs."""
    for run in itertools.cycle(runs):
        yield run[:total] if total > 0 else run
        total -= len(run)


class Order:
    def __init__(
        self, pairing: Pairing, chunk_rows: int, seed: int, usable: Callable[[Views], np.ndarray] | None = None
    ) -> None:
        """`usable` masks the views to serve."""
        self.seed, self.usable = seed, usable
        bounds = list(itertools.pairwise(pairing.starts))
        self._starts = np.concatenate([np.arange(start, end, chunk_rows) for start, end in bounds])
        self._ends = np.append(self._starts[1:], pairing.starts[-1])

    def stream(self, turns: Iterable[tuple[int, list[int]]], skip: int = 0) -> Iterator[Views]:
        """For each (turn, epochs), all their views in an order of that turn's own; less the first `skip` overall."""
        for turn, epochs in turns:
            chunks = self._shuffled(self._starts, turn, 0)
            for part in np.array_split(chunks, -(-len(chunks) // SHUFFLED_CHUNKS)):
                length = int((self._ends[part] - self._starts[part]).sum()) * len(epochs)
                if skip < length or self.usable:
                    views = self._piece(part, turn, epochs)
                    length = len(views)
                    yield views[skip:]
                skip = max(0, skip - length)

    def _shuffled(self, values: np.ndarray, turn: int, level: int) -> np.ndarray:
        return np.argsort(draws.hashed(draws.Stream.ORDER, self.seed, turn, level, values))

    def _piece(self, chunks: np.ndarray, turn: int, epochs: list[int]) -> Views:
        groups = np.concatenate([np.arange(self._starts[n], self._ends[n], GROUP) for n in chunks])
        groups = groups[self._shuffled(groups, turn, 1)]
        rows = groups[:, None] + np.arange(GROUP)
        rows = rows[rows < self._ends[np.searchsorted(self._starts, groups, "right") - 1, None]]
        views = Views(np.tile(np.asarray(epochs, np.int64), len(rows)), rows.repeat(len(epochs)))
        return views[self.usable(views)] if self.usable else views


def deal(stream: Iterator[Views], windows: Iterable[Sequence[int]]) -> Iterator[list[Views]]:
    """For each list of batch sizes, that many views from the stream, dealt to the batches in turn."""
    held = Views.of(0, np.zeros(0, np.int64))
    for sizes in windows:
        while len(held) < sum(sizes):
            held = Views.join([held, next(stream)])
        takes = np.arange(max(sizes))[:, None] < np.asarray(sizes)  # [slot, batch]
        places = takes.cumsum().reshape(takes.shape) - 1
        yield [held[places[:size, n]] for n, size in enumerate(sizes)]
        held = held[sum(sizes) :]


def share(count: int, rank: int, world_size: int) -> slice:
    return slice(count * rank // world_size, count * (rank + 1) // world_size)


def require_shareable(views_per_decode: int | None, block_epochs: int) -> None:
    if views_per_decode and views_per_decode > block_epochs:
        raise ConfigError(f"views_per_decode={views_per_decode} is above the recipe's block_epochs={block_epochs}.")
