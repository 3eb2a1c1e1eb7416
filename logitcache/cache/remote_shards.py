"""The shards of a cache at a URL. Each is verified as it enters the spool, and is read from there."""

import collections
import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from logitcache import console, files
from logitcache.cache.shards import WRONG_HASH, Cell, DamagedShard, Shard
from logitcache.errors import CacheError, LogitcacheError
from logitcache.remote import environment, spool
from logitcache.remote.address import Info
from logitcache.remote.url import Url

AHEAD_SHARE = 0.25  # of the spool, which is what whole archives of images leave
EPOCHS_AHEAD = 4  # as many as one decode usually serves
FETCHES_AT_ONCE = 4
THREAD_NAME = "fetching ahead"
_TRIES = 3  # for a shard that arrives with the wrong hash

Result = TypeVar("Result")


def verified_bytes(url: Url) -> bytes:
    """The shard as the server has it now."""
    for _ in range(_TRIES):
        try:
            data = url.read_bytes()
        except FileNotFoundError:
            raise CacheError(f"The shard {url} is gone. `logitcache save` makes it again.", "missing_shard") from None
        if files.checksum(data) == url.stem[-16:]:
            return data
    raise DamagedShard(url, WRONG_HASH)


class RemoteShard:
    def __init__(self, path: Url, place: str) -> None:
        self.path = path
        self.place = place
        self.size = path.stat().size or 0
        # Its name holds its hash, which makes any version needless.
        self._copy = Shard(spool.entry("shard", path.with_info(Info(self.size)), self.size) / path.name, place)
        self._meta: dict[str, Any] | None = None

    def verify(self) -> dict[str, Any]:
        if self._meta is None:
            self._meta = self._from_copy(self._copy.verify)
        return self._meta

    def chunk(self, number: int) -> bytes:
        return self._from_copy(lambda: self._copy.chunk(number))

    def forget_copy(self) -> None:
        spool.drop(self._copy.path.parent)

    def is_spooled(self) -> bool:
        return spool.has(self._copy.path)

    def fetch(self) -> bool:
        if self.size > spool.bound():
            raise spool.too_small(f"The shard {self.path} has to be fetched.", self.size / AHEAD_SHARE)
        return spool.fetch(self._copy.path, self._download)

    def _download(self, path: Path) -> None:
        path.write_bytes(verified_bytes(self.path))

    def _from_copy(self, read: Callable[[], Result]) -> Result:
        while True:
            is_fresh = not self.is_spooled() and self.fetch()
            try:
                return read()
            except DamagedShard as error:
                if is_fresh and self.is_spooled():
                    raise DamagedShard(self.path, error.reason) from None
            except (LogitcacheError, FileNotFoundError):
                if self.is_spooled():
                    raise
            self.forget_copy()  # it was evicted just now, or the spool's disk has damaged it


class Prefetcher:
    """Training takes chunks from all over an epoch. So it fetches whole epochs, as many as the spool has room for."""

    def __init__(self) -> None:
        self._recent = collections.deque[int](maxlen=EPOCHS_AHEAD)
        self._wanted = collections.deque[RemoteShard]()
        self._threads: list[threading.Thread] = []
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, ()

    def reading(self, epoch: int, shards: Mapping[Cell, Sequence[Any]]) -> None:
        if epoch in self._recent:
            return
        self._recent.append(epoch)
        by_epoch: dict[int, list[RemoteShard]] = collections.defaultdict(list)
        for cell, copies in shards.items():
            by_epoch[cell.epoch].append(copies[0])
        order = sorted(by_epoch, key=lambda other: (other < epoch, other))
        bound = spool.bound()
        own = sum(shard.size for shard in by_epoch[epoch])
        if own > bound:
            self._warn(own)
            return
        room = AHEAD_SHARE * bound - own
        chosen = list(by_epoch[epoch])
        for other in order[1 : 1 + EPOCHS_AHEAD]:
            room -= sum(shard.size for shard in by_epoch[other])
            if room >= 0:
                chosen += by_epoch[other]
        # Asking marks those that are there as used, so that the others do not evict them.
        self._wanted = collections.deque(shard for shard in chosen if not shard.is_spooled())
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for _ in range(min(FETCHES_AT_ONCE - len(self._threads), len(self._wanted))):
            self._threads.append(threading.Thread(target=self._work, name=THREAD_NAME, daemon=True))
            self._threads[-1].start()

    def _work(self) -> None:
        # A failure comes up again, and is reported, when the shard is needed.
        with contextlib.suppress(IndexError, LogitcacheError, OSError):
            while True:
                self._wanted.popleft().fetch()

    def _warn(self, size: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            console.warn(
                f"One epoch of the cache takes {console.size_text(size)}, which is more than the spool's bound. Its "
                f"shards will be fetched many times over. Set {environment.SPOOL_MB}={2 * size / 1e6 + 1:.0f} or more."
            )
