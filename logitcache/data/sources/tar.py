"""A tar file. A plain one is read in place, and no member is ever extracted under its own name."""

import bz2
import functools
import gzip
import lzma
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

from logitcache.config.data import DataConfig
from logitcache.data import unpacking
from logitcache.data.source import Contents, Entry, Place, Span, Stat, member_stats, require_size

ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip, b"\xfd7z": lzma, b"BZh": bz2}


class Tar:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @classmethod
    def open(cls, data: Any) -> Self | None:
        return cls(data) if isinstance(data, Path) and data.name.lower().endswith(ENDINGS) and data.is_file() else None

    def list(self, settings: DataConfig) -> Contents:
        contents = Contents(keys_are_paths=True)
        try:
            with open(self._plain, "rb") as file:
                for name, span in members(file).items():
                    contents.add_file(name, *span)
        except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            raise unpacking.damaged(self.path, error) from error
        return contents

    def stat(self, entries: Sequence[Entry]) -> Iterable[Stat]:
        return member_stats(self.path, entries)

    def read(self, entries: Sequence[Entry]) -> Iterator[bytes]:
        return read_spans(self._plain, entries)

    def place(self, entry: Entry) -> Place:
        return Place(str(self._plain), entry.offset, entry.size)

    @functools.cached_property
    def _plain(self) -> Path:
        with open(self.path, "rb") as file:
            module = _COMPRESSED.get(file.read(3))

        def decompress(out: BinaryIO) -> None:
            with module.open(self.path) as packed:  # type: ignore[union-attr]
                shutil.copyfileobj(packed, out, 1 << 20)

        return unpacking.unpacked(self.path, decompress) if module else self.path


def read_spans(path: Path, entries: Sequence[Entry]) -> Iterator[bytes]:
    """Damage shows as wrong bytes, which the content hash or the decoder then rejects."""
    with open(path, "rb") as file:
        for entry in entries:
            require_size(entry.key, entry.size)
            file.seek(entry.offset)
            yield file.read(entry.size)


def is_compressed(file: BinaryIO) -> bool:
    start = file.read(3)
    file.seek(0)
    return start in _COMPRESSED


def members(file: BinaryIO, visit: Callable[[tarfile.TarInfo], None] | None = None) -> dict[str, Span]:
    """`visit` gets each member as the pass reaches it."""
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
        if visit:
            for member in archive:
                visit(member)
        found = archive.getmembers()
        file.seek(archive.offset)
    if file.read(512) != bytes(512):  # tarfile takes a broken or missing header for the end
        raise tarfile.ReadError("it has no end marker")
    spans: dict[str, Span] = {}
    for member in found:
        if member.isreg() and not member.issparse():
            spans[member.name] = member.offset_data, member.size
        elif member.islnk() and member.linkname in spans:  # symbolic links, which may point anywhere, are left out
            spans[member.name] = spans[member.linkname]
    return spans
