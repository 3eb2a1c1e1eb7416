"""gs://, over HTTP alone. gcsfs's default class also uses gRPC, which crashes or hangs in a forked worker."""

from gcsfs import core

from logitcache.remote.address import Address, Info
from logitcache.remote.bucket import Bucket


class Google(Bucket):
    def __init__(self, url: Address) -> None:
        super().__init__(core.GCSFileSystem(skip_instance_cache=True))

    async def stat(self, url: Address) -> Info:
        if url.path:
            return await super().stat(url)
        # gcsfs would read the bucket's properties, which the readers of a public bucket may not.
        await self._system._call("GET", "b/{}/o", url.host, maxResults=1)
        return Info(is_folder=True)
