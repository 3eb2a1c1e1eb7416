"""Reads a file of rows into columns, whatever its format."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from logitcache.data import decisions
from logitcache.data.source import is_sample
from logitcache.errors import ConfigError, missing_extra
from logitcache.text import decode_text, parse_rows

EXTENSIONS = (".csv", ".tsv", ".txt", ".json", ".jsonl")
PATH_TITLES = ("path", "file", "filename", "filepath", "image", "imagepath", "img")
ID_TITLES = ("imageid", "imagename", "imgid", "id", "idcode", "name", *PATH_TITLES)
LABEL_TITLES = (
    "label", "labels", "finelabel", "class", "cls", "category", "target", "tags",
    "labelname", "classname", "categoryname", "labelid", "classid", "categoryid",
)  # fmt: skip
_TRIED_ROWS = 20

TextRow = tuple[int, list[str]]


def plain_title(title: str) -> str:
    """A title without case, punctuation and the struct that it is a field of."""
    return "".join(filter(str.isalnum, title.rpartition(".")[2].lower())) or title


@dataclass(eq=False)
class Column:
    title: str  # its number from 1, in a table with no header
    values: list[Any]
    class_names: list[str] | None = None  # what its numbers stand for
    number: int = 0  # from 1, in a text file


@dataclass
class Table:
    name: str
    columns: list[Column]
    length: int
    lines: list[int] | None = None  # of a text file
    has_header: bool = True

    @classmethod
    def of_records(cls, name: str, records: Sequence[Mapping[str, Any]]) -> Self:
        titles = dict.fromkeys(title for record in records for title in record)
        return cls(name, [Column(title, [record.get(title) for record in records]) for title in titles], len(records))

    def line(self, row: int) -> int:
        return self.lines[row] if self.lines else row + 1

    def where(self, row: int) -> str:
        return f"{self.name}, {'line' if self.lines else 'row'} {self.line(row)}"

    def without(self, column: Column | None) -> Self:
        return replace(self, columns=[other for other in self.columns if other is not column])

    def decide(self, question: str, guess: Callable[[], Sequence[Column]], *, keeps_none: bool = True) -> list[Column]:
        """The columns that were chosen for a role before, or else the guess. Other titles make it another table."""
        titles = [column.title for column in self.columns]
        earlier = decisions.stored().get(question, {})
        if earlier is None:  # none, whatever the table
            return []
        # With no header, one long row adds a column.
        if earlier and earlier["among"] == (titles if self.has_header else titles[: len(earlier["among"])]):
            return [self.columns[place] for place in earlier["chosen"]]
        chosen = list(guess())
        may_be_filled = any(all(value is None for value in column.values) for column in self.columns)
        if chosen or (keeps_none and not may_be_filled):
            decisions.note(question, {"among": titles, "chosen": [self.columns.index(column) for column in chosen]})
        return chosen

    def path_column(self) -> Column | None:
        """The column of images' file names. Of several, one with a usual title comes first."""
        found = [c for c in self.columns if any(isinstance(v, str) and is_sample(v) for v in c.values[:_TRIED_ROWS])]
        return min(found, key=lambda column: plain_title(column.title) not in PATH_TITLES, default=None)


def import_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("parquet", "Reading Parquet or Arrow") from None
    return pyarrow


def parse(data: bytes, name: str) -> Table:
    """The format follows from the extension of `name`."""
    extension = os.path.splitext(name)[1].lower()
    if extension == ".parquet":
        pyarrow = import_pyarrow()
        try:
            return Table.of_records(name, pyarrow.parquet.read_table(pyarrow.BufferReader(data)).to_pylist())
        except pyarrow.ArrowException as error:
            raise ConfigError(f"{name} is not valid Parquet: {error}.") from error
    text = decode_text(data, name)
    # `datasets` writes JSON Lines whatever the file is called.
    if extension == ".jsonl" or (extension == ".json" and re.match(r"\{.*\}\r?\n\{", text)):
        lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
        records = [_json(line, f"{name}, line {number}") for number, line in lines.items()]
        return replace(_of_json(records, name), lines=list(lines))
    if extension == ".json":
        return _of_json(_json(text, name), name)
    rows = parse_rows(text, name, _delimiters(extension))
    is_wide = extension == ".txt" and any(len(cells) > 2 for _, cells in rows)
    if is_wide and decisions.once("label is the rest of the line", lambda: _has_whole_labels(text, rows)):
        rows = [(line, [cells[0], " ".join(cells[1:])] if len(cells) > 2 else cells) for line, cells in rows]
    return _of_text(rows, name)


def _has_whole_labels(text: str, rows: list[TextRow]) -> bool:
    """Where spaces part the cells and the rows differ in length, the label is the rest of the line: 7.jpg sea lion."""
    body = [cells for _, cells in rows if len(cells) > 1 and not _is_comment(cells)]
    if re.search(r"[\t;,|]", text) or len(set(map(len, body))) < 2:
        return False
    if any(is_sample(cell) for cells in body for cell in cells[1:]):
        return False
    return len(set(map(len, body[1:]))) > 1 or is_sample(body[0][0])  # or else only a count or a title differs


