"""Memory that the main process and its workers all see."""

import os
from multiprocessing import heap
from typing import Any

import numpy as np


class SharedBytes:
    """Uninitialised, so untouched pages cost nothing. It reaches a worker as an argument of its start.

    The file behind it has no name, so a killed process leaves nothing behind, and it is put in the temporary folder
    when /dev/shm is too small, as in most containers.
    """

    def __init__(self, size: int) -> None:
        self._block = heap.BufferWrapper(max(size, 1))
        self.array = np.frombuffer(self._block.create_memoryview(), np.uint8)
        if hasattr(os, "posix_fallocate"):
            # The file is sparse. Where room is tight, claim it now: the next block then sees that it is taken and goes
            # elsewhere, instead of a later write ending in SIGBUS.
            (arena, start, stop), _ = self._block._state  # type: ignore[attr-defined]
            room = os.fstatvfs(arena.fd)
            if 16 * size > room.f_bavail * room.f_frsize:
                os.posix_fallocate(arena.fd, start, stop - start)

    def __getstate__(self) -> Any:
        return self._block

    def __setstate__(self, block: Any) -> None:
        self._block, self.array = block, np.frombuffer(block.create_memoryview(), np.uint8)
