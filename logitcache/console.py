"""Messages and progress: a bar on a terminal, periodic lines in a log.

Messages go through the logger `logitcache`, whose one handler writes them to stderr.
"""

import contextlib
import contextvars
import logging
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, TextIO

from logitcache.errors import without_secrets

BAR_SECONDS = 0.25
LOG_SECONDS = 20


class _Stderr(logging.Handler):
    """Writes to `sys.stderr` as it is at the time, so that it follows redirection."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr, flush=True)


logger = logging.getLogger("logitcache")
_stderr = _Stderr()
logger.addHandler(_stderr)
logger.propagate = False
logger.setLevel(logger.level or logging.INFO)


def _leads() -> bool:
    return os.environ.get("RANK", "0") == "0" and not _is_silenced.get()


def printable(text: str) -> str:
    """File names may hold control characters or bytes that are not text."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


_subject = contextvars.ContextVar("subject", default="")


@contextlib.contextmanager
def about(subject: str) -> Iterator[None]:
    """Starts each message with the subject, if there is one."""
    token = _subject.set(subject and f"[{subject}] ")
    try:
        yield
    finally:
        _subject.reset(token)


_diversion = contextvars.ContextVar[TextIO | None]("diversion", default=None)


@contextlib.contextmanager
def diverted(path: Path) -> Iterator[None]:
    """Messages are added to this file instead. Warnings and progress are still shown."""
    with open(path, "a", encoding="utf-8") as file:
        token = _diversion.set(file)
        try:
            yield
        finally:
            _diversion.reset(token)


_is_silenced = contextvars.ContextVar("is_silenced", default=False)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """No messages and no progress from this thread, for work that repeats in the background."""
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)


def _log(level: int, message: str, *, is_progress: bool = False) -> None:
    text = printable(without_secrets(_subject.get() + message))
    if file := _diversion.get():
        print(text, file=file, flush=True)
    if not file or is_progress or level >= logging.WARNING:
        logger.log(level, text)


def say(message: str) -> None:
    if _leads():
        _log(logging.INFO, message)


def warn(message: str, *, any_rank: bool = False) -> None:
    """With `any_rank`, for what may happen to one rank alone, that rank speaks for itself."""
    if _leads():
        _log(logging.WARNING, message)
    elif any_rank:
        _log(logging.WARNING, f"rank {os.environ['RANK']}: {message}")


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def time_text(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class Progress:
    """Counts images towards a total, and shows their rate and the time left."""

    def __init__(self, title: str, total: int, done: int = 0) -> None:
        self.title, self.total, self.done, self.note = title, total, done, ""
        self._first: int | None = None
        self._started = self._shown = time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> Self:
        shown = _leads() and logger.isEnabledFor(logging.INFO) and _stderr in logger.handlers
        if shown and sys.stderr.isatty():
            from rich import console, progress

            columns = (self.title, progress.BarColumn(20), "{task.description}")
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), transient=True, auto_refresh=False
            )
            self._task = self._bar.add_task("", total=self.total, completed=self.done)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, count: int) -> None:
        self.done += count
        if self._first is None:  # the first batch also waits for workers and compilers, so it does not count
            self._first, self._started = self.done, time.monotonic()
            self._shown = self._started
        if time.monotonic() - self._shown < (BAR_SECONDS if self._bar else LOG_SECONDS):
            return
        self._shown = time.monotonic()
        rate = (self.done - self._first) / max(self._shown - self._started, 1e-9)
        left = time_text((self.total - self.done) / max(rate, 1e-3))
        text = f"{self.done:,}/{self.total:,}  {rate:,.1f} images/s  ETA {left}  {self.note}".rstrip()
        if self._bar:
            self._bar.update(self._task, completed=self.done, description=text, refresh=True)
        elif _leads():
            _log(logging.INFO, f"{self.title} {text}", is_progress=True)
