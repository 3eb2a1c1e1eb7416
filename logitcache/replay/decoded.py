"""Decoded images in host memory, kept once for all workers."""

import numpy as np

from logitcache.runtime.shared_memory import SharedBytes


class DecodedImages:
    """Each image's pixels, filled in by whichever process decodes it first. Two that race write the same bytes."""

    def __init__(self, count: int, size: int) -> None:
        self.pixels, self.ready = SharedBytes(size), SharedBytes(count)
        self.ready.array[:] = 0

    def get(self, position: int, offset: int, shape: tuple[int, int]) -> np.ndarray | None:
        if not self.ready.array[position]:
            return None
        return np.ndarray((*shape, 3), np.uint8, self.pixels.array, offset)

    def put(self, position: int, offset: int, pixels: np.ndarray) -> None:
        self.pixels.array[offset : offset + pixels.size] = pixels.reshape(-1)
        self.ready.array[position] = 1
