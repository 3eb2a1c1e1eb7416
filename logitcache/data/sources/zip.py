"""A zip file, read in place."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

from logitcache.config.data import DataConfig
from logitcache.data import unpacking
from logitcache.data.doubts import Doubt
from logitcache.data.source import Contents, Entry, Place, Stat, member_stats, require_size
from logitcache.errors import ConfigError
from logitcache.remote.url import Location

_ENCRYPTED = 0x1
_UTF8_NAME = 0x800
_WESTERN = re.compile(r"[ -~ßÀ-öø-ÿ]*")  # other code pages show as lines, blocks and Greek letters


class Zip:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @classmethod
    def open(cls, data: Any) -> Self | None:
        return cls(data) if isinstance(data, Path) and data.suffix.lower() == ".zip" and data.is_file() else None

    def list(self, settings: DataConfig) -> Contents:
        return contents_of(self.path, self.path)

    def stat(self, entries: Sequence[Entry]) -> Iterable[Stat]:
        return member_stats(self.path, entries)

    def read(self, entries: Sequence[Entry]) -> Iterator[bytes]:
        with open(self.path, "rb") as file:
            for entry in entries:
                require_size(entry.key, entry.size)
                yield read_member(file, entry.offset, entry.size)

    def place(self, entry: Entry) -> Place | None:
        with open(self.path, "rb") as file:
            file.seek(entry.offset)
            header = file.read(30)
        return Place(str(self.path), entry.offset + header_bytes(header), entry.size) if _is_stored(header) else None


def _members(file: Path | BinaryIO, path: Location) -> Iterator[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, EOFError, UnicodeDecodeError) as error:
        raise unpacking.damaged(path, error) from error
    for member in members:
        if member.flag_bits & _ENCRYPTED or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ConfigError(f"{member.filename} in {path} is encrypted or not deflated. Unpack the archive.")
        if not member.is_dir():
            yield member


def contents_of(file: Path | BinaryIO, path: Location) -> Contents:
    contents = Contents(keys_are_paths=True)
    guessed = set()  # folders whose names are read as zip's own code page, cp437
    for member in _members(file, path):
        name = member.filename
        if not member.flag_bits & _UTF8_NAME and name == member.orig_filename:
            try:  # macOS and Info-ZIP write UTF-8 without saying so
                name = name.encode("cp437").decode()
            except UnicodeDecodeError:
                guessed.add(os.path.dirname(name))
        contents.add_file(name, member.header_offset, member.file_size)
    if garbled := sorted(folder for folder in guessed if not _WESTERN.fullmatch(folder)):
        contents.notes.warnings.append(
            Doubt(
                f"{path} does not say how its names are encoded, and '{garbled[0]}' looks garbled. Unpack it with the "
                "right code page (unzip -O) and give the folder."
            )
        )
    elif accented := sorted(folder for folder in guessed if not folder.isascii()):
        contents.notes.facts.append(f"The names in {path} are read as Western European, such as '{accented[0]}'.")
    return contents


def header_bytes(header: bytes) -> int:
    """The length of a member's own header, from its first 30 bytes."""
    return 30 + int.from_bytes(header[26:28], "little") + int.from_bytes(header[28:30], "little")


def _is_stored(header: bytes) -> bool:
    return header[8:10] == b"\0\0"


def most_packed(size: int) -> int:
    return size + size // 8 + 1024


def read_member(file: BinaryIO, offset: int, size: int) -> bytes:
    """Starts at the member's own header: ZipFile would parse the whole directory for each read."""
    file.seek(offset)
    header = file.read(30)
    file.seek(offset + header_bytes(header))
    if _is_stored(header) or not size:
        return file.read(size)
    try:
        return zlib.decompressobj(-15).decompress(file.read(most_packed(size)), size)
    except zlib.error:
        return b""  # the content hash or the decoder rejects it
