"""A URL as a value, which never shows its signature or password. Nothing here makes a request."""

import functools
import posixpath
import re
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self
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
class Address:
    """The text of a URL, in parts. `Url` adds reading and writing."""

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
    def parse(cls, text: str) -> Self | None:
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
        return f"{type(self).__name__}({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Address) and str(self) == str(other)

    def __lt__(self, other: "Address") -> bool:
        return self.parts < other.parts

    def __hash__(self) -> int:
        return hash(str(self))

    def with_secrets(self) -> str:
        """The text that `parse` took. It must not be printed or stored."""
        login = f"{self.login}@" if self.login else ""
        query = f"?{self.query}" if self.query else ""
        return f"{self.scheme}://{login}{self.host}/{self.path}{query}"

    def with_info(self, info: Info | None) -> Self:
        return type(self)(self.scheme, self.host, self.path, self.query, self.login, info)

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

    def __truediv__(self, name: str) -> Self:
        path = f"{self.path}/{quote(name, errors='surrogateescape') if self.is_web else name}"
        if "/." in path:
            path = posixpath.normpath(f"/{path}")
        return type(self)(self.scheme, self.host, path, self.query, self.login)

    @property
    def parent(self) -> Self:
        return type(self)(self.scheme, self.host, posixpath.dirname(self.path), self.query, self.login)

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

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def absolute(self) -> Self:
        return self

    def is_relative_to(self, other: Any) -> bool:
        return self.parts[: len(other.parts)] == other.parts

    def relative_to(self, other: Any) -> PurePosixPath:
        if not self.is_relative_to(other):
            raise ValueError(f"{self} is not below {other}")
        return PurePosixPath(*self.parts[len(other.parts) :])
