"""Replays stored views, runs the teacher on them again, and judges the difference."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from logitcache import console
from logitcache.cache.shards import Cell, DamagedShard, Shard
from logitcache.cache.store import Store
from logitcache.config.commands import CheckConfig
from logitcache.data.locate import Located
from logitcache.errors import CacheError
from logitcache.models.devices import Compute
from logitcache.models.teaching import Ensemble
from logitcache.replay import draws, opening
from logitcache.replay.batch import Batch
from logitcache.replay.pairing import Pairing, Views
from logitcache.replay.player import Window
from logitcache.replay.targets import Answer
from logitcache.training.schedule import Material

# A view's distance is sum|p - q| / sum max(p, q) over the stored classes: 0 if equal, near 1 for another picture.
# For an embedding it is |a - b| / max(|a|, |b|), beyond what storing it has rounded away.
# These are the limits on (its mean, its largest value), by the coarsest arithmetic on either side.
TOLERANCES = {
    "fp32": (0.002, 0.01),
    "tf32": (0.02, 0.2),
    "fp16": (0.02, 0.2),
    "bf16": (0.12, 0.75),
    "rounding": (0.12, 0.75),
}


@dataclass
class Comparison:
    views: int = 0
    compared: int = 0  # views that the teacher saw
    places: int = 0
    absolute: float = 0.0
    swapped: int = 0
    embedded: int = 0
    embedding_distance: float = 0.0
    distance: float = 0.0
    worst: tuple[float, str] = (0.0, "")
    tolerance: tuple[float, float] = TOLERANCES["fp32"]

    @property
    def error(self) -> float | None:
        return self.absolute / self.places if self.places else None

    @property
    def diff_rate(self) -> float | None:
        return self.swapped / self.places if self.places else None

    @property
    def embedding_error(self) -> float | None:
        return self.embedding_distance / self.embedded if self.embedded else None

    def add(self, batch: Batch, answer: Answer, keys: Sequence[str]) -> None:
        distances = torch.zeros(len(batch))
        if answer.log_probs is not None:
            distances = self._probabilities(batch, answer.log_probs.cpu())
        if answer.embeddings is not None:
            distances = distances.maximum(self._embeddings(batch, answer.embeddings.cpu().nan_to_num(0)))
        self.compared += len(batch)
        self.distance += float(distances.sum())
        n = int(distances.argmax())
        self.worst = max(
            self.worst, (float(distances[n]), f"{keys[int(batch.samples[n])]} in epoch {batch.views.epochs[n]}")
        )

    def _probabilities(self, batch: Batch, log_probs: Tensor) -> Tensor:
        indices, stored = batch.records["indices"].long(), batch.records["probs"].float()
        probs = log_probs.exp().nan_to_num(0)
        now, best = probs.gather(1, indices), probs.topk(indices.shape[1]).values
        gap = (now - stored).abs()
        self.places += indices.numel()
        self.absolute += float(gap.sum())
        self.swapped += int((log_probs.topk(indices.shape[1]).indices != indices).sum())
        # The best probabilities must agree too, or a likelier class may have come in from outside the top k.
        return torch.maximum(gap, (best - stored).abs()).sum(1) / torch.maximum(now, stored).sum(1).clamp(min=1e-9)

    def _embeddings(self, batch: Batch, now: Tensor) -> Tensor:
        stored = batch.embeddings()
        gap, length = (now - stored).abs(), now.norm(dim=1).maximum(stored.norm(dim=1)).clamp(min=1e-30)
        self.embedded += len(batch)
        self.embedding_distance += float((gap.norm(dim=1) / length).sum())
        if batch.records["embedding"].dtype == torch.int8:
            gap = (gap - batch.records["embedding_scale"] / 2).clamp(min=0)
        return gap.norm(dim=1) / length

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        sums = {
            key: sum(getattr(part, key) for part in parts)
            for key in (
                "views",
                "compared",
                "places",
                "absolute",
                "swapped",
                "embedded",
                "embedding_distance",
                "distance",
            )
        }
        return replace(parts[0], **sums, worst=max(p.worst for p in parts), tolerance=max(p.tolerance for p in parts))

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


def read_whole(store: Store, pairing: Pairing | None, cell: Cell, shard: Shard) -> None:
    for start in range(cell.start, cell.end, store.manifest.chunk_rows):
        seeds = store.decode(shard, cell, start)["seed"][:, 0]
        rows = np.arange(len(seeds)) + start + store.starts[cell.segment]
        if pairing and not np.array_equal(seeds, pairing.draw(Views.of(cell.epoch, rows)).seeds):
            raise DamagedShard(shard.path, "its seeds are not those of its views")


def _chosen(store: Store, count: int | None) -> Iterator[Views]:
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


def _tolerance(store: Store, compute: Compute, pixels: str | None) -> tuple[float, float]:
    writers = [writer for shards in store.shards.values() for writer in shards[0].verify()["writers"]]
    writers.append({"precision": compute.precision, "device": compute.device.type, "pixels": pixels})
    kinds = {writer["precision"] for writer in writers}
    kinds |= {"tf32" for writer in writers if writer["device"] != "cpu"}
    kinds |= {"rounding" for writer in writers if writer["pixels"] != "identical"}
    return max(TOLERANCES[kind] for kind in kinds)


def rerun(
    config: CheckConfig, store: Store, located: Located, teacher: Ensemble | None, pixels: str | None,
    compute: Compute, part: tuple[int, int], comparison: Comparison,
) -> None:  # fmt: skip
    """With no teacher the views are only rendered, which verifies their images."""
    player = replace(opening.player_of(store, located, records=False), store=store)
    material = Material(player, (), store.manifest.chunk_rows, np.isin(np.arange(len(player.samples)), located.lost))
    frames, size = teacher.frames if teacher else (player.frame(),), config.batch_size or 32
    comparison.tolerance = _tolerance(store, compute, pixels)
    count = None if config.all and teacher else config.views

    def windows() -> Iterator[Window]:
        for views in _chosen(store, count):
            usable = views[material.usable(views)]
            for start in range(part[0] * size, len(usable), part[1] * size):
                yield Window([usable[start : start + size]], frames)

    if count is None and len(store.started_epochs()) > 1:
        player.keep_decoded(None)
    largest = Window([Views.of(0, np.zeros(size, np.int64))], frames)
    total = min(count or store.record_count(), store.record_count()) // part[1]
    with (
        console.Progress("replaying", total) as progress,
        contextlib.closing(player.play(windows(), compute.delivery, largest)) as batches,
    ):
        for batch in batches:
            comparison.views += len(batch)
            if teacher:
                comparison.add(batch, teacher([batch.images, *batch.other_frames]), player.samples.keys)
            progress.advance(len(batch))
