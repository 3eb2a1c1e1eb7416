"""Reads shards whole, and replays stored views. None of it needs torch."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from logitcache import console
from logitcache.cache.grid import AnyShard, Grid
from logitcache.cache.remote_shards import RemoteShard
from logitcache.cache.shards import Cell, DamagedShard
from logitcache.cache.store import gap_seeds
from logitcache.config.commands import CheckConfig
from logitcache.data.locate import Located
from logitcache.replay import draws, open_cache
from logitcache.replay.pairing import Pairing, Views
from logitcache.replay.plan import ViewSpec, Window
from logitcache.replay.train_data import TrainData
from logitcache.replay.view_loader import Rendered
from logitcache.runtime.processes import WorkerOptions
from logitcache.targets.store import TargetStore

if TYPE_CHECKING:
    from logitcache.replay.batch import Batch

Item = TypeVar("Item", "Batch", Rendered)


def read_whole(store: Grid, pairing: Pairing | None, cell: Cell, shard: AnyShard) -> None:
    if isinstance(shard, RemoteShard):  # it is the server's file that is to be proved
        shard.forget_copy()
    for start in range(cell.start, cell.end, store.manifest.chunk_rows):
        columns = store.decode(shard, cell, start)
        if pairing is None:
            continue
        seeds = columns["seed"][:, 0]
        rows = np.arange(len(seeds)) + start + store.starts[cell.segment]
        drawn = pairing.draw(Views.of(cell.epoch, rows)).seeds
        if not ((seeds == drawn) | (seeds == gap_seeds(drawn))).all():
            raise DamagedShard(shard.path, "its seeds are not those of its views")
    shard.verify()  # notes its writers while it is at hand, which spares fetching it again


def _chosen(store: TargetStore, count: int | None) -> Iterator[Views]:
    """All stored views, or an even spread of them over shards and rows."""
    cells = sorted(store.shards)
    ends = np.cumsum([cell.end - cell.start for cell in cells])
    if count is None or not cells or count >= ends[-1]:
        for cell in cells:
            yield Views.of(cell.epoch, np.arange(cell.start, cell.end) + store.starts[cell.segment])
        return
    bounds = np.arange(count + 1) * ends[-1] // count
    picks = bounds[:-1] + draws.below(draws.hashed(np.arange(count)), np.diff(bounds))
    which = np.searchsorted(ends, picks, "right")
    last_rows = np.array([cell.end + store.starts[cell.segment] for cell in cells])
    yield Views(np.array([cell.epoch for cell in cells])[which], last_rows[which] + picks - ends[which])


class Replayer:
    """Renders this part's share of the views to check, which verifies their images."""

    def __init__(
        self, config: CheckConfig, store: TargetStore, located: Located, options: WorkerOptions, part: tuple[int, int]
    ) -> None:
        self._config, self._store, self._options, self._part = config, store, options, part
        self.loader = replace(open_cache.view_loader(store, located, records=False), store=store)
        lost = np.isin(np.arange(len(self.loader.samples)), located.lost)
        self._data = TrainData(self.loader, (), store.manifest.chunk_rows, lost)
        self.views = 0  # so far

    def render(self) -> None:
        for _ in self.through(self.loader.arrays, (self.loader.spec(),), False):
            pass

    def through(
        self, render: Callable[..., Generator[Item, None, None]], specs: tuple[ViewSpec, ...], all_views: bool
    ) -> Generator[Item, None, None]:
        """`render` is one of the loader's two ways."""
        store, (own, parts) = self._store, self._part
        count, size = None if all_views else self._config.views, self._config.batch_size or 32

        def windows() -> Iterator[Window]:
            for views in _chosen(store, count):
                usable = views[self._data.usable(views)]
                for start in range(own * size, len(usable), parts * size):
                    yield Window([usable[start : start + size]], specs)

        if count is None and len(store.started_epochs()) > 1:
            self.loader.keep_decoded(None)
        largest = Window([Views.of(0, np.zeros(size, np.int64))], specs)
        with (
            console.Progress(
                "replaying", min(count or store.record_count(), store.record_count()) // parts
            ) as progress,
            contextlib.closing(render(windows(), self._options, largest)) as items,
        ):
            for item in items:
                self.views += len(item.views)
                yield item
                progress.advance(len(item.views))
