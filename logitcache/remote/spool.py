"""Local copies of remote files, within a size bound. All processes of a machine share them.

An entry is a folder that appears whole. The least recently used go first, at any time: a reader that finds its entry
gone asks for it again.
"""

import contextlib
import math
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from logitcache import console
from logitcache.errors import ConfigError
from logitcache.remote import client, environment
from logitcache.remote.url import Url

DEFAULT_BYTES = 50 * 10**9  # or half of the room on its disk
# A copy gets this time of modification, so that any later write to it shows.
_UNTOUCHED_NS = 10**18
_ENTRY = re.compile(r"(?P<name>(?P<kind>[a-z]+)-[0-9a-f]{16}-(?P<room>\d+))(?P<scratch>\.\w+)?")
_KEPT_LONGEST = "catalog"  # small, and a pass over a whole archive to make again


def folder() -> Path:
    return environment.spool_home() / "remote"


def bound() -> int:
    """In bytes."""
    if (given := environment.spool_bytes()) is not None:
        return given
    folder().mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder()).free
    if free >= 2 * DEFAULT_BYTES:
        return DEFAULT_BYTES
    return min(DEFAULT_BYTES, (free + sum(room for _, room in _entries())) // 2)


def too_small(reason: str, needed: float, more: str = "") -> ConfigError:
    return ConfigError(
        f"{reason} That needs a spool of {console.size_text(needed)}, and {folder()} is bounded to "
        f"{console.size_text(bound())}. Set {environment.SPOOL_MB}={math.ceil(needed / 1e6)} or more, and if need be "
        f"{environment.SPOOL} to a folder on a larger disk.{more}"
    )


def entry(kind: str, url: Url, room: int) -> Path:
    """Where that version of the file is kept, in `room` bytes. No signature goes into the name."""
    identity = repr((str(url), url.stat().size, url.stat().version))
    return folder() / f"{kind}-{xxhash.xxh3_64_hexdigest(identity.encode(errors='replace'))}-{room}"


def work_folder(url: Url) -> Path:
    """For the unfinished work of a cache in a bucket. It is outside the bound, and is never evicted."""
    return environment.spool_home() / "work" / xxhash.xxh3_64_hexdigest(str(url).encode(errors="replace"))


def holds(file: Path) -> bool:
    return file.parent.parent == folder()


def has(file: Path) -> bool:
    """Whether a file of an entry is there as it was fetched. Asking counts as a use."""
    try:
        os.utime(file.parent)
        return file.stat().st_mtime_ns == _UNTOUCHED_NS
    except FileNotFoundError:
        return False


def fetch(file: Path, make: Callable[[Path], None]) -> bool:
    """Sees that `file`, in its `entry`, is there. One process runs `make` while the others wait; that one gets True."""
    if has(file):
        return False
    with _lock(file.parent.name):
        if has(file):
            return False
        drop(file.parent)
        scratch = _reserve(file.parent)
        try:
            make(scratch / file.name)
            with open(scratch / file.name, "rb+") as written:
                os.fsync(written.fileno())
            os.utime(scratch / file.name, ns=(time.time_ns(), _UNTOUCHED_NS))
            with _lock("room"):  # so that no count misses it under both names
                drop(file.parent)
                os.rename(scratch, file.parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return True


def opened(kind: str, url: Url) -> BinaryIO:
    """The copy of a file. It stays readable while it is open, even if it is evicted."""
    url = url.with_info(client.stat(url).result())
    file = entry(kind, url, url.stat().size or 0) / url.name
    while True:
        fetch(file, lambda path: client.download(url, path))
        with contextlib.suppress(FileNotFoundError):
            return open(file, "rb")


def drop(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)


def size_of(path: Path) -> int:
    total = 0
    with contextlib.suppress(FileNotFoundError), os.scandir(path) as files:
        for file in files:
            total += file.stat().st_size
    return total


def trim() -> None:
    """For an entry that has grown beyond its room, or a bound that has been lowered."""
    with _lock("room"):
        _make_room(0)


def _reserve(path: Path) -> Path:
    """A scratch folder, whose name claims the room."""
    room = int(path.name.rpartition("-")[2])
    scratch = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    while True:
        if room > bound():
            raise too_small(f"A file of {console.size_text(room)} has to be fetched.", room)
        with _lock("room"):
            for left in path.parent.glob(f"{path.name}.*"):  # by a process that was killed
                drop(left)
            if _make_room(room):
                scratch.mkdir()
                return scratch
        time.sleep(0.05)  # other downloads hold the room


def _make_room(room: int) -> bool:
    entries = _entries()
    excess = sum(size for _, size in entries) + room - bound()
    for match, size in entries:
        if excess <= 0 and not match["scratch"]:
            break
        with contextlib.suppress(TimeoutError), _lock(match["name"], wait=False):  # which a download holds
            drop(folder() / match[0])
            excess -= size
    return excess <= 0


def _entries() -> list[tuple[re.Match[str], int]]:
    """Each with the room that it takes, in the order in which to drop them."""
    found = []
    for name in os.listdir(folder()):
        if match := _ENTRY.fullmatch(name):
            with contextlib.suppress(FileNotFoundError):
                rank = (not match["scratch"], match["kind"] == _KEPT_LONGEST, (folder() / name).stat().st_mtime_ns)
                found.append((rank, match, max(int(match["room"]), size_of(folder() / name))))
    return [(match, size) for _, match, size in sorted(found, key=lambda each: each[0])]


def _lock(name: str, wait: bool = True) -> Any:
    import filelock

    (folder() / "locks").mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(folder() / "locks" / name, timeout=-1 if wait else 0, poll_interval=0.01)
