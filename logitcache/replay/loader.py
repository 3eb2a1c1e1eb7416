"""A cache's views for other people's training loops."""

import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from logitcache.replay import order
from logitcache.replay.batch import Batch
from logitcache.replay.pairing import Views
from logitcache.replay.plan import ViewSpec, Window
from logitcache.replay.stream import ViewStream
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime.processes import WorkerOptions
from logitcache.runtime.ranks import World

WINDOW_VIEWS = 256
_REPEATED = (
    "This {} is serving the views of epoch {} again. Call set_epoch(n) before each epoch, or the student never sees "
    "the cache's other epochs."
)


class Loader:
    """One epoch in shuffled batches. It drops nothing, and gives every rank the same number of batches."""

    def __init__(
        self,
        views: ViewLoader,
        renderer: ViewLoader | ViewStream,
        stored: Sequence[int],
        epoch: int,
        batch_size: int,
        specs: tuple[ViewSpec, ...],
        worker_options: WorkerOptions,
        world: World,
        usable: Callable[[Views], np.ndarray] | None,
    ) -> None:
        """`usable` masks the views to serve, where some cannot be."""
        assert views.store
        self.epoch = epoch
        self._turn = epoch
        self._served = False
        self._renderer = renderer
        self._stored = stored
        self._batch_size = batch_size
        self._specs = specs
        self._worker_options = worker_options
        self._world = world
        self._order = order.Order(views.pairing, views.store.manifest.chunk_rows, views.pairing.seed, usable)
        self._samples = len(views.samples)
        self._counts: dict[int, int] = {}  # of the usable views, by epoch

    def set_epoch(self, epoch: int) -> None:
        """Epochs beyond the stored ones cycle through them, in new orders."""
        self._turn, self._served = operator.index(epoch), False
        self.epoch = self._stored[self._turn % len(self._stored)]

    @property
    def sampler(self) -> Self:
        """Trainers such as Lightning call `loader.sampler.set_epoch`."""
        return self

    def __len__(self) -> int:
        return len(self._share()[1])

    def __iter__(self) -> Iterator[Batch]:
        if self._served and len(self._stored) > 1:
            warnings.warn(_REPEATED.format("loader", self.epoch), stacklevel=2)
        first, sizes = self._share()
        stream = self._order.stream([(abs(self._turn), [self.epoch])], first)
        step = max(1, WINDOW_VIEWS // max(sizes, default=1))
        dealt = order.deal(stream, (sizes[n : n + step] for n in range(0, len(sizes), step)))
        return self._serve((Window(batches, self._specs) for batches in dealt), len(sizes))

    def _share(self) -> tuple[int, list[int]]:
        """This rank's first view in the epoch's order, and the sizes of its batches."""
        if self._order.usable and self.epoch not in self._counts:
            self._counts[self.epoch] = sum(map(len, self._order.stream([(0, [self.epoch])])))
        count = self._counts.get(self.epoch, self._samples)
        share = order.share(count, self._world.rank, self._world.size)
        return share.start, _batch_sizes(count, share, self._batch_size, self._world.size)

    def _serve(self, windows: Iterator[Window], count: int) -> Iterator[Batch]:
        for number, batch in enumerate(self._renderer.batches(windows, self._worker_options), 1):
            self._served = self._served or number == count
            yield batch


def _batch_sizes(total: int, share: slice, batch_size: int, world_size: int) -> list[int]:
    count, steps = share.stop - share.start, -(-total // (batch_size * world_size))
    sizes = [batch_size] * (count // batch_size) + [count % batch_size] * (count % batch_size > 0)
    if 0 < len(sizes) < steps and sizes[-1] > 1:  # another rank has one view more, in a batch of its own
        sizes[-1:] = [sizes[-1] - 1, 1]
    return sizes


class Dataset(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """Item n is the view of sample n in the current epoch: (uint8 [3, H, W], soft target).

    Of a sound the view is the waveform, and of a video the frames. With no temperature, the target is the embedding.
    """

    def __init__(
        self, loader: ViewLoader, stored: Sequence[int], epoch: int, spec: ViewSpec, temperature: float | None
    ) -> None:
        self._views, self._stored, self._spec, self._temperature = loader, stored, spec, temperature
        self._state = torch.tensor([epoch, 0]).share_memory_()  # the epoch and the items served, seen by all workers

    @property
    def epoch(self) -> int:
        return int(self._state[0])

    def set_epoch(self, epoch: int) -> None:
        """Reaches persistent workers. Epochs beyond the stored ones cycle through them."""
        self._state.copy_(torch.tensor([self._stored[operator.index(epoch) % len(self._stored)], 0]))

    def __len__(self) -> int:
        return len(self._views.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
        positions = np.array([range(len(self))[index] for index in indices])
        self._state[1] += len(positions)
        if self._state[1] > 1.5 * len(self) and len(self._stored) > 1:
            warnings.warn(_REPEATED.format("dataset", self.epoch), stacklevel=2)
        window = Window([self._views.pairing.views_of(self.epoch, positions)], (self._spec,))
        (batch,) = self._views.batches([window], WorkerOptions())
        targets = batch.embeddings() if self._temperature is None else batch.soft_targets(self._temperature)
        return list(zip(batch.images.contiguous(), targets))
