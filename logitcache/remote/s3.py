"""s3://. The library's retries are off, since they heed neither a time limit nor `Retry-After`."""

import fsspec
import s3fs

from logitcache.remote import environment
from logitcache.remote.address import Address
from logitcache.remote.bucket import Bucket, Page, info_of
from logitcache.remote.retries import CONNECTIONS


class S3(Bucket):
    def __init__(self, url: Address) -> None:
        ours = {
            "max_pool_connections": CONNECTIONS,
            "read_timeout": environment.timeout_seconds(),
            "retries": {"total_max_attempts": 1},
        }
        theirs = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        system = s3fs.S3FileSystem(
            config_kwargs=ours | theirs, max_concurrency=1, use_listings_cache=False, skip_instance_cache=True
        )
        system.retries = 1
        super().__init__(system)

    async def page(self, url: Address, token: str | None) -> Page:
        """One request, so that a failure does not lose the pages before it."""
        prefix = f"{url.path}/" if url.path else ""
        options = self._system.req_kw | ({"ContinuationToken": token} if token else {})
        reply = await self._system._call_s3("list_objects_v2", Bucket=url.host, Prefix=prefix, **options)
        files = {
            each["Key"].removeprefix(prefix): info_of(each | {"size": each["Size"], "type": "file"})
            for each in reply.get("Contents", [])
            if not each["Key"].endswith("/")
        }
        return files, reply["NextContinuationToken"] if reply.get("IsTruncated") else None
