"""Decoded images for a renderer: from their files, or from host memory where they are kept once for all workers."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from logitcache.data import discovery
from logitcache.data.listing import Root
from logitcache.data.media import images
from logitcache.runtime.shared_memory import SharedBytes


def stop_opencv_threads() -> None:
    """Parallelism comes from worker processes, and a thread pool does not survive a fork."""
    if cv2.getNumThreads() > 1:
        cv2.setNumThreads(0)


class DecodedImages:
    """Each sample's pixels or sound, filled in by whichever process is first. Two that race write the same bytes."""

    def __init__(self, count: int, size: int) -> None:
        self.pixels = SharedBytes(size)
        self.ready = SharedBytes(count)
        self.ready.array[:] = 0


class ImageRefs(NamedTuple):
    """All that a worker needs to get some images, so that it need not hold the sample list."""

    positions: np.ndarray
    rows: np.ndarray  # of the sample list
    shapes: np.ndarray  # [n, 2], as decoded
    keys: dict[int, str]  # by position; left out for images that are already decoded
    offsets: np.ndarray | None  # in `DecodedImages`; None if images are not kept


@dataclass(frozen=True)
class ImageReader:
    roots: tuple[Root, ...]
    kept: DecodedImages | None = None

    @functools.cached_property
    def is_distant(self) -> bool:
        """Whether some images come from a server, each by a request."""
        return any(root.is_distant for root in self.roots)

    def requested(self, refs: ImageRefs) -> Self:
        """A reader for these images, whose requests are under way."""
        if not self.is_distant:
            return self
        wanted = np.isin(refs.positions, list(refs.keys))
        if self.kept is not None:
            wanted &= self.kept.ready.array[refs.positions] == 0
        keys = [refs.keys[position] for position in refs.positions[wanted].tolist()]
        return replace(self, roots=discovery.requested(self.roots, keys, refs.rows[wanted]))

    def read(self, refs: ImageRefs) -> Iterator[np.ndarray]:
        """uint8 [height, width, 3] for each image in turn."""
        stop_opencv_threads()  # a spawned worker starts with them
        reader = self.requested(refs)
        for number, (height, width) in enumerate(refs.shapes.tolist()):
            decode = functools.partial(reader._decoded, refs, number, (height, width))
            yield self.cached(refs, number, (height, width, 3), np.uint8, decode)

    def _decoded(self, refs: ImageRefs, number: int, shape: tuple[int, int]) -> np.ndarray:
        return images.decoded(self.roots, refs.keys[int(refs.positions[number])], refs.rows[number], shape)

    def cached(
        self, refs: ImageRefs, number: int, shape: tuple[int, ...], dtype: Any, decode: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """What `decode` gives for one of the samples. If samples are kept, it runs for the first process only."""
        if self.kept is None or refs.offsets is None:
            return decode()
        position = refs.positions[number]
        values = np.ndarray(shape, dtype, self.kept.pixels.array, refs.offsets[number])
        if not self.kept.ready.array[position]:
            values[:] = decode()
            self.kept.ready.array[position] = 1
        return values
