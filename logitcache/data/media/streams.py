"""Samples as open files. A large one is read where it lies, so that memory does not grow with its length."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import xxhash

from logitcache.data.listing import Root
from logitcache.data.media import images
from logitcache.data.media.seekable import Seekable
from logitcache.data.source import Entry, InPlace, Place, Span, file_stat, require_size

LARGE_BYTES = 1 << 22
_BLOCK = 1 << 20


class _Region(Seekable):
    """A part of a file, as a file."""

    def __init__(self, place: Place) -> None:
        super().__init__(place.size)
        self._file = io.FileIO(place.path)
        self._place = place

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._place.offset + self.position)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._place.size - self.position)]) or 0
        self.position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


def _large_place(root: Root, key: str, span: Span) -> Place | None:
    place = root.source.place(Entry(key.removeprefix(root.prefix), *span)) if isinstance(root.source, InPlace) else None
    if place is None or place.size < LARGE_BYTES or not os.access(place.path, os.R_OK):
        return None
    require_size(key, place.size)
    return place


def each(root: Root, keys: Sequence[str], spans: Sequence[Span]) -> Iterator[BinaryIO | None]:
    """Each file in turn, open until the next is asked for; None for one that is gone."""
    places = [_large_place(root, key, span) for key, span in zip(keys, spans)]
    small = [number for number, place in enumerate(places) if place is None]
    contents = root.read([keys[n] for n in small], [spans[n] for n in small])
    for place in places:
        if place:
            with io.BufferedReader(_Region(place)) as file:
                yield file
        else:
            data = next(contents)
            yield None if data is None else io.BytesIO(data)


def hash_and_size(file: BinaryIO) -> tuple[int, int]:
    """The hash is `sources.content_hash` of its bytes."""
    state = xxhash.xxh3_64()
    file.seek(0)
    while block := file.read(_BLOCK):
        state.update(block)
    return state.intdigest(), file.tell()


@functools.lru_cache(1 << 16)
def _hash_of(place: Place, version: str | None) -> int:
    """A process hashes a large file again only when its size or its times have changed."""
    with _Region(place) as file:
        return hash_and_size(file)[0]  # type: ignore[arg-type]


@contextlib.contextmanager
def verified(roots: Sequence[Root], key: str, row: np.void) -> Iterator[BinaryIO]:
    """A sample's file, proved to hold the bytes that were indexed."""
    root = roots[row["origin"]]
    place = _large_place(root, key, (int(row["offset"]), int(row["bytes"]))) if row["bytes"] >= LARGE_BYTES else None
    if place and _hash_of(place, file_stat(place.path).version) == row["hash"]:
        with io.BufferedReader(_Region(place)) as file:
            yield file
    else:
        yield io.BytesIO(images.verified(roots, key, row))
