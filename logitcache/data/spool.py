"""Where data with no random access (compressed tar, Parquet) is unpacked, once."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from logitcache import console, files


def unpacked(source: Path, unpack: Callable[[BinaryIO], None]) -> Path:
    status = source.stat()
    name = files.checksum(files.pack([os.path.realpath(source), status.st_size, status.st_mtime_ns]))
    path = Path(os.environ.get("LOGITCACHE_SPOOL") or Path.home() / ".cache" / "logitcache", name)
    if not path.exists():
        console.say(f"{source} has no random access, so it is unpacked once to {path} (LOGITCACHE_SPOOL moves that).")
        with files.atomic(path, overwrite=False) as scratch, open(scratch, "wb") as file:
            unpack(file)
    return path
