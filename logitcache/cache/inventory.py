"""Which files a cache has. A web server need not list them, so a published cache holds that list itself."""

import os
import re

from logitcache import files
from logitcache.errors import CacheError
from logitcache.remote.address import Info
from logitcache.remote.url import Location, Url

NAME = "inventory.msgpack"
_LISTED = re.compile(r"(samples|shards)/\w[\w.-]*|\w[\w.-]*")  # which leaves out journals and scratch files


def below(folder: Location, part: str) -> list[Location]:
    """The files in `samples` or `shards`, by name. Those at URLs have their size."""
    if not isinstance(folder, Url):
        return [folder / part / name for name in sorted(os.listdir(folder / part))] if (folder / part).is_dir() else []
    if not folder.is_web:
        return [url for name, url in (folder / part).files().items() if "/" not in name]
    listed = _published(folder).items()
    return [(folder / name).with_info(Info(size)) for name, size in listed if name.startswith(f"{part}/")]


def sizes(folder: Location) -> dict[str, int]:
    """By path within the cache."""
    if isinstance(folder, Url) and folder.is_web:
        found = _published(folder)
    elif isinstance(folder, Url):
        found = {name: url.stat().size or 0 for name, url in folder.files().items()}
    else:
        paths = [path for pattern in ("*", "samples/*", "shards/*") for path in folder.glob(pattern) if path.is_file()]
        names = {path.relative_to(folder).as_posix(): path for path in paths}
        found = {name: path.stat().st_size for name, path in names.items() if _LISTED.fullmatch(name)}
    return {name: found[name] for name in sorted(found) if name != NAME and _LISTED.fullmatch(name)}


def read(folder: Location) -> dict[str, int]:
    """What was last written by `write`. Raises FileNotFoundError, or ValueError if it is damaged."""
    listed = files.unseal((folder / NAME).read_bytes()).get("files")
    if not isinstance(listed, dict):
        raise ValueError("it lists no files")
    if not all(isinstance(name, str) and _LISTED.fullmatch(name) and isinstance(listed[name], int) for name in listed):
        raise ValueError("it lists files that no cache has")
    return listed


def write(folder: Location) -> None:
    """Of several jobs that end together, the one that writes last has seen the files of all."""
    written = None
    while (found := sizes(folder)).keys() != (written or {}).keys() or written is None:
        files.write_atomic(folder / NAME, files.seal({"files": found}))
        written = found


def update(folder: Location) -> None:
    """After a change to a cache. One in a bucket may be served over the web at any time."""
    if isinstance(folder, Url) or (folder / NAME).exists():
        write(folder)


def _published(folder: Url) -> dict[str, int]:
    try:
        return read(folder)
    except ValueError as error:
        raise CacheError(f"{folder / NAME} is damaged: {error}. Publish the cache again.", "manifest") from error
    except FileNotFoundError:
        listed = [name for name in folder.files() if _LISTED.fullmatch(name)]
    if not listed:
        raise CacheError(
            f"{folder} has no {NAME}, and its server gives no listing. Publish the cache with `logitcache copy`, "
            "and upload all of that copy.",
            "manifest",
        )
    return {name: (folder / name).stat().size or 0 for name in listed}
