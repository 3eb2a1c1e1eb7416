"""A tree of folders."""

import errno
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from logitcache.config.data import DataConfig
from logitcache.data.source import NO_SPAN, Contents, Entry, Place, Stat, file_stat, is_clutter, is_sample, require_size
from logitcache.data.sources.remote_folder import RemoteFolder
from logitcache.remote.url import Location, Url


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = os.path.abspath(path)

    @classmethod
    def open(cls, data: Any) -> Self | None:
        return cls(data) if isinstance(data, Path) and data.is_dir() else None

    def list(self, settings: DataConfig) -> Contents:
        contents = Contents(keys_are_paths=True)
        pending: list[tuple[str, tuple[str, ...]]] = [("", (os.path.realpath(self.path),))]
        while pending:
            prefix, trail = pending.pop()
            with os.scandir(trail[-1]) as found:
                children = sorted(found, key=lambda child: child.name)
            for child in children:
                if is_clutter(child.name):
                    continue
                if os.path.isdir(child) if child.is_symlink() else child.is_dir():
                    real = os.path.realpath(child) if child.is_symlink() else child.path
                    if not any(Path(above).is_relative_to(real) for above in trail):  # a link back up is a loop
                        pending.append((f"{prefix}{child.name}/", (*trail, real)))
                elif is_sample(child.name) and (child.is_symlink() or child.is_file()):
                    contents.keys.append(prefix + child.name)
                else:
                    contents.other_files.append(Entry(prefix + child.name))
        contents.spans = [NO_SPAN] * len(contents.keys)
        contents.labels = [None] * len(contents.keys)
        contents.splits = [None] * len(contents.keys)
        return contents

    def holds(self, key: str) -> bool:
        return os.path.lexists(os.path.join(self.path, key))

    def stat(self, entries: Sequence[Entry]) -> Iterator[Stat]:
        return (file_stat(os.path.join(self.path, entry.key)) for entry in entries)

    def read(self, entries: Sequence[Entry]) -> Iterator[bytes | None]:
        return (self._read(entry.key) for entry in entries)

    def place(self, entry: Entry) -> Place:
        path = os.path.join(self.path, entry.key)
        return Place(path, 0, file_stat(path).size or 0)

    def _read(self, key: str) -> bytes | None:
        try:
            with open(os.path.join(self.path, key), "rb") as file:
                require_size(key, os.fstat(file.fileno()).st_size)
                return file.read()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP):
                return None
            raise


def open_folder(path: Location) -> Any:
    """The source for a folder on disk or at a URL."""
    return RemoteFolder(path) if isinstance(path, Url) else Folder(path)
