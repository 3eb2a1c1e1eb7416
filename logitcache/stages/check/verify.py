"""Replays stored views, runs the teacher on them again, and judges the difference."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from logitcache import console
from logitcache.cache.grid import AnyShard, Grid
from logitcache.cache.remote_shards import RemoteShard
from logitcache.cache.shards import Cell, DamagedShard
from logitcache.cache.store import gap_seeds
from logitcache.config.commands import CheckConfig
from logitcache.data.locate import Located
from logitcache.errors import CacheError
from logitcache.models.teachers.ensemble import Ensemble
from logitcache.replay import draws, open_cache
from logitcache.replay.batch import Batch
from logitcache.replay.pairing import Pairing, Views
from logitcache.replay.plan import Window
from logitcache.replay.train_data import TrainData
from logitcache.runtime.devices import Compute
from logitcache.targets import Targets
from logitcache.targets.kind import TeacherOutput
from logitcache.targets.store import TargetStore
from logitcache.targets.tolerances import TOLERANCES, tolerance, writers_of


@dataclass
class Comparison:
    views: int = 0
    compared: int = 0  # views that the teacher saw
    distance: float = 0.0
    worst: tuple[float, str] = (0.0, "")
    tolerance: tuple[float, float] = TOLERANCES["fp32"]
    sums: dict[str, np.ndarray] = field(default_factory=dict)  # by figure: its sum and its count

    def figure(self, name: str) -> float | None:
        return float(np.divide(*self.sums[name])) if name in self.sums else None

    def add(self, batch: Batch, targets: Targets, output: TeacherOutput, keys: Sequence[str]) -> None:
        distances = torch.zeros(len(batch))
        for kind in targets.kinds:
            views, figures = kind.distance(batch.records, output)
            distances = distances.maximum(views)
            self._count(figures)
        self.compared += len(batch)
        self.distance += float(distances.sum())
        n = int(distances.argmax())
        view = f"{keys[int(batch.samples[n])]} in epoch {batch.views.epochs[n]}"
        self.worst = max(self.worst, (float(distances[n]), view))

    def _count(self, figures: Mapping[str, Any]) -> None:
        for name, pair in figures.items():
            self.sums[name] = self.sums.get(name, 0) + np.asarray(pair)

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        whole = cls(worst=max(part.worst for part in parts), tolerance=max(part.tolerance for part in parts))
        for part in parts:
            whole.views += part.views
            whole.compared += part.compared
            whole.distance += part.distance
            whole._count(part.sums)
        return whole

    def problem(self) -> CacheError | None:
        mean = self.distance / max(self.compared, 1)
        if mean <= self.tolerance[0] and self.worst[0] <= self.tolerance[1]:
            return None
        return CacheError(
            f"The teacher no longer gives the stored targets: their relative distance is {mean:.3f} on average "
            f"(allowed: {self.tolerance[0]}) and {self.worst[0]:.3f} for {self.worst[1]} "
            f"(allowed: {self.tolerance[1]}). "
            "Its code or the image libraries have changed, or it is not deterministic. Save a new cache.",
            "different_targets",
        )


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


def other_kernels(store: TargetStore, teacher: Ensemble) -> list[str]:
    """Says so if the limits would be tighter on the machine that saved the cache."""
    saved = {writer.get("kernels", "") for writer in writers_of(store)}
    if saved <= {""} or saved == {teacher.kernels}:
        return []
    if len(saved) > 1:
        return ["Differences within rounding, since parts of the cache were saved in different arithmetic."]
    return [f"Differences within rounding. To rule them out, check in the cache's own arithmetic: {saved.pop()}."]


def rerun(
    config: CheckConfig, store: TargetStore, located: Located, teacher: Ensemble | None, pixels: str | None,
    compute: Compute, part: tuple[int, int], comparison: Comparison,
) -> None:  # fmt: skip
    """With no teacher the views are only rendered, which verifies their images."""
    loader = replace(open_cache.view_loader(store, located, records=False), store=store)
    data = TrainData(loader, (), store.manifest.chunk_rows, np.isin(np.arange(len(loader.samples)), located.lost))
    specs, size = teacher.specs if teacher else (loader.spec(),), config.batch_size or 32
    if teacher:
        comparison.tolerance = tolerance(store, teacher.compute, teacher.kernels, pixels)
    count = None if config.all and teacher else config.views

    def windows() -> Iterator[Window]:
        for views in _chosen(store, count):
            usable = views[data.usable(views)]
            for start in range(part[0] * size, len(usable), part[1] * size):
                yield Window([usable[start : start + size]], specs)

    if count is None and len(store.started_epochs()) > 1:
        loader.keep_decoded(None)
    largest = Window([Views.of(0, np.zeros(size, np.int64))], specs)
    total = min(count or store.record_count(), store.record_count()) // part[1]
    with (
        console.Progress("replaying", total) as progress,
        contextlib.closing(loader.batches(windows(), compute.worker_options, largest)) as batches,
    ):
        for batch in batches:
            comparison.views += len(batch)
            if teacher:
                comparison.add(batch, store.layout, teacher([batch.images, *batch.other_images]), loader.samples.keys)
            progress.advance(len(batch))
