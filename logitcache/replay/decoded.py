"""Decoded images for a renderer: from their files, or from host memory where they are kept once for all workers."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import cv2
import numpy as np

from logitcache.data import images, sources
from logitcache.data.listing import Root
from logitcache.runtime.shared_memory import SharedBytes


def stop_opencv_threads() -> None:
    """Parallelism comes from worker processes, and a thread pool does not survive a fork."""
    if cv2.getNumThreads() > 1:
        cv2.setNumThreads(0)


class DecodedImages:
    """Each image's pixels, filled in by whichever process decodes it first. Two that race write the same bytes."""

    def __init__(self, count: int, size: int) -> None:
        self.pixels = SharedBytes(size)
        self.ready = SharedBytes(count)
        self.ready.array[:] = 0

    def get(self, position: int, offset: int, shape: tuple[int, int]) -> np.ndarray | None:
        if not self.ready.array[position]:
            return None
        return np.ndarray((*shape, 3), np.uint8, self.pixels.array, offset)

    def put(self, position: int, offset: int, pixels: np.ndarray) -> None:
        self.pixels.array[offset : offset + pixels.size] = pixels.reshape(-1)
        self.ready.array[position] = 1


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
        return replace(self, roots=sources.requested(self.roots, keys, refs.rows[wanted]))

    def read(self, refs: ImageRefs) -> Iterator[np.ndarray]:
        """uint8 [height, width, 3] for each image in turn."""
        stop_opencv_threads()  # a spawned worker starts with them
        roots = self.requested(refs).roots
        for n, (position, (height, width)) in enumerate(zip(refs.positions.tolist(), refs.shapes.tolist())):
            if self.kept is None or refs.offsets is None:
                yield images.decoded(roots, refs.keys[position], refs.rows[n], (height, width))
                continue
            offset = int(refs.offsets[n])
            pixels = self.kept.get(position, offset, (height, width))
            if pixels is None:
                pixels = images.decoded(roots, refs.keys[position], refs.rows[n], (height, width))
                self.kept.put(position, offset, pixels)
            yield pixels
