"""http:// and https://, through fsspec's session and with its settings.

fsspec's own calls would take a failing server for a missing file, and a whole file for the part that was asked for.
"""

import contextlib
import re
import string
import urllib.request
from collections.abc import AsyncIterator
from html.parser import HTMLParser
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import aiohttp
import fsspec
import yarl

from logitcache.errors import ConfigError
from logitcache.remote import environment
from logitcache.remote.address import Address, Info
from logitcache.remote.failures import BadReply, changed

_AS_GIVEN = "%/:=&?~+!$,;'@()*[]"
_ERROR_BYTES = 2000
_DEEPEST = 32  # folders; deeper ones are a link back up


class Web:
    def __init__(self, url: Address) -> None:
        # A redirect's URL may be signed, and aiohttp would quote it anew.
        ours = {"requote_redirect_url": False, "middlewares": [_quote_illegal]}
        theirs = fsspec.config.conf.get("http", {}).get("client_kwargs", {})
        self._system = fsspec.filesystem("http", skip_instance_cache=True, client_kwargs=ours | theirs)
        timeout = environment.timeout_seconds()
        self._timeout = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
        self._proxy = None if urllib.request.proxy_bypass(url.host) else urllib.request.getproxies().get(url.scheme)

    async def stat(self, url: Address) -> Info:
        """Asks for the first byte, since a signature for GET does not cover HEAD."""
        async with self._get(url, (0, 1)) as reply:
            if reply.status == 416:
                return Info(0, _version(reply))
            if reply.status == 206:
                await reply.read()  # so that the connection can be used again
            size = _total(reply)
            return Info(size, _version(reply), reply.content_type == "text/html", reply.status == 206 and bool(size))

    async def read(self, url: Address, span: tuple[int, int] | None) -> bytes:
        async with self._get(url, span) as reply:
            if span:
                _require_same(url, reply)
                if not reply.headers.get("Content-Range", "").startswith(f"bytes {span[0]}-"):
                    raise BadReply("it sent another part of the file than was asked for")
            data = await reply.read()
        if span and len(data) != span[1] - span[0]:
            raise BadReply("its reply was cut short")
        return data

    async def download(self, url: Address, path: Path) -> None:
        async with self._get(url, None) as reply:
            if url.info and url.info.version:
                _require_same(url, reply)
            with open(path, "wb") as file:
                async for block in reply.content.iter_any():
                    file.write(block)
        if url.info and url.info.size and reply.content_length is None and path.stat().st_size < url.info.size:
            raise BadReply("its reply was cut short")

    async def children(self, url: Address) -> tuple[list[str], list[str]]:
        """The files and the folders that a server's own listing links to."""
        async with self._get(url, None, folder=True) as reply:
            page = await reply.text(errors="replace") if reply.content_type == "text/html" else ""
        links = _Links()
        links.feed(page)
        here = f"{url}/"
        folder = unquote(urlsplit(here).path)
        files = set[str]()
        folders = set[str]()
        for target in (urlsplit(urljoin(here, link)) for link in links.found):
            path = unquote(target.path, errors="surrogateescape")
            name = path.removeprefix(folder).removesuffix("/")
            if (
                target.netloc == url.host
                and path.startswith(folder)
                and name not in ("", ".", "..")
                and "/" not in name
            ):
                (folders if path.endswith("/") else files).add(name)
        if folders and len(url.parts) > _DEEPEST:
            raise ConfigError(f"The folders of {url} are nested without end. Remove the link that leads back up.")
        return sorted(files), sorted(folders)

    @contextlib.asynccontextmanager
    async def _get(self, url: Address, span: tuple[int, int] | None, folder: bool = False) -> AsyncIterator[Any]:
        options = {"timeout": self._timeout, "proxy": self._proxy, **self._system.kwargs}
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
        path = f"{url.path}/" if folder and url.path else url.path
        login = f"{url.login}@" if url.login else ""
        query = f"?{url.query}" if url.query else ""
        target = yarl.URL(f"{url.scheme}://{login}{url.host}/{quote(path + query, _AS_GIVEN)}", encoded=True)
        session = await self._system.set_session()
        # A .tar.gz file is often served as if it were compressed for the journey only.
        async with session.get(target, headers=headers, auto_decompress=folder, **options) as reply:
            if reply.status == 404:
                raise FileNotFoundError
            if reply.status >= 300 and not (span and reply.status == 416):
                body = b""
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    body = await reply.content.read(_ERROR_BYTES)
                raise BadReply(f"{reply.reason} {body.decode(errors='replace')}", reply.status, reply.headers)
            yield reply


async def _quote_illegal(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """Some servers redirect to a URL with spaces or letters beyond ASCII, which no request may hold."""
    given = request.url.raw_path_qs
    if (legal := quote(given, string.punctuation, errors="surrogateescape")) != given:
        request.url = yarl.URL(f"{request.url.origin()}{legal}", encoded=True)
    return await send(request)


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.found += [value for name, value in attrs if name == "href" and value]


def _version(reply: Any) -> str:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified") or ""


def _total(reply: Any) -> int | None:
    """The size of the whole file."""
    if reply.status == 200:
        return reply.content_length
    match = re.search(r"/(\d+)$", reply.headers.get("Content-Range", ""))
    return int(match[1]) if match else None


def _require_same(url: Address, reply: Any) -> None:
    known = url.info or Info()
    sizes = {known.size, _total(reply)} - {None}
    versions = {known.version, _version(reply)} - {""}
    if reply.status == 416 or len(sizes) > 1 or len(versions) > 1:
        raise changed(url)
