"""What happens at which step: which views, at which size."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from logitcache import files
from logitcache.config.clips import ClipInput
from logitcache.replay import order
from logitcache.replay.pairing import Views
from logitcache.replay.plan import ViewSpec, Window
from logitcache.replay.train_data import TrainData
from logitcache.runtime.ranks import World

GROWING_SHARE = 0.6  # of a run with progressive resizing


@dataclass(frozen=True)
class BatchSampler:
    data: TrainData
    seed: int
    epochs: int
    batch_size: int  # over all ranks
    views_per_decode: int
    window_steps: int  # batches that are dealt together; with `views_per_decode` and the seed, it fixes the order
    size: tuple[int, int]
    start_size: int | None
    other_specs: tuple[ViewSpec, ...]
    twins: bool  # whether a second augmentation is rendered, as the last spec
    clip: ClipInput | None = None

    @property
    def epoch_steps(self) -> int:
        return -(-self.data.count // self.batch_size)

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
        data, span, steps = self.data, self.window_steps, self.steps
        shuffled = order.Order(
            data.loader.pairing,
            data.chunk_rows,
            self.seed,
            data.usable if data.has_gaps else None,
        )
        runs = order.passes(data.epochs, data.loader.recipe.block_epochs, self.views_per_decode)
        start = first_step // span * span
        mine = order.share(self.batch_size, world.rank, world.size)
        stream = shuffled.stream(enumerate(order.cycle(runs, self.epochs)), start * self.batch_size)
        # The last window is as short as the run needs, so that no sample's turn falls after the end.
        starts = range(start, steps, span)
        dealt = order.deal(stream, ([self.batch_size] * min(span, steps - step) for step in starts))
        for step, batches in zip(starts, dealt):
            if kept := [batch[mine] for batch in batches[max(0, first_step - step) :]]:
                yield Window(kept, self.specs_at(step))

    def specs_at(self, step: int) -> tuple[ViewSpec, ...]:
        """What is rendered of each view at this step. It changes between windows only."""
        sizes, window_start = self.sizes(), step - step % self.window_steps
        stage = int(window_start / (GROWING_SHARE * self.steps) * (len(sizes) - 1))
        return self._specs(sizes[min(stage, len(sizes) - 1)])

    @property
    def order_key(self) -> Hashable:
        """Samplers with the same key serve the same views at each step."""
        views = (id(self.data.loader), tuple(self.data.epochs), files.checksum(self.data.excluded))
        return *views, self.seed, self.epochs, self.batch_size, self.views_per_decode, self.window_steps

    def largest_window(self, world: World) -> Window:
        batch = Views.of(0, np.zeros(-(-self.batch_size // world.size), np.int64))
        return Window([batch] * self.window_steps, self._specs(self.size))

    def _specs(self, size: tuple[int, int]) -> tuple[ViewSpec, ...]:
        specs = (ViewSpec.of(size, self.clip), *self.other_specs)
        return (*specs, ViewSpec.of(size, self.clip, twin=True)) if self.twins else specs
