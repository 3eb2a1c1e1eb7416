"""The list of labels that `review` keeps, and that people edit beside it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from logitcache import text
from logitcache.errors import ConfigError

TITLES = ("path", "label", "note")
# Notes: the photo is not to be learnt from; it was drawn at random; or the label is a copy of the data's own.
UNUSABLE, RANDOM, FROM_DATA = "unusable", "random", "from the data"


class Mark(NamedTuple):
    label: str
    note: str = ""


class LabelFile:
    """Files are known by their absolute paths. Other columns, the rows' order and rows of unknown files are kept."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))
        self._stamp: object = None
        self._titles = list(TITLES)
        self._rows: dict[str, list[str]] = {}

    def is_stale(self) -> bool:
        return self._stamp != self._stamp_now()

    def read(self) -> dict[str, Mark]:
        stamp, rows = self._stamp_now(), dict[str, list[str]]()
        header, *lines = (text.read_rows(self.path) if self.path.exists() else []) or [(1, list(TITLES))]
        titles = [title.lower() if title.lower() in TITLES else title for title in header[1]]
        if lacking := [title for title in TITLES[:2] if title not in titles]:
            raise ConfigError(f"{self.path} has no column '{lacking[0]}'. Its first line must name path and label.")
        titles += [title for title in TITLES if title not in titles]
        path, label, _ = map(titles.index, TITLES)
        for number, cells in lines:
            row = [text.unescaped(cell, is_path=n == path) for n, cell in enumerate(cells)]
            row += [""] * (len(titles) - len(row))
            if not row[path]:
                raise ConfigError(f"{self.path}, line {number} has no path. Fill it in, or delete the line.")
            file = self._file_of(row[path])
            if rows.setdefault(file, row)[label] != row[label]:
                raise ConfigError(f"{self.path} gives {row[path]} a second label on line {number}. Keep one.")
        self._stamp, self._titles, self._rows = stamp, titles, rows
        return {file: self._mark(row) for file, row in rows.items()}

    def change(self, marks: Mapping[str, Mark | None]) -> dict[str, Mark | None]:
        """None takes a file's row out. Returns what each had before, once the change is on disk."""
        if self.is_stale():
            self.read()
        rows, (path, label, note) = dict(self._rows), map(self._titles.index, TITLES)
        before = {file: self._mark(rows[file]) if file in rows else None for file in marks}
        for file, mark in marks.items():
            row = rows[file] = list(rows.get(file, [""] * len(self._titles)))
            row[path] = row[path] or os.path.relpath(file, self.path.parent)
            row[label], row[note] = mark or Mark("")
            if not any(cell for n, cell in enumerate(row) if n != path):
                del rows[file]
        text.write_rows(self.path, self._titles, rows.values())
        self._stamp, self._rows = self._stamp_now(), rows
        return before

    def _mark(self, row: list[str]) -> Mark:
        return Mark(row[self._titles.index("label")], row[self._titles.index("note")])

    def _file_of(self, cell: str) -> str:
        path = os.path.join(self.path.parent, cell)
        return os.path.normpath(path.replace("\\", "/") if "\\" in cell and not os.path.exists(path) else path)

    def _stamp_now(self) -> object:
        status = self.path.stat() if self.path.exists() else None
        return status and (status.st_ino, status.st_size, status.st_mtime_ns)
