"""Runs a command: builds its settings, prints its result, and turns failures into a message and an exit status."""

import contextlib
import dataclasses
import errno
import gc
import importlib
import json
import math
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, TextIO

import click

from logitcache.console import printable
from logitcache.errors import CacheError, LogitcacheError

INTERRUPTED = 130
FULL_COLLECTION_EVERY = 100  # middle ones. At Python's 10, models' own imports and tracing lose a second to them.


def run(
    command: str, /, as_json: bool, presets: Sequence[str] = (), overrides: Sequence[str] = (), **flags: Any
) -> None:
    given = {key: value for key, value in flags.items() if value not in (None, ())}
    name = "evaluate" if command == "eval" else command
    try:
        with _signals_interrupt():
            from logitcache.cli import early, summaries
            from logitcache.config.presets import build

            config = build(command, presets or (), overrides or (), **given)
            early.refuse_wrong_paths(command, config)
            with contextlib.redirect_stdout(sys.stderr):  # libraries and the user's own code may print
                result = getattr(_imported(f"logitcache.stages.{name}"), name)(config)
    except (Exception, KeyboardInterrupt) as error:
        status, message = _explain(error)
        _echo(f"error: {message}", sys.stderr)
        _print(json.dumps({"ok": False, "status": status, "message": message}) if as_json else None)
        sys.exit(status)
    _print(json.dumps(_finite(dataclasses.asdict(result))) if as_json else getattr(summaries, name)(result))
    sys.exit(0 if getattr(result, "ok", True) else getattr(result, "failure_status", CacheError.status))


def _imported(name: str) -> ModuleType:
    """Its objects stay for good. Searching them for garbage, meanwhile and at exit, would take a fifth of the time."""
    if name not in sys.modules:
        gc.collect()
        gc.disable()
        try:
            importlib.import_module(name)
            gc.freeze()
            gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_EVERY)
        finally:
            gc.enable()
    return sys.modules[name]


@contextlib.contextmanager
def _signals_interrupt() -> Iterator[None]:
    """Schedulers stop a job with these two. They act like Ctrl-C."""
    with contextlib.ExitStack() as undo:
        for number in [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]:
            undo.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield


def _print(text: str | None) -> None:
    if text and os.environ.get("RANK", "0") == "0":
        _echo(text, sys.stdout)


def _echo(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    click.echo(printable(text).encode(encoding, "backslashreplace").decode(encoding), stream)


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _explain(error: BaseException) -> tuple[int, str]:
    """Raises the error again if it is a bug, whose traceback is wanted."""
    again = "Finished work is kept: run the same command again to resume."
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED, f"Interrupted. {again}"
    if isinstance(error, LogitcacheError):
        return error.status, str(error)
    if number := type(error).__name__ == "SafetensorError" and re.search(r"\(os error (\d+)\)", str(error)):
        error = OSError(int(number[1]), os.strerror(int(number[1])))
    if isinstance(error, OSError):
        where = f": {os.fsdecode(error.filename)}" if isinstance(error.filename, str | bytes | os.PathLike) else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        return 1, f"{error.strerror or error}{where}. {f'Free some disk space. {again}' if full else ''}".strip()
    if isinstance(error, MemoryError) or any(text in str(error) for text in ("out of memory", "can't allocate memory")):
        return 1, f"Out of memory. Lower -b or micro_batch, or raise grad_accum_steps. {again}"
    raise error
