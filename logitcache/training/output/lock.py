"""One command at a time in an output folder, and no trace of one that is refused."""

import contextlib
import errno
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from logitcache import console
from logitcache.data.index import MEMO
from logitcache.errors import ConfigError, LogitcacheError, RemoteError
from logitcache.runtime.ranks import World

LOCK = ".lock"
VIEWS = "views"  # the cache with no records that a live run makes for itself
WORKING_FILES = (LOCK, MEMO, VIEWS)
PATIENCE_SECONDS = 3  # the workers of a killed run hold its lock until they have followed it


@contextlib.contextmanager
def claimed(folder: Path, world: World, has_begun: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Holds the folder for this job. The system frees the lock however the job ends, so a kill leaves none behind.

    If the command is refused before it `has_begun`, the working files that it has added to the folder go again.
    """
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is a file. A run needs a folder: give another --output.")
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    before = set() if new_folders else set(folder.iterdir())
    with contextlib.ExitStack() as held:
        if not world.broadcast(world.leads and _lock(folder, held)):
            raise ConfigError(f"Another run is at work in {folder}. Wait for it, stop it, or give another --output.")
        try:
            yield
        except RemoteError:  # which is no refusal
            raise
        except LogitcacheError:
            if world.leads and not has_begun():
                _remove({folder / name for name in WORKING_FILES} - before, new_folders)
            raise


def _lock(folder: Path, held: contextlib.ExitStack) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(filelock.FileLock(folder / LOCK, PATIENCE_SECONDS, fallback_to_soft=False))
    except filelock.Timeout:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        console.warn(f"The file system of {folder} has no locks. Make sure that no other run is at work there.")
    return True


def _remove(entries: set[Path], folders: list[Path]) -> None:
    with contextlib.suppress(OSError):  # a folder that others have begun to use stays
        for entry in entries:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink(missing_ok=True)
        for folder in folders:
            folder.rmdir()
