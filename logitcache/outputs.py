"""Files that users see, and may edit. We replace only what we wrote, and only while it is as we wrote it."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logitcache import console, files
from logitcache.errors import ConfigError
from logitcache.remote.environment import spool_home

MARKS = "written"


@dataclass(frozen=True)
class Ledger:
    """Knows our files by their names and contents, so it still does after their folder has moved."""

    marks: Path  # a folder with an empty file for each

    def mark(self, path: Path, checksum: str) -> Path:
        return self.marks / f"{files.checksum(os.fsencode(path.name))}-{checksum}"

    def may_replace(self, path: Path) -> bool:
        if not path.is_file():
            return not path.exists()
        return not path.stat().st_size or self.mark(path, files.file_checksum(path)).exists()

    def enter(self, path: Path, checksum: str) -> None:
        self.marks.mkdir(parents=True, exist_ok=True)
        self.mark(path, checksum).touch()


def _of_user() -> Ledger:
    return Ledger(spool_home() / MARKS)


def is_free(path: Path) -> bool:
    """Whether writing there would lose nothing of the user's."""
    return _of_user().may_replace(path) and (not path.exists() or bool(path.stat().st_mode & 0o222))


def require_free(config: Any, *keys: str) -> None:
    """Refuses, before any work, the files under these keys that could not be written or should not be."""
    for key in keys:
        if (path := getattr(config, key)) is None:
            continue
        for other, value in config:
            if other != key and any(_same(path, each) for each in (value if type(value) is tuple else [value])):
                raise ConfigError(f"{path} is given as both {key} and {other}. Give another file as {key}.")
        _require_free(path)
        folder = next(above for above in Path(os.path.realpath(path)).parents if above.exists())
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}. Give another file as {key}.") from error


def _same(path: Path, value: object) -> bool:
    return (
        isinstance(value, Path | str) and "\0" not in str(value) and os.path.realpath(value) == os.path.realpath(path)
    )


def _require_free(path: Path) -> None:
    if path.is_dir():
        raise ConfigError(f"{path} is a folder. Give the name of a file to write.")
    if not is_free(path):
        raise ConfigError(f"{path} exists, and is not as logitcache wrote it here. Delete it, or give another name.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path to write to. It becomes the user's file, unless that has been edited meanwhile."""
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    files.sweep_partials_of(target)
    with files.atomic(target) as scratch:
        yield scratch
        _require_free(path)
        with contextlib.suppress(OSError):  # with no home folder to write to, the file just counts as the user's
            _of_user().enter(path, files.file_checksum(scratch))


def write(path: Path, data: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)


class RunFiles:
    """Those of a run's folder, which carries its own ledger. A run never stops for them: edited ones move aside."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.marks = folder / f".{MARKS}"

    def is_ours(self, path: Path) -> bool:
        return self._ledger(path).may_replace(path)

    def write(self, path: Path, data: bytes, *, holds_edits: bool = False) -> None:
        """With `holds_edits`, the data has all that the user has changed in the file."""
        ledger, checksum = self._ledger(path), files.checksum(data)
        if not (holds_edits or self.is_ours(path) or files.file_checksum(path) == checksum):
            if ledger.mark(path, checksum).exists():  # we have nothing new to say
                return
            names = (f"{path.stem}.edited{f'-{n}' * (n > 1)}{path.suffix}" for n in itertools.count(1))
            aside = path.rename(next(other for name in names if not (other := path.with_name(name)).exists()))
            console.say(f"{path} is not as this run wrote it, so it is kept as {aside.name}.")
        if not holds_edits:
            ledger.enter(path, checksum)
        files.write_atomic(path, data)
        for mark in ledger.marks.glob(ledger.mark(path, "*").name):
            if mark != ledger.mark(path, checksum):
                mark.unlink()

    def remove(self, folder: Path) -> None:
        """Our files in it, and the folder too if they were all."""
        with contextlib.suppress(OSError):
            for path in list(folder.iterdir()):
                if self.is_ours(path):
                    path.unlink()
            folder.rmdir()

    def _ledger(self, path: Path) -> Ledger:
        return Ledger(self.marks / path.parent.relative_to(self._folder))
