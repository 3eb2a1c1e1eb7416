"""A URL that can stand where a Path does: it reads, writes and lists as in pathlib."""

import fnmatch
import io
import posixpath
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, BinaryIO, TypeGuard

from logitcache.remote import client
from logitcache.remote.address import Address, Info


class Url(Address):
    """It is no os.PathLike, so that code which was written for local files fails instead of making a folder."""

    __slots__ = ()

    def stat(self) -> Info:
        """Raises FileNotFoundError."""
        return self.info or client.stat(self).result()

    def exists(self) -> bool:
        return self._found() is not None

    def is_file(self) -> bool:
        info = self._found()
        return info is not None and not info.is_folder

    def is_dir(self) -> bool:
        info = self._found()
        return info is not None and info.is_folder

    def read_bytes(self) -> bytes:
        return client.read(self).result()

    def open(self, mode: str = "rb") -> BinaryIO:
        """The whole file, in memory."""
        assert mode == "rb"
        return io.BytesIO(self.read_bytes())

    def write_bytes(self, data: bytes, *, overwrite: bool = True) -> None:
        """An object appears whole or not at all. Without `overwrite`, the first writer wins."""
        client.write(self, data, overwrite).result()

    def unlink(self) -> None:
        client.delete(self).result()

    def remove_tree(self) -> None:
        for deletion in [client.delete(url) for url in self.files().values()]:
            deletion.result()

    def replace(self, target: Any) -> None:
        target.write_bytes(self.read_bytes())
        self.unlink()

    def files(self) -> dict[str, "Url"]:
        """Every file below this folder, by its path from here. Each has the `info` that the listing gives."""
        listed = client.listing(self).result()
        return {key: (self / key).with_info(listed[key]) for key in sorted(listed)}

    def glob(self, pattern: str) -> Iterator["Url"]:
        """Only the pattern's last part may have wildcards."""
        folder, names = posixpath.split(pattern)
        return (url for key, url in (self / folder).files().items() if fnmatch.fnmatchcase(key, names))

    def _found(self) -> Info | None:
        try:
            return self.stat()
        except FileNotFoundError:
            return None


Location = Path | Url


def is_location(value: object) -> TypeGuard[Location]:
    return isinstance(value, Path | Url)


def relative(path: Location, base: Any) -> PurePath:
    """`base` is of the same kind as `path`."""
    return path.relative_to(base)
