"""One finished shard: an LMDB file that is built whole, named after its own hash, and never changed."""

import contextlib
import itertools
import mmap
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import lmdb

from logitcache import files
from logitcache.errors import CacheError, LogitcacheError
from logitcache.remote.url import Location, Url

_NAME = re.compile(r"s(\d{3,})-e(\d{5})-(\d{9,})-(\d{9,})-([0-9a-f]{16})\.mdb")
_META = b"meta"
WRONG_HASH = "its content does not have the hash in its name"
# Files of engine 0 open in every release of py-lmdb; release 3 added the choice.
_ENGINE: dict[str, Any] = {"lib_version": 0} if int(lmdb.__version__.split(".")[0]) >= 3 else {}

# LMDB refuses to open a path twice in a process, and an open handle does not survive a fork. So a shard is open
# only under this lock, for the length of one read.
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Cell(NamedTuple):
    """A place in the grid of shards: rows `start` to `end` of one segment in one epoch."""

    segment: int
    epoch: int
    start: int
    end: int

    def __str__(self) -> str:
        return f"s{self.segment:03}-e{self.epoch:05}-{self.start:09}-{self.end:09}"


class DamagedShard(CacheError):
    def __init__(self, path: Location, reason: object) -> None:
        remedy = "Run `logitcache check --repair`, then `logitcache save` (or `record`) to make it again."
        super().__init__(f"The shard {path} is damaged: {reason}. {remedy}", "damaged_shard")
        self.reason = str(reason)


def cell_of(name: str) -> Cell | None:
    match = _NAME.fullmatch(name)
    return Cell(*map(int, match.groups()[:4])) if match else None


def write(folder: Location, cell: Cell, meta: dict[str, Any], chunks: list[bytes], packed: bool) -> Location:
    """`packed` chunks are one value, end to end. LMDB would give each of a few kilobytes whole pages of its own."""
    if packed:
        meta, chunks = meta | {"ends": list(itertools.accumulate(map(len, chunks), initial=0))}, [b"".join(chunks)]
    try:
        # LMDB cannot write on network file systems.
        with tempfile.TemporaryDirectory(prefix="logitcache-") as scratch:
            built = os.path.join(scratch, "shard.mdb")
            room = sum(map(len, chunks)) + (len(chunks) + 16) * 65536
            environment = lmdb.open(built, room, subdir=False, lock=False, sync=False, **_ENGINE)
            with environment, environment.begin(write=True) as transaction:
                for number, chunk in enumerate(chunks):
                    transaction.put(number.to_bytes(4, "big"), chunk)
                transaction.put(_META, files.seal(meta))
            data = Path(built).read_bytes()
    except lmdb.Error as error:
        raise LogitcacheError(
            f"Cannot build a shard in {tempfile.gettempdir()} ({error}). Free some space there or set TMPDIR, "
            "then run the same command again: finished work is kept."
        ) from error
    path = folder / f"{cell}-{files.checksum(data)}.mdb"
    files.write_atomic(path, data, overwrite=isinstance(path, Url))  # which mends an upload that was cut short
    return path


class Shard:
    """Reads one file, after proving that it is whole and belongs at `place`."""

    def __init__(self, path: Path, place: str) -> None:
        self.path, self.place = path, place
        self._verified: tuple[int, ...] | None = None
        self._meta: dict[str, Any] = {}
        self._packed_at = 0

    def verify(self) -> dict[str, Any]:
        """Returns what its writers noted. LMDB trusts its input, so the file is hashed before it is mapped."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            raise CacheError(
                f"The shard {self.path} is gone. If the cache has been saved anew, open it again; "
                "otherwise `logitcache save` makes the shard again.",
                "missing_shard",
            ) from None
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if stamp != self._verified:
            if files.file_checksum(self.path) != self.path.stem[-16:]:
                raise DamagedShard(self.path, WRONG_HASH)
            with self._opened() as transaction:
                self._meta = files.unseal(transaction.get(_META, b""))
                start = bytes(transaction.get(bytes(4), b"")[:64])  # which holds a checksum, so it is unique
            if "ends" in self._meta:
                with open(self.path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                    self._packed_at = mapped.find(start)
            if self._meta.get("place") != self.place:
                raise DamagedShard(self.path, "it belongs to another cache, epoch or range")
            self._verified = stamp
        return self._meta

    def chunk(self, number: int) -> bytes:
        if ends := self.verify().get("ends"):  # LMDB keeps a value in one piece, and mapping it costs ten such reads
            with open(self.path, "rb", buffering=0) as file:
                file.seek(self._packed_at + ends[number])
                return file.read(ends[number + 1] - ends[number])
        with self._opened() as transaction:
            return bytes(transaction.get(number.to_bytes(4, "big"), b""))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            size = self.path.stat().st_size
            if size < 8192:
                raise ValueError("it is cut short")
            options = {"subdir": False, "readonly": True, "lock": False}
            with (
                _lock,
                lmdb.open(os.fsencode(self.path), size, **options) as opened,
                opened.begin(buffers=True) as transaction,
            ):
                if size < (opened.info()["last_pgno"] + 1) * opened.stat()["psize"]:
                    raise ValueError("it is cut short")
                yield transaction
        except (
            lmdb.InvalidError,
            lmdb.CorruptedError,
            lmdb.PageNotFoundError,
            lmdb.VersionMismatchError,
            ValueError,
        ) as error:
            raise DamagedShard(self.path, error) from error
        except lmdb.Error as error:  # not the file's fault, so `check --repair` must not delete it
            raise LogitcacheError(
                f"Cannot map {self.path} into memory: {error}. Try a copy on a local disk."
            ) from error
