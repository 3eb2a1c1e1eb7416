"""Requests to any server. Each starts at once on fsspec's thread, is retried, and gives a Future."""

import asyncio
import collections
import contextlib
import functools
import os
import pkgutil
import threading
from collections.abc import Awaitable, Generator, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from logitcache.errors import ConfigError, RemoteError, missing_extra
from logitcache.remote import environment, failures
from logitcache.remote.address import EXTRAS, Address, Info
from logitcache.remote.retries import CONNECTIONS, Retries

BLOCK_BYTES = 1 << 23  # large files come in blocks, so that a cut connection loses little
BYTES_AHEAD = 1 << 26
# By extra. Each is imported when it is first needed, and made from a URL.
_CLIENTS = {"s3": "s3:S3", "gs": "gs:Google", "az": "az:Azure", "hf": "hf:Hub", "http": "web:Web"}

Result = TypeVar("Result")
Span = tuple[int, int]  # the first byte, and the one after the last


class _Server:
    """One process's connections to one host or bucket."""

    def __init__(self, url: Address) -> None:
        try:
            from fsspec import asyn

            self.client = pkgutil.resolve_name(f"logitcache.remote.{_CLIENTS[EXTRAS[url.scheme]]}")(url)
        except ImportError:
            raise missing_extra(EXTRAS[url.scheme], f"{url.scheme}://") from None
        except ConfigError:
            raise
        except Exception as error:
            failure = failures.judge(url, error)
            raise RemoteError(f"Cannot connect to {url}: {failure.cause}. {failure.remedy}".strip()) from None
        self.loop = asyn.get_loop()
        self.retried = Retries().run

    def start(self, work: Awaitable[Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)  # type: ignore[arg-type]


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

    async def by_pages() -> dict[str, Info]:
        found: dict[str, Info] = {}
        token = None
        while True:
            try:
                files, token = await server.retried(url, "list", functools.partial(server.client.page, url, token))
            except FileNotFoundError:
                return {}
            found |= files
            if token is None:
                return found

    async def by_links(folder: Address) -> dict[str, Info]:
        try:
            files, folders = await server.retried(folder, "list", lambda: server.client.children(folder))
        except FileNotFoundError:
            return {}
        found = dict.fromkeys(files, Info())
        for name, inside in zip(folders, await asyncio.gather(*(by_links(folder / name) for name in folders))):
            found |= {f"{name}/{key}": info for key, info in inside.items()}
        return found

    return server.start(by_links(url) if url.is_web else by_pages())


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
    if url.is_web or not (url.info and url.info.version):
        return
    server = _server(url)
    if server.start(server.retried(url, "reach", lambda: server.client.version(url))).result() != url.info.version:
        raise failures.changed(url)
