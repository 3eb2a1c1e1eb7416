"""How many requests go to a server at once, and when one that has failed is made again."""

import asyncio
import errno
import math
import os
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from logitcache import console
from logitcache.errors import LogitcacheError, RemoteError
from logitcache.remote import environment, failures
from logitcache.remote.address import Address

CONNECTIONS = 96  # per process and server
FIRST_PAUSE = 0.02
LONGEST_PAUSE = 10.0
MOST_ASKED = 10  # the longest pause that a server may ask for, in multiples of the time for retries
WARN_AFTER = 5.0  # seconds of failing
UNKNOWN_HOST_SECONDS = 3.0  # a server that has never answered is more likely a typing mistake than an outage
_TRIES = 3  # at least

Result = TypeVar("Result")

_jitter = random.SystemRandom()  # which leaves the program's own generator alone


class Retries:
    """For all of one process's requests to one server."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(CONNECTIONS)
        self._has_answered = False
        self._given_up = self._warned = self._closed_until = -math.inf

    async def run(self, url: Address, verb: str, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """No error of a library gets out, not even as a cause: its text may hold a signature."""
        first_failure = None
        tries = 0
        while True:
            async with self._turns:
                while (started := time.monotonic()) < self._closed_until:
                    await asyncio.sleep(self._closed_until - started)
                tries += 1
                try:
                    result = await attempt()
                    self._has_answered = True
                    self._given_up = -math.inf
                    return result
                except FileNotFoundError:
                    self._has_answered = True
                    break
                except Exception as error:
                    if isinstance(error, LogitcacheError) or failures.is_local(error):
                        raise
                    failure = failures.judge(url, error)
                    is_unknown = failures.is_unreachable(error) and not self._has_answered
            problem = f"Cannot {verb} {url}: {failure.cause}."
            if not failure.may_pass:
                raise RemoteError(" ".join(filter(None, (problem, failure.remedy, failures.AGAIN))))
            first_failure = first_failure or started
            patience = min(environment.retry_seconds(), UNKNOWN_HOST_SECONDS if is_unknown else math.inf)
            pause = self._pause(problem, tries, first_failure, patience)
            self._obey(problem, failure.retry_after)
            await asyncio.sleep(pause)
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(url))

    def _pause(self, problem: str, tries: int, first_failure: float, patience: float) -> float:
        """Raises if there is no next try."""
        now = time.monotonic()
        waited = now - first_failure
        # Requests that were queued behind one that has given up do not each wait as long again.
        if tries >= _TRIES and (waited >= patience or first_failure < self._given_up + 1):
            self._given_up = now
            raise RemoteError(
                f"{problem} That was tried {tries} times in {waited:.0f} s "
                f"({environment.RETRY_SECONDS} sets how long). {failures.AGAIN}"
            )
        if tries >= _TRIES and waited > WARN_AFTER and now > self._warned + patience:
            self._warned = now
            console.warn(f"{problem} Trying again.", any_rank=True)
        pause = min(FIRST_PAUSE * 2 ** min(tries, 16), LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
        return min(pause, max(patience - waited, FIRST_PAUSE))

    def _obey(self, problem: str, seconds: float) -> None:
        """A pause that the server asks for holds for all requests to it."""
        if seconds > MOST_ASKED * environment.retry_seconds():
            raise RemoteError(
                f"{problem} It asks for a pause of {seconds:.0f} s. To wait that long, set "
                f"{environment.RETRY_SECONDS}={math.ceil(seconds / MOST_ASKED)} or more. {failures.AGAIN}"
            )
        now = time.monotonic()
        if seconds > WARN_AFTER and now > self._closed_until:
            console.warn(f"{problem} Trying again in {seconds:.0f} s, as it asks.", any_rank=True)
        self._closed_until = max(self._closed_until, now + seconds)
