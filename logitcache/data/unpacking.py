"""Where data with no random access (compressed tar, Parquet, .npz) is unpacked, once."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from logitcache import console, files
from logitcache.errors import ConfigError
from logitcache.remote import environment, spool
from logitcache.remote.url import Location


def unpacked(source: Path, unpack: Callable[[BinaryIO], None], *member: str) -> Path:
    """The file that `unpack` writes. A source that is unpacked to several files names each as a `member`."""
    status = source.stat()
    name = files.checksum(files.pack([os.path.realpath(source), status.st_size, status.st_mtime_ns, *member]))
    is_fetched = spool.holds(source)  # what it is unpacked to then counts towards the bound, and is evicted with it
    path = (source.parent if is_fetched else environment.spool_home()) / name
    if not path.exists():
        if not is_fetched:
            what = source.joinpath(*member)
            console.say(f"{what} has no random access, so it is unpacked once to {path} (LOGITCACHE_SPOOL moves that).")
        with files.atomic(path, overwrite=False) as scratch, open(scratch, "wb") as file:
            unpack(file)
    return path


def damaged(source: Location, error: Exception) -> ConfigError:
    return ConfigError(f"{source} is damaged or cut short ({error}). Fetch it again, or leave it out.")
