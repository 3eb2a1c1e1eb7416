"""The list of labels that `review` keeps, and that people edit beside it."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from logitcache import text
from logitcache.data.tables.column_titles import plain_title
from logitcache.errors import ConfigError

TITLES = ("path", "label", "note")
UNUSABLE, REVIEWED = "unusable", "reviewed"  # notes: the photo is not to be learnt from; a person has just judged it


class Mark(NamedTuple):
    label: str
    note: str = ""


def resolved(path: str) -> str:
    """One name for a file, through whichever links its folder was reached."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(_real_folder(folder), name)


_real_folder = functools.lru_cache(4096)(os.path.realpath)


def write_list(path: Path, rows: Mapping[str, Sequence[str]], titles: Sequence[str] = ("label",)) -> None:
    """A plain list of files, each with its cells."""
    folder = os.path.realpath(path.parent)
    text.write_rows(path, ("path", *titles), [(os.path.relpath(file, folder), *row) for file, row in rows.items()])


class LabelFile:
    """Files are known by their absolute paths. Other columns, the rows' order and rows of unknown files are kept."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))
        self._stamp: object = None
        self._titles = list(TITLES)
        self._rows: dict[str, list[str]] = {}
        self.marks: dict[str, Mark] = {}
        """As they were last read or written."""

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
        self.marks = {file: self._mark(row) for file, row in rows.items()}
        return self.marks

    def change(self, marks: Mapping[str, Mark | None]) -> dict[str, Mark | None]:
        """None takes a file's row out. Returns what each had before, once the change is on disk."""
        if self.is_stale():
            self.read()
        rows, (path, label, note) = dict(self._rows), map(self._titles.index, TITLES)
        before = {file: self.marks.get(file) for file in marks}
        for file, mark in marks.items():
            row = rows[file] = list(rows.get(file, [""] * len(self._titles)))
            row[path] = row[path] or os.path.relpath(file, self.path.parent)
            row[label], row[note] = mark or Mark("")
            if not any(cell for n, cell in enumerate(row) if n != path):
                del rows[file]
        text.write_rows(self.path, self._titles, rows.values())
        self._stamp, self._rows = self._stamp_now(), rows
        kept = {file: mark for file, mark in self.marks.items() if file in rows}
        self.marks = kept | {file: self._mark(rows[file]) for file in marks if file in rows}
        return before

    def unusable(self) -> list[str]:
        marks = self.read() if self.is_stale() else self.marks
        return sorted(file for file, mark in marks.items() if mark.note == UNUSABLE)

    def _mark(self, row: list[str]) -> Mark:
        label, note = (row[self._titles.index(title)] for title in TITLES[1:])
        note = plain_title(note.rstrip(".")) if plain_title(note.rstrip(".")) in (UNUSABLE, REVIEWED) else note
        return Mark(label, "" if label and note == UNUSABLE else note)  # a label that was typed in takes that back

    def _file_of(self, cell: str) -> str:
        path = os.path.join(self.path.parent, cell)
        return resolved(path.replace("\\", "/") if "\\" in cell and not os.path.exists(path) else path)

    def _stamp_now(self) -> object:
        status = self.path.stat() if self.path.exists() else None
        return status and (status.st_ino, status.st_size, status.st_mtime_ns)
