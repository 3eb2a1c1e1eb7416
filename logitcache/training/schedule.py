"""What happens at which step: which views, at which size."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from logitcache.replay import order
from logitcache.replay.pairing import Views
from logitcache.replay.plan import ViewSpec, Window
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime.ranks import World

GROWING_SHARE = 0.6  # of a run with progressive resizing


@dataclass(frozen=True)
class TrainData:
    """What a run learns from."""

    loader: ViewLoader
    epochs: Sequence[int]  # those that it cycles through
    chunk_rows: int
    excluded: np.ndarray  # a mask over the samples

    @functools.cached_property
    def count(self) -> int:
        return int(np.count_nonzero(~self.excluded))

    def usable(self, views: Views) -> np.ndarray:
        mixed = self.loader.mixed(views)
        return ~(self.excluded[mixed.own.positions] | self.excluded[mixed.other.positions])


@dataclass(frozen=True)
class BatchSampler:
    material: TrainData
    seed: int
    epochs: int
    batch_size: int  # over all ranks
    views_per_decode: int
    size: tuple[int, int]
    start_size: int | None
    other_images: tuple[ViewSpec, ...]
    twins: bool  # whether a second augmentation is rendered, as the last spec

    @property
    def epoch_steps(self) -> int:
        return -(-self.material.count // self.batch_size)

    @property
    def steps(self) -> int:
        return self.epochs * self.epoch_steps

    def sizes(self) -> list[tuple[int, int]]:
        """The input sizes in turn, up to four smaller ones before the model's own."""
        height, width = self.size
        if not self.start_size or self.start_size >= height:
            return [self.size]
        unit = 32 if height >= 128 else 8
        between = np.linspace(self.start_size, height, 5)[1:-1] // unit * unit
        heights = sorted({self.start_size, *(int(h) for h in between if h > self.start_size)})
        return [*((h, round(h * width / height)) for h in heights), self.size]

    def windows(self, first_step: int, world: World) -> Iterator[Window]:
        """This rank's part of each batch. Nothing before `first_step` is rendered or read."""
        material, span, steps = self.material, order.WINDOW_STEPS * self.views_per_decode, self.steps
        shuffled = order.Order(
            material.loader.pairing,
            material.chunk_rows,
            self.seed,
            material.usable if material.excluded.any() else None,
        )
        runs = order.passes(material.epochs, material.loader.recipe.block_epochs, self.views_per_decode)
        start, mine, sizes = (
            first_step // span * span,
            order.share(self.batch_size, world.rank, world.size),
            self.sizes(),
        )
        stream = shuffled.stream(enumerate(order.cycle(runs, self.epochs)), start * self.batch_size)
        # The last window is as short as the run needs, so that no sample's turn falls after the end.
        starts = range(start, steps, span)
        dealt = order.deal(stream, ([self.batch_size] * min(span, steps - step) for step in starts))
        for step, batches in zip(starts, dealt):
            stage = min(int(step / (GROWING_SHARE * steps) * (len(sizes) - 1)), len(sizes) - 1)
            if kept := [batch[mine] for batch in batches[max(0, first_step - step) :]]:
                yield Window(kept, self._specs(sizes[stage]))

    def largest_window(self, world: World) -> Window:
        batch = Views.of(0, np.zeros(-(-self.batch_size // world.size), np.int64))
        span = order.WINDOW_STEPS * self.views_per_decode
        return Window([batch] * span, self._specs(self.size))

    def _specs(self, size: tuple[int, int]) -> tuple[ViewSpec, ...]:
        return ViewSpec(size), *self.other_images, *[ViewSpec(size, twin=True)] * self.twins
