"""A URL that can stand where a Path does, and that never shows its signature or password."""

import fnmatch
import functools
import io
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, TypeGuard
from urllib.parse import quote, unquote

from logitcache.errors import ConfigError

WEB = ("http", "https")
EXTRAS = {"s3": "s3", "gs": "gs", "az": "az", "hf": "hf", "http": "http", "https": "http"}  # by scheme

# Path() turns s3://bucket into s3:/bucket, so one slash is enough.
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://?([^/?]*)([^?]*)\??(.*)", re.DOTALL)


class Info(NamedTuple):
    """What a server says about a URL."""

    size: int | None = None
    version: str = ""  # changes with the content; empty if the server does not tell
    is_folder: bool = False
    has_ranges: bool = True  # whether the server sends parts of the file


@functools.total_ordering
class Url:
    """It is no os.PathLike, so that code which was written for local files fails instead of making a folder."""

    __slots__ = ("host", "info", "login", "path", "query", "scheme")

    def __init__(
        self, scheme: str, host: str, path: str, query: str = "", login: str = "", info: Info | None = None
    ) -> None:
        self.scheme = scheme
        self.host = host
        self.path = path.strip("/")  # on the web, percent-encoded as it was given: a signature may cover that
        self.query = query
        self.login = login
        self.info = info  # if it is known, `stat` makes no request

    @classmethod
    def parse(cls, text: str) -> "Url | None":
        """None for a local path. Raises ValueError for a URL that cannot be used."""
        if not (match := _URL.fullmatch(text.strip())):
            return None
        scheme, authority, path, query = match.groups()
        scheme = scheme.lower()
        login, _, host = authority.rpartition("@")
        if scheme not in EXTRAS:
            raise ValueError(f"A URL must begin with one of {', '.join(f'{name}://' for name in EXTRAS)}")
        if scheme not in WEB and (login or ":" in host):
            raise ValueError(f"Give {scheme}://BUCKET/PATH, and the keys and the endpoint in the environment")
        if not re.fullmatch(r"([^\s:]+|\[[\w:]+\])(:\d+)?", host):
            raise ValueError("The URL names no valid host or bucket")
        if query and scheme not in (*WEB, "az"):
            raise ValueError(f"{scheme}:// takes no query string. A signed URL begins with https://")
        return cls(scheme, host, path, query, login)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}/{self.path}".removesuffix("/")

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and str(self) == str(other)

    def __lt__(self, other: "Url") -> bool:
        return self.parts < other.parts

    def __hash__(self) -> int:
        return hash(str(self))

    def with_secrets(self) -> str:
        """The text that `parse` took. It must not be printed or stored."""
        login = f"{self.login}@" if self.login else ""
        query = f"?{self.query}" if self.query else ""
        return f"{self.scheme}://{login}{self.host}/{self.path}{query}"

    def with_info(self, info: Info | None) -> "Url":
        return Url(self.scheme, self.host, self.path, self.query, self.login, info)

    @property
    def is_web(self) -> bool:
        return self.scheme in WEB

    def require_writable(self) -> None:
        if self.is_web:
            raise ConfigError(
                f"{self} is on a web server, which can only be read. Write to a folder or a bucket instead; "
                "`logitcache copy` fetches a cache, and prepares one for a web server."
            )

    # What follows behaves as in pathlib. A URL's children and parents keep its signature.

    def __truediv__(self, name: str) -> "Url":
        path = f"{self.path}/{quote(name, errors='surrogateescape') if self.is_web else name}"
        if "/." in path:
            path = posixpath.normpath(f"/{path}")
        return Url(self.scheme, self.host, path, self.query, self.login)

    @property
    def parent(self) -> "Url":
        return Url(self.scheme, self.host, posixpath.dirname(self.path), self.query, self.login)

    @property
    def parts(self) -> tuple[str, ...]:
        names = [name for name in self.path.split("/") if name]
        if self.is_web:
            names = [unquote(name, errors="surrogateescape") for name in names]
        return (f"{self.scheme}://{self.host}", *names)

    @property
    def name(self) -> str:
        return self.parts[-1] if self.path else ""

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def absolute(self) -> "Url":
        return self

    def is_relative_to(self, other: Any) -> bool:
        return self.parts[: len(other.parts)] == other.parts

    def relative_to(self, other: Any) -> PurePosixPath:
        if not self.is_relative_to(other):
            raise ValueError(f"{self} is not below {other}")
        return PurePosixPath(*self.parts[len(other.parts) :])

    def stat(self) -> Info:
        """Raises FileNotFoundError."""
        return self.info or _requests().stat(self).result()

    def exists(self) -> bool:
        return self._found() is not None

    def is_file(self) -> bool:
        info = self._found()
        return info is not None and not info.is_folder

    def is_dir(self) -> bool:
        info = self._found()
        return info is not None and info.is_folder

    def read_bytes(self) -> bytes:
        return _requests().read(self).result()

    def open(self, mode: str = "rb") -> BinaryIO:
        """The whole file, in memory."""
        assert mode == "rb"
        return io.BytesIO(self.read_bytes())

    def write_bytes(self, data: bytes, *, overwrite: bool = True) -> None:
        """An object appears whole or not at all. Without `overwrite`, the first writer wins."""
        _requests().write(self, data, overwrite).result()

    def unlink(self) -> None:
        _requests().delete(self).result()

    def remove_tree(self) -> None:
        for deletion in [_requests().delete(url) for url in self.files().values()]:
            deletion.result()

    def replace(self, target: Any) -> None:
        target.write_bytes(self.read_bytes())
        self.unlink()

    def files(self) -> dict[str, "Url"]:
        """Every file below this folder, by its path from here. Each has the `info` that the listing gives."""
        listed = _requests().listing(self).result()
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


def _requests() -> Any:
    from logitcache.remote import requests  # which imports fsspec

    return requests
