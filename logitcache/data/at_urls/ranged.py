"""A plain tar or a zip file at a URL, whose images are fetched by range requests."""

import contextlib
import io
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from logitcache import files
from logitcache.config.data import DataConfig
from logitcache.data import unpacking as unpacking
from logitcache.data.media.seekable import Seekable
from logitcache.data.source import Contents, Entry, Stat, modality_of, require_size
from logitcache.data.sources import tar, zip
from logitcache.data.sources.remote_folder import unless_gone
from logitcache.remote import client, spool
from logitcache.remote.client import Span
from logitcache.remote.url import Url

SMALL_BYTES = 4096  # other files up to this size, such as each image's label, are kept in a tar's catalog
JOINED_GAP = 1 << 15  # neighbours that are closer than this share a request
JOINED_BYTES = 1 << 22
_ZIP_HEADER_BYTES = 1024  # what a member's own header nearly always fits in


def can_read(url: Url) -> bool:
    return url.stat().has_ranges and url.name.lower().endswith((".tar", ".zip"))


def open_source(url: Url) -> "RangedTar | RangedZip":
    return RangedZip(url) if url.suffix.lower() == ".zip" else RangedTar(url)


class _Ranged:
    is_distant = True

    def __init__(self, url: Url) -> None:
        self.url = url
        self._size = url.stat().size or 0

    @property
    def is_prepared(self) -> bool:
        return True

    def prepare(self) -> None:
        """Does the slow part of listing."""

    def stat(self, entries: Sequence[Entry]) -> Iterable[Stat]:
        version = self.url.stat().version
        return [Stat(entry.size or None, f"{self._size} {version}" if version else None) for entry in entries]

    def request(self, entry: Entry) -> Callable[[], bytes | None]:
        future = client.read(self.url, self._span(entry))
        return lambda: None if (data := unless_gone(future)) is None else self._content(entry, data)

    def read(self, entries: Sequence[Entry]) -> Iterator[bytes | None]:
        runs = list(self._runs(entries))
        with contextlib.closing(client.in_turn((self.url, span) for span, _ in runs)) as reads:
            for number, future in enumerate(reads):
                (first, _), members = runs[number]
                data = unless_gone(future)
                # Indexing has no hashes yet that would show another version's bytes.
                if data is not None and len(entries) > 1 and number == len(runs) - 1:
                    client.require_unchanged(self.url)
                for entry in members:
                    start, end = self._span(entry)
                    yield None if data is None else self._content(entry, data[start - first : end - first])

    def _runs(self, entries: Sequence[Entry]) -> Iterator[tuple[Span, list[Entry]]]:
        run: list[Entry] = []
        first = last = 0
        for entry in entries:
            start, end = self._span(entry)
            if run and not (first <= start <= last + JOINED_GAP and end - first <= JOINED_BYTES):
                yield (first, last), run
                run = []
            first, last = (first, max(last, end)) if run else (start, end)
            run.append(entry)
        if run:
            yield (first, last), run

    def _span(self, entry: Entry) -> Span:
        require_size(entry.key, entry.size)
        return entry.offset, min(entry.offset + self._stored_bytes(entry), self._size)

    def _stored_bytes(self, entry: Entry) -> int:
        return entry.size

    def _content(self, entry: Entry, stored: bytes) -> bytes:
        return stored


class RangedZip(_Ranged):
    def list(self, settings: DataConfig) -> Contents:
        with _opened(self.url, ahead=1 << 16) as file:
            return zip.contents_of(file, self.url)

    def _stored_bytes(self, entry: Entry) -> int:
        return _ZIP_HEADER_BYTES + zip.most_packed(entry.size)

    def _content(self, entry: Entry, stored: bytes) -> bytes:
        if zip.header_bytes(stored) <= _ZIP_HEADER_BYTES:
            return zip.read_member(io.BytesIO(stored), 0, entry.size)
        with _opened(self.url, ahead=1 << 16) as file:
            return zip.read_member(file, entry.offset, entry.size)


class RangedTar(_Ranged):
    """A tar has no directory, so it is passed over once. What that finds is kept in the spool as its catalog."""

    def __init__(self, url: Url) -> None:
        super().__init__(url)
        self._catalog = spool.entry("catalog", url, 0) / "members"
        if not url.stat().version:  # so nothing says that an earlier catalog is still right
            spool.drop(self._catalog.parent)

    @property
    def is_prepared(self) -> bool:
        return spool.has(self._catalog)

    def prepare(self) -> None:
        if spool.fetch(self._catalog, self._write_catalog):
            spool.trim()

    def list(self, settings: DataConfig) -> Contents:
        contents = Contents(keys_are_paths=True)
        for name, offset, size, _ in self._members():
            contents.add_file(name, offset, size)
        return contents

    def read(self, entries: Sequence[Entry]) -> Iterator[bytes | None]:
        if entries and not any(modality_of(entry.key) for entry in entries):
            kept = {offset: content for _, offset, _, content in self._members()}
            if None not in (found := [kept[entry.offset] for entry in entries]):
                return iter(found)
        return super().read(entries)

    def _members(self) -> Any:
        """Each one's name, offset, size, and content if it is kept."""
        while True:
            spool.fetch(self._catalog, self._write_catalog)
            try:
                return files.unpack(zlib.decompress(self._catalog.read_bytes()))
            except (FileNotFoundError, zlib.error):
                spool.drop(self._catalog.parent)

    def _write_catalog(self, path: Path) -> None:
        kept = {}
        with _opened(self.url, ahead=JOINED_BYTES) as file:
            if tar.is_compressed(file):
                raise spool.too_small(f"{self.url} is compressed, so it must be fetched whole.", 3 * self._size)

            def keep(member: tarfile.TarInfo) -> None:
                if member.isreg() and member.size <= SMALL_BYTES and not modality_of(member.name):
                    file.seek(member.offset_data)
                    kept[member.offset_data] = file.read(member.size)

            try:
                spans = tar.members(file, keep)
            except tarfile.TarError as error:
                raise unpacking.damaged(self.url, error) from error
        client.require_unchanged(self.url)
        members = [(name, at, size, kept.get(at)) for name, (at, size) in spans.items()]
        path.write_bytes(zlib.compress(files.pack(members), 1))


def _opened(url: Url, ahead: int) -> BinaryIO:
    return io.BufferedReader(_RemoteFile(url), ahead)


class _RemoteFile(Seekable):
    def __init__(self, url: Url) -> None:
        super().__init__(url.stat().size or 0)
        self._url = url

    def readinto(self, buffer: Any) -> int:
        data = client.read(self._url, (self.position, min(self.position + len(buffer), self.size))).result()
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
