"""The objects below a bucket's prefix, or the files of a web server's folder. Each image is one request."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Self

import xxhash

from logitcache.config.data import DataConfig
from logitcache.data.source import Contents, Entry, Stat, is_clutter, is_sample, require_size
from logitcache.remote import client
from logitcache.remote.address import Info
from logitcache.remote.url import Url


class RemoteFolder:
    """An entry's offset stands for its version, where the listing gives one. It is then below -1."""

    is_distant = True

    def __init__(self, url: Url) -> None:
        self.path = url.with_info(None)

    @classmethod
    def open(cls, data: Any) -> Self | None:
        return cls(data) if isinstance(data, Url) and data.is_dir() else None

    def list(self, settings: DataConfig) -> Contents:
        contents = Contents(keys_are_paths=True)
        listed = client.listing(self.path).result()
        for key in sorted(listed, key=_as_on_disk):
            if any(map(is_clutter, key.split("/"))):
                continue
            size, version, *_ = listed[key]
            offset = -2 - xxhash.xxh32_intdigest(version.encode()) if version else -1
            entry = Entry(key, offset, size or 0)
            if is_sample(key):
                contents.add(entry)
            else:
                contents.other_files.append(entry)
        return contents

    def holds(self, key: str) -> bool:
        return "://" not in key and (self.path / key).exists()

    def stat(self, entries: Sequence[Entry]) -> Iterator[Stat]:
        return (Stat(entry.size or None, str(entry.offset) if entry.offset < -1 else None) for entry in entries)

    def read(self, entries: Sequence[Entry]) -> Iterator[bytes | None]:
        with contextlib.closing(client.in_turn((self._url(entry), None) for entry in entries)) as reads:
            yield from map(unless_gone, reads)

    def request(self, entry: Entry) -> Callable[[], bytes | None]:
        future = client.read(self._url(entry))
        return lambda: unless_gone(future)

    def _url(self, entry: Entry) -> Url:
        require_size(entry.key, entry.size)
        return (self.path / entry.key).with_info(Info(entry.size or None))


def unless_gone(future: Future[bytes]) -> bytes | None:
    try:
        return future.result()
    except FileNotFoundError:
        return None


def _as_on_disk(key: str) -> tuple[list[list[int]], str]:
    """The order of a local folder's listing, which decides between equal images: files, then folders from the last."""
    *folders, name = key.split("/")
    return [[*(-ord(letter) for letter in folder), 1] for folder in folders], name
