"""Settings of the machine, not of a command. They are environment variables, so every rank and worker has them."""

import math
import os
from pathlib import Path

from logitcache.errors import ConfigError

SPOOL = "LOGITCACHE_SPOOL"
SPOOL_MB = "LOGITCACHE_SPOOL_MB"
RETRY_SECONDS = "LOGITCACHE_RETRY_SECONDS"
DEFAULT_RETRY_SECONDS = 60.0
SHORTEST_TIMEOUT = 2.0
_OF_S3 = ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_PROFILE")


def spool_home() -> Path:
    return Path(os.environ.get(SPOOL) or Path.home() / ".cache" / "logitcache").absolute()


def spool_bytes() -> int | None:
    megabytes = _amount(SPOOL_MB)
    return None if megabytes is None else int(megabytes * 1e6)


def retry_seconds() -> float:
    seconds = _amount(RETRY_SECONDS)
    return DEFAULT_RETRY_SECONDS if seconds is None else seconds


def timeout_seconds() -> float:
    """How long a server may send nothing."""
    return max(retry_seconds() / 4, SHORTEST_TIMEOUT)


def of_clients(scheme: str) -> list[str | None]:
    """The variables that a client is built from. A program that changes them gets a new one."""
    return [os.environ.get(name) for name in (RETRY_SECONDS, *(_OF_S3 if scheme == "s3" else ()))]


def _amount(name: str) -> float | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ConfigError(f"{name} must be a plain number of 0 or more, not '{text}'.")
    return value
