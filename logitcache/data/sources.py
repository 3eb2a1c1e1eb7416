"""From DATA, as the user typed it, to listings and bytes."""

import errno
import os
import time
from collections.abc import Sequence
from pathlib import Path

import xxhash

from logitcache.data.folders import list_folder, splits
from logitcache.data.listing import Listing
from logitcache.data.tables import TABLE_EXTENSIONS, list_table
from logitcache.errors import ConfigError, LogitcacheError

RETRY_SECONDS = (0.1, 0.5, 2.0)
MAX_FILE_BYTES = 2**31 - 1


def list_data(data: Path, *, validation: bool = False) -> Listing:
    """The training or validation part of split data; all of any other."""
    if data.is_dir():
        train, val = splits(data)
        return list_folder(data, val if validation and val else train)
    if not data.exists():
        raise ConfigError(f"There is no data at {data}.")
    if data.suffix.lower() in TABLE_EXTENSIONS:
        return list_table(data)
    raise ConfigError(f"{data} is neither a folder of images nor a list of them ({', '.join(TABLE_EXTENSIONS)}).")


def list_training(data: Path | None, unlabelled: Sequence[Path] = ()) -> list[Listing]:
    """One listing per origin. An image under both `data` and `unlabelled` is listed once, with its label."""
    listings = [list_data(data)] if data else []
    for path in unlabelled:
        found, extra = list_data(path), []
        for listing in listings:
            base = os.path.realpath(listing.root)
            extra += [os.path.join(base, key) for key in listing.keys]
        taken, base = set(extra), os.path.realpath(found.root)
        keys = [key for key in found.keys if os.path.join(base, key) not in taken]
        listings.append(Listing(found.root, keys, [None] * len(keys), found.ignored))
    return listings


def has_validation(data: Path) -> bool:
    return data.is_dir() and splits(data)[1] is not None


def read(root: str | Path, key: str) -> bytes | None:
    """A file's bytes, or None if it is gone. Other I/O errors may pass, so they are retried, and never skipped."""
    path = os.path.join(root, key)
    for pause in (*RETRY_SECONDS, None):
        try:
            with open(path, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                    raise LogitcacheError(f"{path} is larger than the limit of 2 GB per image. Move it away.")
                return file.readall()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP):
                break
            if pause is None or isinstance(error, PermissionError):
                raise LogitcacheError(f"Cannot read {path}: {error.strerror}. Fix that and run again.") from error
            time.sleep(pause)
    return None


def content_hash(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data)
