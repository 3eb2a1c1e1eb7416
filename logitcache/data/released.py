"""How version 0.1.0 listed data. Its caches go on being listed so, and keep their samples and labels.

These rules misread some layouts. They must not be improved, and nothing new may use them.
"""

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from logitcache.config.data import DataConfig
from logitcache.data import opening, sidecars, tables
from logitcache.data.listing import Found, Listing, Root, by_extension
from logitcache.data.source import Contents, is_clutter, is_sample
from logitcache.data.sources.arrow import Arrow
from logitcache.data.sources.folder import Folder
from logitcache.data.sources.sequence import ImageSequence, image_and_label
from logitcache.data.sources.tar import Tar
from logitcache.data.sources.zip import Zip
from logitcache.data.tags import Label
from logitcache.errors import ConfigError
from logitcache.text import read_rows

VERSION = "0.1.0"

_ARCHIVE = re.compile(r"\.(tar|tar\.gz|tgz|tar\.xz|tar\.bz2|zip|parquet|arrow)$", re.IGNORECASE)
_SHARD = re.compile(r"(.*[-_.]\d+|0\d\d+)$")
_SPLIT = re.compile(r"(|.*[-_.])(train|validation|valid|val|test)([-_.]?\d.*)?", re.IGNORECASE)
_PATH_TITLES = {"path", "file", "filename", "filepath", "image", "imagepath", "img"}
_LABEL_TITLES = {"label", "labels", "class", "classname", "category", "target"}
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "cls", "category", "target")


def find(data: Any, *, validation: bool = False) -> Found:
    if not isinstance(data, Path):
        return Found([_sequence(data)])
    if data.is_dir():
        return _folder(data, validation)
    paths = opening.paths_of(data)
    if data.suffix.lower() in (".csv", ".tsv", ".txt"):
        return Found([_table(path) for path in paths])
    if all(_ARCHIVE.search(path.name) for path in paths):
        return _archives(paths, Path(os.path.commonpath([path.parent for path in paths])), validation)
    raise ConfigError(f"Version {VERSION} could not read {data}.")


def _splits(names: Iterable[str]) -> tuple[str, str | None]:
    folders = {name.lower(): name for name in names}
    validation = next((folders[name] for name in ("val", "validation", "valid", "test") if name in folders), None)
    if "train" in folders and (validation or len(folders) == 1):
        return folders["train"], validation
    return "", None


def _folder(path: Path, validation: bool) -> Found:
    train, val = _splits(child.name for child in path.iterdir() if child.is_dir() and not is_clutter(child.name))
    part = val if validation and val else train
    contents = Folder(path / part).list(DataConfig())
    archives = sorted(path / part / file.key for file in contents.other_files if _ARCHIVE.search(file.key))
    if archives and not contents.keys:
        found = _archives(archives, path, validation)
        return Found(found.listings, found.has_validation or bool(val))
    keys = [posixpath.join(part, key) for key in contents.keys]
    labels: list[Label] = [key.partition("/")[0] if "/" in key else None for key in contents.keys]
    root = Root.of(Folder(path), path)
    return Found([Listing(root, keys, labels, contents.spans, by_extension(contents.other_files))], bool(val))


def _archives(paths: Sequence[Path], base: Path, validation: bool) -> Found:
    named = {path: match for path in paths if (match := _SPLIT.fullmatch(_ARCHIVE.sub("", path.name)))}
    one_prefix = len({match[1] for match in named.values()}) == 1
    train, val = _splits(match[2].lower() for match in named.values()) if one_prefix else ("", None)
    if val:
        paths = [path for path, match in named.items() if match[2].lower() == (val if validation else train)]
    if all(path.suffix.lower() in (".parquet", ".arrow") for path in paths):
        return Found([_rows(path, f"{path.relative_to(base).as_posix()}/") for path in paths], bool(val))
    members = [_members(path) for path in paths]
    top, has_validation = _top({key.rpartition("/")[0] for each in members for key in each.keys}, validation)
    stems = [_ARCHIVE.sub("", path.name) for path in paths]
    per_class = len(paths) > 1 and not all(map(_SHARD.match, stems))
    listings = []
    for path, stem, whole in zip(paths, stems, members):
        prefix = f"{path.relative_to(base).as_posix()}/" if len(paths) > 1 else ""
        listing = Listing(Root(whole.root.source, whole.root.path, prefix))
        for key, label, span in zip(whole.keys, whole.labels, whole.spans):
            if key.startswith(top):
                folder, slash, _ = key[len(top) :].partition("/")
                listing.add(prefix + key, label or (folder if slash else stem if per_class else None), span)
        listings.append(listing)
    return Found(listings, has_validation or bool(val))


