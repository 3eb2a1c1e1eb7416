"""One path that names many files."""

import os

import bracex

from logitcache.errors import ConfigError
from logitcache.remote.url import Location, Url

MAX_PATTERN_FILES = 1_000_000


def expand(pattern: str) -> list[str]:
    """Brace patterns, as a shell reads them: shard-{000..127}.tar, {a,b}.tar. A backslash is part of the path."""
    try:
        return bracex.expand(pattern.replace("\\", "\\\\"), limit=MAX_PATTERN_FILES)
    except bracex.ExpansionLimitException:
        raise ConfigError(f"{pattern} names more than the limit of {MAX_PATTERN_FILES:,} files.") from None
    except RecursionError:
        raise ConfigError(f"{pattern[:80]} has too many braces inside each other.") from None


def exists(path: str | Location) -> bool:
    """A URL is taken on trust: the request for it says why it fails."""
    if isinstance(path, Url):
        return True
    return os.path.exists(path) or any(map(os.path.exists, expand(os.fspath(path))[:1]))