def _delimiters(extension: str) -> str:
    return "\t;,| " if extension == ".txt" else "\t;,|"


def _json(text: str, where: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError(f"the key '{Counter(key for key, _ in pairs).most_common(1)[0][0]}' is given twice")
        return found

    try:
        return json.loads(text, object_pairs_hook=unique, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{where} is not valid JSON: {error}.") from error


def _of_json(content: Any, name: str) -> Table:
    """Takes a list of records, a mapping from image to label or from class to images, or COCO's annotations."""
    if isinstance(content, dict) and {"images", "annotations", "categories"} <= set(content):
        content = _coco_records(content, name)
    elif isinstance(content, dict) and any(map(is_sample, content)):
        content = [{"path": path, **(v if isinstance(v, dict) else {"label": v})} for path, v in content.items()]
    elif isinstance(content, dict) and _is_by_column(content):
        content = [{title: cells[row] for title, cells in content.items()} for row in next(iter(content.values()))]
    elif isinstance(content, dict) and all(isinstance(paths, list) for paths in content.values()):
        title = "split" if "train" in content and {"val", "validation", "test"} & set(content) else "label"
        content = [{title: group} | _record(item) for group, items in content.items() for item in items]
    if not isinstance(content, list) or not all(isinstance(record, dict) for record in content):
        raise ConfigError(f'{name} must hold records such as {{"path": "cats/1.jpg", "label": "cat"}}.')
    return Table.of_records(name, content)


def _record(item: Any) -> dict[str, Any]:
    """An image in a group is a record, a path, or a row such as [path, label] or [path, number, name]."""
    if isinstance(item, list) and (len(item) == 2 or list(map(type, item)) == [str, int, str]):
        return {"path": item[0], "label": item[-1]}
    return item if isinstance(item, dict) else {"path": item}


def _is_by_column(content: dict[str, Any]) -> bool:
    """pandas writes each column as a mapping from the row's number to its cell."""
    first = next(iter(content.values()), None)
    if not isinstance(first, dict) or not all(map(str.isdecimal, first)):
        return False
    return all(isinstance(cells, dict) and cells.keys() == first.keys() for cells in content.values())


def _coco_records(content: dict[str, Any], name: str) -> list[dict[str, Any]]:
    try:
        names = {category["id"]: category["name"] for category in content["categories"]}
        labels: dict[Any, dict[str, None]] = defaultdict(dict)
        for annotation in content["annotations"]:
            labels[annotation["image_id"]][names[annotation["category_id"]]] = None
        return [{"path": image["file_name"], "label": list(labels[image["id"]])} for image in content["images"]]
    except (KeyError, TypeError) as error:
        raise ConfigError(f"{name} is not a whole file of COCO annotations: it lacks {error}.") from error


def _of_text(rows: list[TextRow], name: str) -> Table:
    header, first = _header(rows)
    body = [(line, cells) for line, cells in rows[first:] if cells != header and not _is_comment(cells)]
    for line, cells in body:
        if header and len(cells) > len(header):
            raise ConfigError(f"{name}, line {line} has more cells than the header. Quote cells that hold a delimiter.")
    width = len(header) or max((len(cells) for _, cells in body), default=0)
    columns = []
    for n in range(width):
        values = [(cells[n] or None) if n < len(cells) else None for _, cells in body]
        columns.append(Column(header[n] if header else str(n + 1), values, number=n + 1))
    return Table(name, columns, len(body), [line for line, _ in body], bool(header))


def _is_comment(cells: list[str]) -> bool:
    """A file may be called #1.jpg, so only a # that stands before no path, or apart from it, begins a comment."""
    return cells[0].startswith("#") and not (is_sample(cells[0]) and re.match(r"#\d", cells[0]))


def _header(rows: list[TextRow]) -> tuple[list[str], int]:
    """The titles, if there are any, and the number of the first row of data. Notes may stand above both."""
    first = next(
        (n for n, (_, cells) in enumerate(rows) if any(map(is_sample, cells)) and not _is_comment(cells)), None
    )
    above = [cells for _, cells in rows[: _TRIED_ROWS if first is None else first]]
    titled = [n for n, cells in enumerate(above) if {*map(plain_title, cells)} & {*LABEL_TITLES, *ID_TITLES}]
    if first is not None:
        wide = [n for n, cells in enumerate(above) if len(cells) >= len(rows[first][1]) and not _is_comment(cells)]
        chosen = [n for n in titled if len(above[n]) > 1 or n in wide] or wide
        return (above[chosen[-1]] if chosen else []), first
    # A list of ids: no row shows by itself that it is data.
    if not above:
        return [], 0
    width = Counter(map(len, above)).most_common(1)[0][0]
    wide = [n for n, cells in enumerate(above) if len(cells) >= width]
    if start := [n for n in wide[:3] if n in titled]:
        return above[start[0]], start[0] + 1
    digits = [any(map(str.isdigit, "".join(above[n]))) for n in wide]
    return (above[wide[0]], wide[0] + 1) if not digits[0] and all(digits[1:]) and digits[1:] else ([], wide[0])