def _top(folders: set[str], validation: bool) -> tuple[str, bool]:
    """The prefix below which the class folders lie, and whether it leads into a split."""
    top = ""
    while names := {f"{folder}/"[len(top) :].partition("/")[0] for folder in folders if f"{folder}/".startswith(top)}:
        train, val = _splits(names - {""})
        if val:
            return f"{top}{val if validation else train}/", True
        if len(names) > 1 or names == {""}:
            break
        top += f"{names.pop()}/"
    return top, False


def _members(path: Path) -> Listing:
    if archive := Zip.open(path):
        root = Root.of(archive, path)
        contents = Contents()
        for member in archive.members():
            contents.add_file(member.filename, member.header_offset, member.file_size)
    else:
        root = Root.of(Tar(path), path)
        contents = root.source.list(DataConfig())
    files = [f for f in contents.other_files if f.key.endswith((".cls", ".json")) and f.size <= sidecars.MAX_BYTES]
    labels = {}
    for file, data in zip(files, root.source.read(files)):
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            text = data or b""
            label = text.decode().strip() if file.key.endswith(".cls") else json.loads(text).get("label")
            if label not in (None, "", -1, "-1"):
                labels[file.key.rpartition(".")[0]] = str(label)
    return Listing(root, contents.keys, [labels.get(key.rpartition(".")[0]) for key in contents.keys], contents.spans)


def _label(value: Any, names: Any) -> str | None:
    if value in (None, -1):
        return None
    return str(names[value] if names and isinstance(value, int) and 0 <= value < len(names) else value)


def _rows(path: Path, prefix: str) -> Listing:
    source = Arrow(path)
    listing = Listing(Root(source, os.path.abspath(path), prefix))
    with source.rows() as rows:
        title = next((title for title in _LABEL_COLUMNS if title in rows.table.column_names), None)
        feature = rows.features.get(title or "")
        names = feature.get("names") if isinstance(feature, dict) else None
        values = rows.table[title].to_pylist() if title else [None] * len(rows.table)
        for number, (span, value) in enumerate(zip(rows.spans(rows.binary_columns()[0]), values)):
            listing.add(f"{prefix}{number}", _label(value, names), span)
    return listing


def _sequence(items: Any) -> Listing:
    listing = Listing(Root.of(ImageSequence(items), items))
    for number in range(len(items)):
        value = image_and_label(items[number])[1]
        value = value.item() if hasattr(value, "item") else value
        listing.add(str(number), _label(value, getattr(items, "classes", None)), (number, 0))
    return listing


def _table(path: Path) -> Listing:
    rows = [cells for _, cells in read_rows(path, tables.delimiters(path.suffix.lower()))]
    first = next((n for n, cells in enumerate(rows) if any(map(is_sample, cells)) and cells[0][:1] != "#"), None)
    if first is None:
        raise ConfigError(f"{path} names no image.")
    header, paths, labels = _columns(path, rows[:first], rows[first:])
    found: dict[str, str | None] = {}
    for cells in rows[first:]:
        name = cells[paths] if paths < len(cells) else ""
        if cells == header or (cells[0].startswith("#") and not (path.parent / name).is_file()):
            continue
        if "\\" in name and not (path.parent / name).exists():
            name = name.replace("\\", "/")
        label = (cells[labels] or None) if labels is not None and labels < len(cells) else None
        if not is_sample(name) or found.setdefault(posixpath.normpath(name), label) != label:
            raise ConfigError(f"Version {VERSION} could not read the row of '{name}' in {path}.")
    listing = Listing(Root.of(Folder(path.parent), path.parent), labelled_by=path.name)
    for key, label in found.items():
        listing.add(key, label)
    return listing


def _columns(path: Path, above: list[list[str]], rows: list[list[str]]) -> tuple[list[str], int, int | None]:
    """The header, and the columns of paths and of labels."""
    paths = next(n for n, cell in enumerate(rows[0]) if is_sample(cell))
    for cells in reversed(above):
        titles = ["".join(filter(str.isalpha, cell.lower())) for cell in cells]
        if labels := [n for n, title in enumerate(titles) if title in _LABEL_TITLES and n != paths]:
            return cells, next((n for n, title in enumerate(titles) if title in _PATH_TITLES), paths), labels[0]
    others = sorted({n for cells in rows for n, cell in enumerate(cells) if cell and cells[0][:1] != "#"} - {paths})
    if len(others) > 1:
        raise ConfigError(f"{path} has several columns that could be the label.")
    return [], paths, others[0] if others else None
