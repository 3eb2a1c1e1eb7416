"""Files that appear whole or not at all, and that notice damage."""

import contextlib
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack
import xxhash

from logitcache.remote.url import Location, Url

PARTIAL = ".partial"


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def file_checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]


def pack(value: Any) -> bytes:
    return msgpack.packb(value, unicode_errors="surrogateescape")


def unpack(data: Any) -> Any:
    """Raises ValueError for anything but one whole msgpack value."""
    try:
        return msgpack.unpackb(data, unicode_errors="surrogateescape")
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ValueError("it is not valid msgpack") from error


def seal(fields: dict[str, Any]) -> bytes:
    """A msgpack map whose last entry is the checksum of the others."""
    return pack({**fields, "checksum": checksum(pack(fields))})


def unseal(data: Any) -> dict[str, Any]:
    fields = unpack(data)
    if not isinstance(fields, dict) or fields.pop("checksum", None) != checksum(pack(fields)):
        raise ValueError("its checksum is wrong")
    return fields


@contextlib.contextmanager
def atomic(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yields a scratch path, then syncs it and moves it to `path`. Without `overwrite`, the first writer wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{_scratch_prefix(path)}{uuid.uuid4().hex[:24]}{PARTIAL}")
    try:
        yield scratch
        with open(scratch, "rb+") as file:
            os.fsync(file.fileno())
        if not overwrite:
            with contextlib.suppress(OSError):  # it exists, or the file system has no hard links
                os.link(scratch, path)
        if overwrite or not path.exists():
            os.replace(scratch, path)
        _sync_folder(path.parent)
    except OSError as error:
        if error.errno and str(error.filename or scratch) == str(scratch):
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def _scratch_prefix(path: Path) -> str:
    return f".{checksum(os.fsencode(path.name))[:8]}"


def write_atomic(path: Location, *parts: Any, overwrite: bool = True) -> None:
    if isinstance(path, Url):
        path.write_bytes(b"".join(parts), overwrite=overwrite)
        return
    with atomic(path, overwrite=overwrite) as scratch, open(scratch, "wb") as file:
        file.writelines(parts)


def size_of(path: Location) -> int:
    """0 if a server does not tell."""
    return (path.stat().size or 0) if isinstance(path, Url) else path.stat().st_size


def remove_tree(folder: Location) -> None:
    """As far as it exists."""
    if isinstance(folder, Url):
        folder.remove_tree()
    else:
        shutil.rmtree(folder, ignore_errors=True)


def sweep_partials(folder: Path, older_than: float) -> None:
    """Deletes scratch files that killed writers left before the time `older_than`."""
    for path in folder.rglob(f".{'[0-9a-f]' * 32}{PARTIAL}"):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < older_than:
                path.unlink()


def sweep_partials_of(path: Path) -> None:
    """Deletes the scratch files that killed writers of this one file left."""
    for scratch in path.parent.glob(f"{_scratch_prefix(path)}{'[0-9a-f]' * 24}{PARTIAL}"):
        scratch.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
