"""What s3://, gs://, az:// and hf:// share. Each goes through its fsspec file system, which finds the credentials."""

from typing import Any

from logitcache.remote import failures
from logitcache.remote.address import Address, Info

_VERSIONS = ("ETag", "etag", "blob_id", "xet_hash")

Page = tuple[dict[str, Info], str | None]  # files by their path from the folder, and the token of the next page


class Bucket:
    def __init__(self, system: Any) -> None:
        self._system = system

    async def stat(self, url: Address) -> Info:
        self._system.invalidate_cache()
        return info_of(await self._call("info", url))

    async def version(self, url: Address) -> str:
        """As of this moment."""
        return (await self.stat(url)).version

    async def read(self, url: Address, span: tuple[int, int] | None) -> bytes:
        if span is None:
            return await self._call("cat_file", url)
        try:
            data = await self._read_part(url, *span)
        except Exception as error:
            if failures.status_of(error) == 416:
                raise failures.changed(url) from None
            raise
        if len(data) != span[1] - span[0]:
            raise failures.changed(url)
        return data

    async def page(self, url: Address, token: str | None) -> Page:
        """The whole listing as one page, which suits a file system that retries each of its own requests."""
        self._system.invalidate_cache()
        found = await self._call("find", url, detail=True)
        prefix = f"{path_of(url)}/"
        files = {
            name.removeprefix(prefix): info_of(details)
            for name, details in found.items()
            if name.startswith(prefix) and details["type"] == "file" and not name.endswith("/")
        }
        return files, None

    async def write(self, url: Address, data: bytes, overwrite: bool) -> None:
        await self._call("pipe_file", url, data, mode="overwrite" if overwrite else "create")

    async def delete(self, url: Address) -> None:
        await self._call("rm_file", url)

    async def _read_part(self, url: Address, start: int, end: int) -> bytes:
        return await self._call("cat_file", url, start=start, end=end)

    async def _call(self, method: str, url: Address, *arguments: Any, **options: Any) -> Any:
        """In fsspec, the coroutine behind a method has its name with an underscore."""
        return await getattr(self._system, f"_{method}")(path_of(url), *arguments, **options)


def path_of(url: Address) -> str:
    return f"{url.host}/{url.path}".removesuffix("/")


def info_of(details: dict[str, Any]) -> Info:
    version = next((str(details[key]).strip('"') for key in _VERSIONS if details.get(key)), "")
    return Info(details.get("size"), version, details["type"] == "directory")
