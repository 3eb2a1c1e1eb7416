"""Divides a text file into a header and rows of cells. A cache stores how, and obeys that while the table grows."""

import re
from collections import Counter
from typing import Any

from logitcache import files
from logitcache.data import decisions
from logitcache.data.source import is_sample
from logitcache.data.tables.column_titles import ID_TITLES, LABEL_TITLES, plain_title
from logitcache.errors import ConfigError
from logitcache.text import DELIMITERS, delimiter_of, parse_rows, unescaped

_TRIED_ROWS = 20
_FORM = "delimiter and header"

TextRow = tuple[int, list[str]]  # a line's number and its cells
Start = tuple[int | None, int]  # the places of the header, if there is one, and of the first row of data


def divide(text: str, name: str, *, by_spaces: bool) -> tuple[list[str], list[TextRow]]:
    """The titles, if there are any, and the rows of data. With `by_spaces`, a space may be the delimiter."""

    def rows_by(delimiter: str) -> list[TextRow]:
        rows = parse_rows(text, name, delimiter)
        is_wide = by_spaces and any(len(cells) > 2 for _, cells in rows)
        if is_wide and decisions.once("label is the rest of the line", lambda: _has_whole_labels(text, rows)):
            return [(line, [cells[0], " ".join(cells[1:])] if len(cells) > 2 else cells) for line, cells in rows]
        return rows

    guessed = delimiter_of(text, DELIMITERS + " " * by_spaces)
    form = decisions.stored().get(_FORM, {})
    rows = rows_by(delimiter := form.get("delimiter") or guessed)
    place = _place_of_landmark(rows, form) if form else None
    if place is None and delimiter != guessed:  # it is another table, or has been saved in another way
        rows = rows_by(delimiter := guessed)
    above, first = _stored_start(rows, form, place) or _guess_start(rows)
    if first < len(rows):
        decisions.note(_FORM, _form(rows, delimiter, (above, first)))
    header = [] if above is None else rows[above][1]
    body = [(line, cells) for line, cells in rows[first:] if cells != header and not _is_comment(cells)]
    for line, cells in body:
        if header and len(cells) > len(header):
            raise ConfigError(f"{name}, line {line} has more cells than the header. Quote cells that hold a delimiter.")
    if "'" in text or "\\udc" in text:
        body = [(line, [unescaped(cell, is_path=is_sample(cell)) for cell in cells]) for line, cells in body]
    return header, body


def _form(rows: list[TextRow], delimiter: str, start: Start) -> dict[str, Any]:
    above, first = start
    return {
        "delimiter": delimiter if any(len(cells) > 1 for _, cells in rows) else None,
        "has header": above is not None,
        "landmark": _landmark(rows[first if above is None else above][1], above is not None),
        "notes": first if above is None else first - above - 1,  # rows before the data, below any header
    }


def _landmark(cells: list[str], is_header: bool) -> str:
    """A table is known again by its header, or else by its first cell. That may be a private path, so it is hashed."""
    return files.checksum(files.pack(cells if is_header else cells[:1]))


def _place_of_landmark(rows: list[TextRow], form: dict[str, Any]) -> int | None:
    marks = (_landmark(cells, form["has header"]) for _, cells in rows)
    return next((place for place, mark in enumerate(marks) if mark == form["landmark"]), None)


def _stored_start(rows: list[TextRow], form: dict[str, Any], place: int | None) -> Start | None:
    if place is None:
        return None
    if not form["has header"]:
        return (None, place) if place == form["notes"] else None  # a header may have been put above it
    notes = rows[place + 1 : place + 1 + form["notes"]]
    first = _first_with_sample(notes)
    return place, place + 1 + (len(notes) if first is None else first)


def _first_with_sample(rows: list[TextRow]) -> int | None:
    return next((n for n, (_, cells) in enumerate(rows) if any(map(is_sample, cells)) and not _is_comment(cells)), None)


def _guess_start(rows: list[TextRow]) -> Start:
    """Notes may stand above both the header and the data."""
    first = _first_with_sample(rows)
    above = [cells for _, cells in rows[: _TRIED_ROWS if first is None else first]]
    titled = [n for n, cells in enumerate(above) if {*map(plain_title, cells)} & {*LABEL_TITLES, *ID_TITLES}]
    if first is not None:
        full = {n for n, cells in enumerate(above) if len(cells) >= len(rows[first][1]) and not _is_comment(cells)}
        return max([n for n in titled if len(above[n]) > 1 or n in full] or full, default=None), first
    # A list of ids: no row shows by itself that it is data.
    if not above:
        return None, 0
    width = Counter(map(len, above)).most_common(1)[0][0]
    wide = [n for n, cells in enumerate(above) if len(cells) >= width]
    if start := [n for n in wide[:3] if n in titled]:
        return start[0], start[0] + 1
    digits = [any(map(str.isdigit, "".join(above[n]))) for n in wide]
    return (wide[0], wide[0] + 1) if not digits[0] and all(digits[1:]) and digits[1:] else (None, wide[0])


def _has_whole_labels(text: str, rows: list[TextRow]) -> bool:
    """Where spaces part the cells and the rows differ in length, the label is the rest of the line: 7.jpg sea lion."""
    body = [cells for _, cells in rows if len(cells) > 1 and not _is_comment(cells)]
    if re.search(r"[\t;,|]", text) or len(set(map(len, body))) < 2:
        return False
    if any(is_sample(cell) for cells in body for cell in cells[1:]):
        return False
    return len(set(map(len, body[1:]))) > 1 or is_sample(body[0][0])  # or else only a count or a title differs


def _is_comment(cells: list[str]) -> bool:
    """A file may be called #1.jpg, so only a # that stands before no path, or apart from it, begins a comment."""
    return cells[0].startswith("#") and not (is_sample(cells[0]) and re.match(r"#\d", cells[0]))
