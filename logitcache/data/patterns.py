"""One path that names many files."""

import os
import re
from pathlib import Path

from logitcache.errors import ConfigError

MAX_PATTERN_FILES = 1_000_000


def expand(pattern: str) -> list[str]:
    """Brace patterns, as a shell reads them: shard-{000..127}.tar, {a,b}.tar."""
    match = re.search(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}", pattern)
    if not match:
        return [pattern]
    rests, numbers = expand(pattern[match.end() :]), range(int(match[1] or 0), int(match[2] or 0) + 1)
    if (numbers.stop - numbers.start) * len(rests) > MAX_PATTERN_FILES:
        raise ConfigError(f"{pattern} names more than the limit of {MAX_PATTERN_FILES:,} files.")
    options = match[3].split(",") if match[3] else [f"{number:0{len(match[1])}}" for number in numbers]
    return [pattern[: match.start()] + option + rest for option in options for rest in rests]


def exists(path: str | Path) -> bool:
    return os.path.exists(path) or any(map(os.path.exists, expand(os.fspath(path))[:1]))
