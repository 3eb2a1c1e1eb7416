"""Chooses among the files that hold many images each: which are the data, and of which split."""

import contextlib
import fnmatch
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from logitcache.data import at_urls, splits
from logitcache.data.doubts import Doubt
from logitcache.data.layouts import folder_tree, label_files
from logitcache.data.source import Entry, Notes, open_source
from logitcache.data.tables import table_files
from logitcache.errors import ConfigError, some
from logitcache.remote.url import Location, Url, relative
from logitcache.text import decode_text, parse_yaml, read_bytes

_ARCHIVE = re.compile(r"\.(tar|tar\.gz|tgz|tar\.xz|tar\.bz2|zip)$", re.IGNORECASE)
_NUMBERED = re.compile(r".*[-_.]\d+|0\d\d+|(part|shard|chunk|batch|images|data)\d+", re.IGNORECASE)
_PART_FOLDER = re.compile(r"0\d+|(part|shard|chunk|batch)[-_]?\d+|.+=.*", re.IGNORECASE | re.DOTALL)
_SMALL_FILES = (*table_files.EXTENSIONS, ".xml", ".cls", ".md", *label_files.METADATA)


def stem(path: Location) -> str:
    return _ARCHIVE.sub("", path.name) if _ARCHIVE.search(path.name) else path.stem


def is_numbered(path: Location) -> bool:
    """Whether the name is a shard's, such as train-0007, and so no class."""
    return bool(_NUMBERED.fullmatch(stem(path)))


def is_part(folder: str) -> bool:
    """Whether a folder only divides the shards of one data set, as part-3 and year=2024 do."""
    return bool(_PART_FOLDER.fullmatch(folder))


def among(folder: Location, files: Sequence[Entry]) -> list[Location]:
    """The files that a source can open, less those that only accompany the data."""
    paths = [folder / file.key for file in files if not file.key.lower().endswith(_SMALL_FILES)]
    paths = [path for path in sorted(paths) if _can_open(path)]
    archives = {(path.parent, stem(path)) for path in paths if _ARCHIVE.search(path.name)}
    saved = {parent: _saved_files(parent) for parent in {path.parent for path in paths if path.suffix == ".arrow"}}

    def accompanies(path: Location) -> bool:
        if path.suffix == ".arrow":  # `datasets` keeps the results of map and filter beside the data
            names = saved[path.parent]
            return path.name.startswith("cache-") if names is None else path.name not in names
        return not _ARCHIVE.search(path.name) and (path.parent, stem(path)) in archives  # a shard's metadata

    return [path for path in paths if not accompanies(path)]


def _can_open(path: Location) -> bool:
    if isinstance(path, Url):  # by its name, which spares a request for each file
        return at_urls.is_archive(path)
    return open_source(path) is not None


def _saved_files(folder: Location) -> set[str] | None:
    """The files of a Hugging Face data set that `save_to_disk` wrote here."""
    try:
        return {file["filename"] for file in json.loads((folder / "state.json").read_bytes())["_data_files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def divide(paths: Sequence[Location], base: Location, notes: Notes, *, merge: bool) -> dict[Location, str | None]:
    """Each file's split. Those that belong to none are left out."""
    found: dict[Location, str | None] = {} if merge else _by_card(paths, base, notes)
    if not found:
        trails = {path: (*relative(path, base).parts[:-1], stem(path)) for path in paths}
        may_be_classes = all(_ARCHIVE.search(path.name) and not is_numbered(path) for path in paths)
        counts = dict.fromkeys(trails.values(), 1)
        division = folder_tree.divide(counts, str(base), files=True, never_classes=not may_be_classes, merge=merge)
        if not division:
            return dict.fromkeys(paths)
        found = {path: division[trail][0] for path, trail in trails.items() if trail in division}
    return found


def _by_card(paths: Sequence[Location], base: Location, notes: Notes) -> dict[Location, str | None]:
    """The splits that the header of a Hugging Face README.md declares."""
    present: dict[str, dict[Location, str | None]] = {}
    default = None
    with contextlib.suppress(ConfigError, KeyError, TypeError, AttributeError, IndexError):
        for config in _card_header(base, notes)["configs"]:
            if files := dict(_declared(config, paths, base)):
                present[config["config_name"]] = files
                if config.get("default") or (config["config_name"] == "default" and default is None):
                    default = config["config_name"]
    if len(present) > 1:
        if default is None:
            raise splits.several_configurations(str(base), present)
        notes.facts.append(f"Of the configurations {some(list(present))}, README.md makes {default} the default.")
    chosen = present.get(default) if default else next(iter(present.values()), None)
    return chosen or {}


def _card_header(base: Location, notes: Notes) -> Any:
    card = read_bytes(base / "README.md")
    try:
        header = re.split(r"^---[ \t\r]*$", decode_text(card, "README.md"), maxsplit=2, flags=re.MULTILINE)[1]
        return parse_yaml(header, "README.md")
    except ConfigError as error:
        if b"data_files" in card:
            notes.warnings.append(
                Doubt(f"{error} It may define the splits. Correct it, or give the files by a pattern.")
            )
        raise


def _declared(
    config: dict[str, Any], paths: Sequence[Location], base: Location
) -> Iterator[tuple[Location, str | None]]:
    folder = base / config.get("data_dir", "")
    if "data_files" not in config:
        inside = [path for path in paths if "data_dir" in config and path.is_relative_to(folder)]
        yield from divide(inside, folder, Notes(), merge=True).items()
        return
    declared = config["data_files"]
    if isinstance(declared, dict):
        declared = [{"split": split, "path": path} for split, path in declared.items()]
    elif isinstance(declared, str) or isinstance(declared[0], str):
        declared = [{"split": "train", "path": declared}]
    by_name = {part["split"]: part["path"] for part in declared}
    named = splits.among(by_name, str(base), never_classes=True)
    for name, patterns in by_name.items():
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            for path in paths if name in named or len(by_name) == 1 else ():
                is_inside = path.is_relative_to(folder)
                if is_inside and fnmatch.fnmatchcase(relative(path, folder).as_posix(), pattern.replace("**/", "*")):
                    yield path, named.get(name)
