"""az://, where the query string is a shared access signature."""

from typing import Any

import adlfs
from azure.core.exceptions import ResourceNotFoundError

from logitcache.remote.address import Address
from logitcache.remote.bucket import Bucket


class Azure(Bucket):
    def __init__(self, url: Address) -> None:
        options = {"sas_token": url.query} if url.query else {}
        super().__init__(_System(skip_instance_cache=True, **options))


class _System(adlfs.AzureBlobFileSystem):
    async def _info(self, path: str, *arguments: Any, **options: Any) -> dict[str, Any]:
        """A container's signature may list it, but not read its properties. adlfs also asks this while it lists."""
        container, blob, _ = self.split_path(path)
        if blob:
            return await super()._info(path, *arguments, **options)
        try:
            async with self.service_client.get_container_client(container) as client:
                await anext(client.list_blobs(results_per_page=1), None)
        except ResourceNotFoundError:
            raise FileNotFoundError(path) from None
        return {"name": container, "size": None, "type": "directory"}
