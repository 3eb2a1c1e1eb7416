"""Reads a file of rows into columns, whatever its format."""

import io
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from logitcache.data import decisions
from logitcache.data.source import is_sample
from logitcache.data.tables import text_rows
from logitcache.data.tables.column_titles import PATH_TITLES, is_guess, plain_title
from logitcache.errors import ConfigError, missing_extra
from logitcache.text import decode_text

EXTENSIONS = (".csv", ".tsv", ".txt", ".json", ".jsonl")
_TRIED_ROWS = 20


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
    is_report: bool = False  # it came with a model's answers, as the files that we write do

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

    def first_rows(self, count: int) -> Self:
        columns = [replace(column, values=column.values[:count]) for column in self.columns]
        return replace(self, columns=columns, length=count)

    def only(self, *columns: Column) -> Self:
        return replace(self, columns=list(columns))

    def decide(
        self,
        question: str,
        guess: Callable[[], Sequence[Column]],
        *,
        keeps_none: bool = True,
        awaits_cells: bool = True,
    ) -> list[Column]:
        """The columns that were chosen for a role before, or else the guess. Other titles make it another table.

        That none was chosen is kept with `keeps_none`; with `awaits_cells`, only once no column is wholly empty.
        """
        titles = [column.title for column in self.columns]
        earlier = decisions.stored().get(question, {})
        if earlier is None:  # none, whatever the table
            return []
        # With no header, one long row adds a column.
        if earlier and earlier["among"] == (titles if self.has_header else titles[: len(earlier["among"])]):
            return [self.columns[place] for place in earlier["chosen"]]
        chosen = list(guess())
        may_be_filled = awaits_cells and any(all(value is None for value in column.values) for column in self.columns)
        if chosen or (keeps_none and not may_be_filled):
            decisions.note(question, {"among": titles, "chosen": [self.columns.index(column) for column in chosen]})
        return chosen

    def path_column(self) -> Column | None:
        """The column of images' file names. Of several, one with a usual title comes first."""

        def guess() -> list[Column]:
            found = [
                c for c in self.columns if any(isinstance(v, str) and is_sample(v) for v in c.values[:_TRIED_ROWS])
            ]
            return sorted(found, key=lambda column: plain_title(column.title) not in PATH_TITLES)[:1]

        chosen = self.decide("paths", guess, keeps_none=self.length > 0, awaits_cells=False)
        return chosen[0] if chosen else None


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
    if extension == ".jsonl" or (extension == ".json" and re.match(r"\{[^\r\n]*\}[\r\n]+\{", text)):
        lines = {number: line for number, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()}
        records = [_json(line, f"{name}, line {number}") for number, line in lines.items()]
        return replace(_of_json(records, name), lines=list(lines))
    if extension == ".json":
        return _of_json(_json(text, name), name)
    return _of_text(*text_rows.divide(text, name, by_spaces=extension == ".txt"), name)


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


def _of_text(header: list[str], body: list[text_rows.TextRow], name: str) -> Table:
    width = len(header) or max((len(cells) for _, cells in body), default=0)
    columns = []
    for n in range(width):
        values = [(cells[n] or None) if n < len(cells) else None for _, cells in body]
        columns.append(Column(header[n] if header else str(n + 1), values, number=n + 1))
    return Table(name, columns, len(body), [line for line, _ in body], bool(header), any(map(is_guess, header)))
