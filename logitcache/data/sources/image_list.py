"""A list of images, by path or by id, with their labels: CSV, TSV, plain text, JSON or JSON Lines."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from logitcache.config.data import BY_FOLDER, DataConfig
from logitcache.data import splits, tags
from logitcache.data.source import Contents, Entry, InPlace, Place, Stat, is_sample
from logitcache.data.sources.folder import open_folder
from logitcache.data.tables import label_columns, table_files
from logitcache.data.tables.row_matching import Finder
from logitcache.data.tables.table_files import Column, Table
from logitcache.errors import ConfigError, some
from logitcache.remote.url import Location, Url, is_location
from logitcache.text import read_bytes

_TRIED_PATHS = 20


class ImageList:
    def __init__(self, path: Location) -> None:
        self.path = path
        self.folder = open_folder(path.parent)

    @classmethod
    def open(cls, data: Any) -> Self | None:
        accepted = is_location(data) and data.suffix.lower() in table_files.EXTENSIONS and not data.is_dir()
        return cls(data) if accepted else None

    def list(self, settings: DataConfig) -> Contents:
        """Keys are paths below the list's folder, or below `image_root`."""
        if settings.image_root:
            if isinstance(settings.image_root, Path) and not settings.image_root.is_dir():
                raise ConfigError(f"image_root is {settings.image_root}, and there is no such folder.")
            self.folder = open_folder(settings.image_root)
        table = table_files.parse(read_bytes(self.path), str(self.path))
        contents = Contents(folder=self.folder.path if self.is_distant else Path(self.folder.path))
        images, keys = self._images(table, settings, contents)
        label_columns.add_rows(contents, [Entry(key) for key in keys], table.without(images), settings)
        if settings.label_column == BY_FOLDER and not contents.labelled_by:
            contents.labels = [posixpath.basename(posixpath.dirname(key)) or None for key in keys]

        return _without_repeats(contents, table, settings)

    @property
    def is_distant(self) -> bool:
        return isinstance(self.folder.path, Url)

    def request(self, entry: Entry) -> Callable[[], bytes | None]:
        return self.folder.request(entry)

    def stat(self, entries: Sequence[Entry]) -> Iterator[Stat]:
        return self.folder.stat(entries)

    def read(self, entries: Sequence[Entry]) -> Iterator[bytes | None]:
        return self.folder.read(entries)

    def place(self, entry: Entry) -> Place | None:
        return self.folder.place(entry) if isinstance(self.folder, InPlace) else None

    def _images(self, table: Table, settings: DataConfig, contents: Contents) -> tuple[Column, Sequence[str]]:
        """The column that names the images, and each row's key."""
        paths = table.path_column()
        keys = [self._key(table, paths, row) for row in range(table.length)] if paths else []
        tried = keys[:: len(keys) // _TRIED_PATHS + 1]
        if paths and any(map(self.folder.holds, tried)):
            return paths, keys
        finder = Finder(self.folder.list(settings).keys)
        images = paths or finder.id_column(table)
        if images is None:
            raise ConfigError(
                f"{self.path} names no image. Each row needs a path such as cats/1.jpg, or the id of an image in "
                f"{self.folder.path}. If the images are elsewhere, set image_root."
            )
        found = finder.find_all(table, images, splits.split_of(self.path.stem))
        if folders := sorted({posixpath.dirname(finder.keys[n]) or "." for n in found if n is not None}):
            contents.notes.facts.append(f"The images of {self.path} are in {some(folders, 3)}.")
        elif "://" in str(images.values[0]):
            raise ConfigError(f"{self.path} lists URLs. Give paths, and set image_root to the folder or URL of those.")
        else:
            contents.notes.warnings.append(f"The images of {self.path} are not in {self.folder.path}. Set image_root.")
        names = keys or [str(value) for value in images.values]
        return images, [name if n is None else finder.keys[n] for name, n in zip(names, found)]

    def _key(self, table: Table, paths: Column, row: int) -> str:
        name = str(paths.values[row] or "")
        if not is_sample(name):
            raise ConfigError(f"{table.where(row)}: '{name}' in the column {paths.title} is not an image's path.")
        if "\\" in name and (self.is_distant or not self.folder.holds(name)):
            name = name.replace("\\", "/")
        return posixpath.normpath(name)


def _without_repeats(contents: Contents, table: Table, settings: DataConfig) -> Contents:
    """In multi-label data an image has the tags of all its rows."""
    first: dict[str, int] = {}
    conflicts: dict[str, str] = {}
    for row, key in enumerate(contents.keys):
        earlier = first.setdefault(key, row)
        if earlier == row:
            continue
        lines = f"lines {table.line(earlier)} and {table.line(row)}"
        if contents.splits[earlier] != contents.splits[row]:
            raise ConfigError(f"{table.name} puts {key} in two splits, on {lines}. Keep one.")
        if settings.lists_tags:
            contents.labels[earlier] = tags.united(contents.labels[earlier], contents.labels[row])
        elif not tags.same(contents.labels[earlier], contents.labels[row]):
            conflicts.setdefault(key, f"{table.name} gives {key} two labels, on {lines}.")
    if conflicts:
        raise tags.second_labels(next(iter(conflicts.values())), len(conflicts), len(first), separator="none")
    contents.keys = list(first)
    contents.spans = [contents.spans[row] for row in first.values()]
    contents.labels = [contents.labels[row] for row in first.values()]
    contents.splits = [contents.splits[row] for row in first.values()]
    return contents
