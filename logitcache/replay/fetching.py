"""Workers for the device renderer. They only decode, and pack the needed part of each image into shared memory."""

import collections
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from logitcache.replay.decoded import ImageReader, ImageRefs
from logitcache.runtime import processes
from logitcache.runtime.processes import WorkerOptions
from logitcache.runtime.shared_memory import SharedBytes


class Fetch(NamedTuple):
    images: ImageRefs
    boxes: np.ndarray  # [n, 4] top, left, height, width

    @property
    def size(self) -> int:
        return int(3 * (self.boxes[:, 2] * self.boxes[:, 3]).sum())


def pack(reader: ImageReader, fetch: Fetch, out: np.ndarray) -> np.ndarray:
    """Writes the boxes end to end, and returns the part of `out` that they fill."""
    end = 0
    for pixels, (top, left, height, width) in zip(reader.read(fetch.images), fetch.boxes.tolist()):
        start, end = end, end + 3 * height * width
        out[start:end].reshape(height, width, 3)[:] = pixels[top : top + height, left : left + width]
    return out[:end]


def fetched(
    reader: ImageReader, fetches: Iterable[Fetch | None], options: WorkerOptions, slots: int, slot_bytes: int
) -> Generator[np.ndarray, None, None]:
    """The bytes of each fetch in turn, valid until the next is asked for. Workers run up to `slots` fetches ahead.

    None gives no bytes. It lets a window with nothing to fetch take a turn, which bounds how far ahead this looks.
    """
    nothing = np.zeros(0, np.uint8)
    if not options.workers:
        for fetch in fetches:
            yield nothing if fetch is None else pack(reader, fetch, np.empty(fetch.size, np.uint8))
        return
    memory = SharedBytes(slots * slot_bytes)
    waiting = collections.deque[tuple[Future[None] | None, np.ndarray]]()

    def oldest() -> np.ndarray:
        future, data = waiting.popleft()
        if future:
            future.result()
        return data

    with processes.pool(options.workers, options.start_method, _set_up, (reader, memory)) as pool:
        for number, fetch in enumerate(fetches):
            start = number % slots * slot_bytes
            if fetch is None:
                waiting.append((None, nothing))
            else:
                assert fetch.size <= slot_bytes
                waiting.append((pool.submit(_work, fetch, start), memory.array[start : start + fetch.size]))
            while len(waiting) == slots or (options.frugal and sum(future is None for future, _ in waiting) > 1):
                yield oldest()
        while waiting:
            yield oldest()


_reader: ImageReader
_memory: SharedBytes


def _set_up(reader: ImageReader, memory: SharedBytes) -> None:
    global _reader, _memory
    _reader, _memory = reader, memory


def _work(fetch: Fetch, start: int) -> None:
    pack(_reader, fetch, _memory.array[start:])
