"""s3://, gs://, az:// and hf://, each through its fsspec file system. That finds the user's credentials."""

import asyncio
from typing import Any

import fsspec

from logitcache.remote.address import Address, Info
from logitcache.remote.failures import changed

_VERSIONS = ("ETag", "etag", "blob_id", "xet_hash")


class Bucket:
    def __init__(self, url: Address, timeout: float, connections: int) -> None:
        options: dict[str, Any] = {}
        if url.scheme == "s3":  # retries and concurrency are ours
            ours = {"max_pool_connections": connections, "read_timeout": timeout, "retries": {"total_max_attempts": 1}}
            theirs = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options = {"config_kwargs": ours | theirs, "max_concurrency": 1, "use_listings_cache": False}
        if url.scheme == "az" and url.query:
            options = {"sas_token": url.query}
        self._system = fsspec.filesystem(url.scheme, skip_instance_cache=True, **options)
        if url.scheme == "s3":
            self._system.retries = 1

    async def stat(self, url: Address) -> Info:
        self._system.invalidate_cache()
        return _info(await self._call("info", url))

    async def read(self, url: Address, span: tuple[int, int] | None) -> bytes:
        if span is None:
            return await self._call("cat_file", url)
        # A file system that is not asynchronous opens the file, and would read far ahead.
        options = {} if self._system.async_impl else {"cache_type": "none"}
        try:
            data = await self._call("cat_file", url, start=span[0], end=span[1], **options)
        except Exception as error:
            if "InvalidRange" in f"{error} {error.__cause__}":
                raise changed(url) from None
            raise
        if len(data) != span[1] - span[0]:
            raise changed(url)
        return data

    async def listing(self, url: Address) -> dict[str, Info]:
        self._system.invalidate_cache()
        found = await self._call("find", url, detail=True)
        prefix = f"{_path(url)}/"
        return {
            name.removeprefix(prefix): _info(details)
            for name, details in found.items()
            if name.startswith(prefix) and details["type"] == "file" and not name.endswith("/")
        }

    async def write(self, url: Address, data: bytes, overwrite: bool) -> None:
        await self._call("pipe_file", url, data, mode="overwrite" if overwrite else "create")

    async def delete(self, url: Address) -> None:
        await self._call("rm_file", url)

    async def _call(self, method: str, url: Address, *arguments: Any, **options: Any) -> Any:
        if self._system.async_impl:
            return await getattr(self._system, f"_{method}")(_path(url), *arguments, **options)
        return await asyncio.to_thread(getattr(self._system, method), _path(url), *arguments, **options)


def _path(url: Address) -> str:
    return f"{url.host}/{url.path}".removesuffix("/")


def _info(details: dict[str, Any]) -> Info:
    version = next((str(details[key]).strip('"') for key in _VERSIONS if details.get(key)), "")
    return Info(details.get("size"), version, details["type"] == "directory")
