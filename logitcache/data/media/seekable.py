"""The base of a read-only file that is no file on disk."""

import io
import os


class Seekable(io.RawIOBase):
    """A subclass defines `readinto`, which reads at `position` and moves it on."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.size)[whence])
        return self.position
