"""Requests to any server. Each starts at once on fsspec's thread, is retried with back-off, and gives a Future."""

import asyncio
import collections
import contextlib
import errno
import os
import random
import threading
import time
from collections.abc import Awaitable, Callable, Generator, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from logitcache import console
from logitcache.errors import ConfigError, LogitcacheError, RemoteError, missing_extra
from logitcache.remote import environment, failures
from logitcache.remote.address import EXTRAS, Address, Info

CONNECTIONS = 96  # per process and server
BLOCK_BYTES = 1 << 23  # large files come in blocks, so that a cut connection loses little
BYTES_AHEAD = 1 << 26
FIRST_PAUSE = 0.02
LONGEST_PAUSE = 10.0
SHORTEST_TIMEOUT = 2.0
WARN_AFTER = 5.0  # seconds of failing
UNKNOWN_HOST_SECONDS = 3.0  # a server that has never answered is more likely a typing mistake than an outage
_TRIES = 3  # at least

Result = TypeVar("Result")
Span = tuple[int, int]  # the first byte, and the one after the last


class _Server:
    """One process's connections to one host or bucket."""

    def __init__(self, url: Address) -> None:
        timeout = max(environment.retry_seconds() / 4, SHORTEST_TIMEOUT)
        try:
            from fsspec import asyn

            from logitcache.remote import bucket

            if url.is_web:
                from logitcache.remote import web
            self.client: Any = web.Web(url, timeout) if url.is_web else bucket.Bucket(url, timeout, CONNECTIONS)
        except ImportError:
            raise missing_extra(EXTRAS[url.scheme], f"{url.scheme}://") from None
        except Exception as error:
            failure = failures.judge(url, error)
            raise RemoteError(f"Cannot connect to {url}: {failure.cause}. {failure.remedy}".strip()) from None
        self.loop = asyn.get_loop()
        self._turns = asyncio.Semaphore(CONNECTIONS)
        self._has_answered = False
        self._given_up = self._warned = -float("inf")

    async def retried(self, url: Address, verb: str, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """No error of a library gets out, not even as a cause: its text may hold a signature."""
        first_failure = None
        tries = 0
        while True:
            async with self._turns:
                started = time.monotonic()
                tries += 1
                try:
                    result = await attempt()
                    self._has_answered = True
                    self._given_up = -float("inf")
                    return result
                except FileNotFoundError:
                    self._has_answered = True
                    break
                except Exception as error:
                    if isinstance(error, LogitcacheError) or failures.is_local(error):
                        raise
                    failure = failures.judge(url, error)
                    is_unknown = failures.is_unreachable(error) and not self._has_answered
            if not failure.may_pass:
                raise RemoteError(
                    " ".join(f"Cannot {verb} {url}: {failure.cause}. {failure.remedy} {failures.AGAIN}".split())
                )
            first_failure = first_failure or started
            waited = time.monotonic() - first_failure
            patience = min(environment.retry_seconds(), UNKNOWN_HOST_SECONDS if is_unknown else float("inf"))
            # Requests that were queued behind one that has given up do not each wait as long again.
            if tries >= _TRIES and (waited >= patience or first_failure < self._given_up + 1):
                self._given_up = time.monotonic()
                raise RemoteError(
                    f"Cannot {verb} {url}: {failure.cause}. That was tried {tries} times in {waited:.0f} s "
                    f"({environment.RETRY_SECONDS} sets how long). {failures.AGAIN}"
                )
            if tries >= _TRIES and waited > WARN_AFTER and time.monotonic() > self._warned + patience:
                self._warned = time.monotonic()
                console.warn(f"Cannot {verb} {url}: {failure.cause}. Trying again.", any_rank=True)
            pause = min(FIRST_PAUSE * 2 ** min(tries, 16), LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
            await asyncio.sleep(min(pause, max(patience - waited, FIRST_PAUSE)))
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(url))

    def start(self, work: Awaitable[Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)  # type: ignore[arg-type]


_jitter = random.SystemRandom()  # which leaves the program's own generator alone
# A forked child keeps its parent's entries without using them: collecting one would close the parent's connections.
_servers: dict[tuple[object, ...], _Server] = {}
_locks: dict[int, threading.Lock] = collections.defaultdict(threading.Lock)


def _server(url: Address) -> _Server:
    signature = url.query if url.scheme == "az" else ""
    key = (os.getpid(), url.scheme, url.host, signature, *environment.of_clients(url.scheme))
    with _locks[os.getpid()]:
        if key not in _servers:
            _servers[key] = _Server(url)
        return _servers[key]


def stat(url: Address) -> Future[Info]:
    server = _server(url)
    return server.start(server.retried(url, "reach", lambda: server.client.stat(url)))


def read(url: Address, span: Span | None = None) -> Future[bytes]:
    """A span must lie within the file."""
    if span and span[0] >= span[1]:
        nothing = Future[bytes]()
        nothing.set_result(b"")
        return nothing
    server = _server(url)
    return server.start(server.retried(url, "read", lambda: server.client.read(url, span)))


def listing(url: Address) -> Future[dict[str, Info]]:
    """The files below a folder, at any depth. One that does not exist has none."""
    server = _server(url)

    async def below(folder: Address) -> dict[str, Info]:
        try:
            if not url.is_web:
                return await server.retried(folder, "list", lambda: server.client.listing(folder))
            files, folders = await server.retried(folder, "list", lambda: server.client.children(folder))
        except FileNotFoundError:
            return {}
        found = dict.fromkeys(files, Info())
        for name, inside in zip(folders, await asyncio.gather(*(below(folder / name) for name in folders))):
            found |= {f"{name}/{key}": info for key, info in inside.items()}
        return found

    return server.start(below(url))


def write(url: Address, data: bytes, overwrite: bool) -> Future[None]:
    url.require_writable()
    server = _server(url)

    async def attempt() -> None:
        try:
            await server.client.write(url, data, overwrite)
        except FileNotFoundError:
            raise ConfigError(f"Cannot write {url}: there is no such bucket or repository. Create it.") from None
        except Exception as error:
            if overwrite or not failures.is_taken(error):
                raise

    return server.start(server.retried(url, "write", attempt))


def delete(url: Address) -> Future[None]:
    url.require_writable()
    server = _server(url)

    async def attempt() -> None:
        with contextlib.suppress(FileNotFoundError):
            await server.client.delete(url)

    return server.start(server.retried(url, "delete", attempt))


def in_turn(wanted: Iterable[tuple[Address, Span | None]]) -> Generator[Future[bytes], None, None]:
    """A read for each, in order, with the next ones already under way."""
    waiting = collections.deque[tuple[Future[bytes], int]]()
    held = 0
    try:
        for url, span in wanted:
            size = span[1] - span[0] if span else (url.info and url.info.size) or 0
            waiting.append((read(url, span), size))
            held += size
            while len(waiting) >= CONNECTIONS or held >= BYTES_AHEAD:
                future, size = waiting.popleft()
                held -= size
                yield future
        while waiting:
            yield waiting.popleft()[0]
    finally:
        for future, _ in waiting:
            future.cancel()


def download(url: Address, path: Path) -> None:
    info = url.info or stat(url).result()
    url = url.with_info(info)
    size = info.size or 0
    if url.is_web and not (info.has_ranges and size > BLOCK_BYTES):
        server = _server(url)
        server.start(server.retried(url, "read", lambda: server.client.download(url, path))).result()
    elif size <= BLOCK_BYTES:
        path.write_bytes(read(url).result())
    else:
        with open(path, "wb") as file:
            for block in in_turn((url, (at, min(at + BLOCK_BYTES, size))) for at in range(0, size, BLOCK_BYTES)):
                file.write(block.result())
    require_unchanged(url)


def require_unchanged(url: Address) -> None:
    """A bucket's reads do not say which version they are of. A web server's do, and each has been compared."""
    if not url.is_web and url.info and url.info.version and stat(url).result().version != url.info.version:
        raise failures.changed(url)
