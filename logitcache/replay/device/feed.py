"""Gets decoded images to the device. Resident ones stay there; of the others, each window gets what it needs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from logitcache.replay.decoded import ImageReader
from logitcache.replay.device.program import RESIDENT, STAGED, Layout
from logitcache.replay.fetching import Fetch
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime.transfers import Uploader

FETCH_BYTES = 1 << 24  # the most in one task of a worker, unless one image is larger
SMALLEST_SHARE = 1 / 8  # of the first capacity; shrinking further gives up on resident images


@dataclass(frozen=True)
class Shipment:
    """The images of one window: where they will lie, and how those that are not there yet are fetched."""

    layout: Layout
    fetches: list[Fetch]
    destinations: list[tuple[int, int]]  # for each fetch, its buffer and its offset
    staged_bytes: int


class Feed:
    """Images become resident in the order of their first use, until `capacity` bytes are taken."""

    def __init__(self, loader: ViewLoader, uploader: Uploader, capacity: int) -> None:
        self.capacity = capacity
        self._loader = loader
        self._uploader = uploader
        self._first_capacity = capacity
        self._resident: Tensor | None = None
        self._offsets = np.full(len(loader.samples) if capacity else 0, -1)  # in `_resident`, by position
        self._promised = 0  # bytes that shipments have claimed
        self._arrived = 0  # bytes that are really there

    def forget_promises(self) -> None:
        """Makes all shipments that have not arrived void."""
        self._offsets[self._offsets >= self._arrived] = -1
        self._promised = self._arrived

    @property
    def can_shrink(self) -> bool:
        return self.capacity > 0

    def shrink(self) -> None:
        """Frees the resident images, and keeps half as many from now on. Shipments on their way become void."""
        self.capacity //= 2
        if self.capacity < SMALLEST_SHARE * self._first_capacity:
            self.capacity = 0
        self._resident = None
        self._arrived = 0
        self.forget_promises()

    def order(
        self, positions: np.ndarray, shapes: np.ndarray, needed: np.ndarray, reader: ImageReader, workers: int
    ) -> Shipment:
        """`needed` holds the box of each image that the window reads, as top, left, height and width."""
        whole = np.column_stack([np.zeros_like(shapes), shapes])
        offsets, new = self._claim(positions, 3 * shapes.prod(1))
        staged = np.flatnonzero(offsets < 0)
        buffers = np.where(offsets < 0, STAGED, RESIDENT)
        boxes = np.where(offsets[:, None] < 0, needed, whole)
        sizes = 3 * boxes[:, 2] * boxes[:, 3]
        offsets[staged] = sizes[staged].cumsum() - sizes[staged]

        fetches, destinations = [], []
        for buffer, which in ((RESIDENT, new), (STAGED, staged)):
            for part in _parts(which, sizes[which], workers):
                fetches.append(Fetch(self._loader.refs(positions[part], reader), boxes[part]))
                destinations.append((buffer, int(offsets[part[0]])))
        return Shipment(Layout(buffers, offsets, boxes), fetches, destinations, int(sizes[staged].sum()))

    def receive(self, shipment: Shipment, fetched: Iterator[np.ndarray]) -> dict[str, Tensor]:
        """Takes one item of `fetched` for each of the shipment's fetches. Returns the buffers that its layout means."""
        buffers = {}
        if self.capacity:
            if self._resident is None:
                self._resident = self._uploader.empty(self.capacity)
            buffers["resident"] = self._resident
        if shipment.staged_bytes:
            buffers["staged"] = self._uploader.empty(-(-shipment.staged_bytes // FETCH_BYTES) * FETCH_BYTES)
        for (buffer, offset), data in zip(shipment.destinations, fetched):
            self._uploader.copy(data, buffers["resident" if buffer == RESIDENT else "staged"], offset)
            if buffer == RESIDENT:
                self._arrived = offset + len(data)
        return buffers

    def _claim(self, positions: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each image's offset among the resident ones, or -1; and which of them have only now got one."""
        if not self.capacity:
            return np.full(len(positions), -1), np.zeros(0, np.int64)
        new = np.flatnonzero(self._offsets[positions] < 0)
        ends = self._promised + sizes[new].cumsum()
        new, ends = new[ends <= self.capacity], ends[ends <= self.capacity]
        self._offsets[positions[new]] = ends - sizes[new]
        self._promised = int(ends[-1]) if len(new) else self._promised
        return self._offsets[positions], new


def _parts(images: np.ndarray, sizes: np.ndarray, workers: int) -> list[np.ndarray]:
    """Neighbours in runs of about equal bytes, enough to keep all workers busy. Each fits a `fetching` slot."""
    if not len(images):
        return []
    target = min(FETCH_BYTES, -(-int(sizes.sum()) // max(workers, 1)))
    return np.split(images, np.flatnonzero(np.diff((sizes.cumsum() - sizes) // target)) + 1)
