"""hf://. The Hub allows few calls to its API, such as listings, and many more requests for the files themselves."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from huggingface_hub import HfFileSystem, get_hf_file_metadata
from huggingface_hub.errors import EntryNotFoundError

from logitcache.remote.address import Address, Info
from logitcache.remote.bucket import Bucket, Page, info_of, path_of

KEEP_SECONDS = 10.0  # for which a folder's listing answers for its files


class Hub(Bucket):
    def __init__(self, url: Address) -> None:
        super().__init__(_System(skip_instance_cache=True))
        self._asking = asyncio.Lock()  # or requests that start together would each make the same call
        self._listed = -math.inf

    async def stat(self, url: Address) -> Info:
        return info_of(await self._details(url, KEEP_SECONDS))

    async def version(self, url: Address) -> str:
        """The listing is kept if the file's own headers confirm it."""
        details = await self._details(url, math.inf)
        location = await self._call("url", url)
        etag = (await _in_thread(get_hf_file_metadata, location, token=self._system.token)).etag
        if etag != (details["lfs"].sha256 if details.get("lfs") else details.get("blob_id")):
            details = await self._details(url, 0)
        return info_of(details).version

    async def read(self, url: Address, span: tuple[int, int] | None) -> bytes:
        async with self._asking:
            await self._call("resolve_path", url)  # which looks the repository up, once
        if span is None:
            return await self._call("cat_file", url, block_size=0)
        return await super().read(url, span)

    async def page(self, url: Address, token: str | None) -> Page:
        async with self._asking:
            page = await super().page(url, token)
            self._listed = time.monotonic()
            return page

    async def write(self, url: Address, data: bytes, overwrite: bool) -> None:
        if not overwrite:  # whether the file exists must not come from an old listing
            self._system.invalidate_cache()
        await super().write(url, data, overwrite)

    async def _details(self, url: Address, oldest: float) -> dict[str, Any]:
        """From a listing that is at most `oldest` seconds old."""
        asked = time.monotonic()
        async with self._asking:
            if asked - self._listed < oldest:
                return await self._call("info", url)
            self._system.invalidate_cache()
            try:
                return await self._call("info", url)
            finally:
                self._listed = time.monotonic()

    async def _read_part(self, url: Address, start: int, end: int) -> bytes:
        """Without a size, opening the file would list its folder. With a cache, it would read far ahead."""
        return await self._call("cat_file", url, start=start, end=end, size=end, cache_type="none")

    async def _call(self, method: str, url: Address, *arguments: Any, **options: Any) -> Any:
        return await _in_thread(getattr(self._system, method), path_of(url), *arguments, **options)


class _System(HfFileSystem):
    def isdir(self, path: str) -> bool:
        """Asked only before each read of a file, where it would list the file's folder."""
        return False


async def _in_thread(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return await asyncio.to_thread(function, *arguments, **options)
    except EntryNotFoundError:
        raise FileNotFoundError from None
