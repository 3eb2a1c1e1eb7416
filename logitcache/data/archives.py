"""Tar and zip files as sources, read in place. No member is ever extracted under its own name."""

import bz2
import gzip
import json
import lzma
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from logitcache import console
from logitcache.data import columnar, spool
from logitcache.data.listing import Found, Listing, Span, is_clutter, is_image, splits
from logitcache.errors import ConfigError, some

_ARCHIVE = re.compile(r"\.(tar|tar\.gz|tgz|tar\.xz|tar\.bz2|zip|parquet|arrow)$", re.IGNORECASE)
_COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip, b"\xfd7z": lzma, b"BZh": bz2}
_SHARD = re.compile(r"(.*[-_.]\d+|0\d\d+)$")  # such as train-0007: a number, not a class
_SPLIT = re.compile(r"(|.*[-_.])(train|validation|valid|val|test)([-_.]?\d.*)?", re.IGNORECASE)
MAX_SIDECAR_BYTES = 1 << 20


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE.search(name))


def list_archives(paths: Sequence[Path], base: Path, validation: bool) -> Found:
    """Keys start with the archive's path below `base`, unless there is only one archive."""
    # Archives named like PREFIX-train-07 are a split if they share the prefix; bullet_train and blood_test are classes.
    named = {path: match for path in paths if (match := _SPLIT.fullmatch(_ARCHIVE.sub("", path.name)))}
    train, val = (
        splits(m[2].lower() for m in named.values()) if len({m[1] for m in named.values()}) == 1 else ("", None)
    )
    if val:
        if others := [path.name for path in paths if path not in named]:
            console.warn(f"Leaving out {some(others)}, which belong to neither the training nor the validation part.")
        paths = [path for path, match in named.items() if match[2].lower() == (val if validation else train)]
    if all(path.suffix.lower() in columnar.EXTENSIONS for path in paths):
        return Found([columnar.list_rows(path, path.relative_to(base).as_posix()) for path in paths], bool(val))
    members = [_members(path) for path in paths]
    top, has_validation = _top({key.rpartition("/")[0] for each in members for key in each.keys}, validation)
    stems = [_ARCHIVE.sub("", path.name) for path in paths]
    per_class = len(paths) > 1 and not all(map(_SHARD.match, stems))
    listings = []
    for path, stem, whole in zip(paths, stems, members):
        listing = Listing(whole.root, ignored=whole.ignored)
        prefix = f"{path.relative_to(base).as_posix()}/" if len(paths) > 1 else ""
        for key, label, span in zip(whole.keys, whole.labels, whole.spans):
            if key.startswith(top):
                folder, slash, _ = key[len(top) :].partition("/")
                listing.add(prefix + key, label or (folder if slash else stem if per_class else None), span)
        listings.append(listing)
    return Found(listings, has_validation or bool(val))


def _top(folders: set[str], validation: bool) -> tuple[str, bool]:
    """The prefix below which the class folders lie: past any folder that wraps everything, and into the split."""
    top, has_validation = "", False
    while names := {f"{folder}/"[len(top) :].partition("/")[0] for folder in folders if f"{folder}/".startswith(top)}:
        train, val = splits(names - {""})
        if val and not has_validation:
            top, has_validation = f"{top}{val if validation else train}/", True
            break
        if len(names) > 1 or names == {""}:
            break
        top += f"{names.pop()}/"
    return top, has_validation


def _members(path: Path) -> Listing:
    """Images under their member names, labelled where WebDataset's NAME.cls or NAME.json says so."""
    try:
        with open(path, "rb") as file:
            module = _COMPRESSED.get(file.read(3))
        plain = spool.unpacked(path, lambda out: _decompress(module, path, out)) if module else path
        listing, sidecars = Listing(os.path.abspath(plain)), {}
        with open(plain, "rb") as file:
            for name, span in _zip_members(path) if is_zip(plain) else _tar_members(file):
                key = "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))
                if any(map(is_clutter, key.split("/"))):  # which includes ".."
                    continue
                if is_image(key):
                    listing.add(key, None, span)
                elif key.endswith((".cls", ".json")) and span[1] <= MAX_SIDECAR_BYTES:
                    if label := _label(key, read_span(file, span, is_zip(plain))):
                        sidecars[key.rpartition(".")[0]] = label
                else:
                    listing.ignore(key.rpartition("/")[2])
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise ConfigError(f"{path} is damaged or cut short ({error}). Fetch it again, or leave it out.") from error
    listing.labels = [sidecars.get(key.rpartition(".")[0]) for key in listing.keys]
    return listing


def _decompress(module: Any, path: Path, out: BinaryIO) -> None:
    with module.open(path) as packed:
        shutil.copyfileobj(packed, out, 1 << 20)


def _label(key: str, data: bytes) -> str | None:
    try:
        label = data.decode().strip() if key.endswith(".cls") else json.loads(data).get("label")
    except (ValueError, AttributeError, RecursionError):
        return None
    return None if label in (None, "", -1, "-1") else str(label)


def _tar_members(file: BinaryIO) -> Iterator[tuple[str, Span]]:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        members, end = archive.getmembers(), archive.offset
    file.seek(end)
    if file.read(512) != bytes(512):  # tarfile takes a broken or missing header for the end
        raise tarfile.ReadError("it has no end marker")
    spans: dict[str, Span] = {}
    for member in members:
        if member.isreg() and not member.issparse():
            spans[member.name] = member.offset_data, member.size
        elif member.islnk() and member.linkname in spans:  # symbolic links, which may point anywhere, are left out
            spans[member.name] = spans[member.linkname]
    yield from spans.items()


def _zip_members(path: Path) -> Iterator[tuple[str, Span]]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ConfigError(f"{member.filename} in {path} is encrypted or not deflated. Unpack the archive.")
            if not member.is_dir():
                yield member.filename, (member.header_offset, member.file_size)


def is_zip(path: str | Path) -> bool:
    return os.fspath(path).lower().endswith(".zip")


def read_span(file: BinaryIO, span: Span, zipped: bool) -> bytes:
    """Damage shows as wrong bytes, which the content hash or the decoder then rejects."""
    offset, size = span
    file.seek(offset)
    if not zipped:
        return file.read(size)
    header = file.read(30)
    file.seek(int.from_bytes(header[26:28], "little") + int.from_bytes(header[28:30], "little"), os.SEEK_CUR)
    if header[8:10] == b"\0\0" or not size:
        return file.read(size)
    try:
        return zlib.decompressobj(-15).decompress(file.read(size + size // 8 + 1024), size)
    except zlib.error:
        return b""
