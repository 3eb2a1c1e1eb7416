"""Text files as editors and spreadsheets write them: any common encoding, line ending and delimiter."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ruamel import yaml

from logitcache import files
from logitcache.errors import ConfigError
from logitcache.remote.url import Location

MAX_YAML_BYTES = 1 << 20
MAX_YAML_DEPTH = 16
MAX_YAML_NODES = 200_000
DELIMITERS = "\t;,|"
_DELIMITER_HINT = re.compile(r"\"?sep=(.)\"?(?=[\r\n])")  # Excel's first line
_FORMULA = re.compile(r"'*(\s*[=+@-]|[\t\r])")  # with the apostrophes that a name may have of its own
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")


def read_bytes(path: Location, limit: int | None = None) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(-1 if limit is None else limit + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    if limit is not None and len(data) > limit:
        raise ConfigError(f"{path} is larger than the limit of {limit:,} bytes.")
    return data


def read_text(path: Location, limit: int | None = None) -> str:
    return decode_text(read_bytes(path, limit), str(path)).replace("\r\n", "\n").replace("\r", "\n")


def decode_text(data: bytes, origin: str) -> str:
    """UTF-8, UTF-16 or UTF-32. Line endings stay as they are."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{origin} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise ConfigError(f"{origin} holds NUL bytes, so it is not text. Save it as UTF-8.")
    return text.removesuffix("\x1a")


def read_rows(path: Path, delimiters: str = DELIMITERS) -> list[tuple[int, list[str]]]:
    text = read_text(path)
    return parse_rows(text, str(path), delimiter_of(text, delimiters))


def delimiter_of(text: str, delimiters: str) -> str:
    """The one that leaves the fewest of the first rows whole."""
    if hint := _DELIMITER_HINT.match(text):
        return hint[1]
    lines = list(itertools.islice(io.StringIO(text[:65536], newline=""), 200))
    return min(delimiters, key=lambda each: sum(len(row) < 2 for row in csv.reader(lines, delimiter=each)))


def parse_rows(text: str, origin: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """(line number, stripped cells) of each row that is not blank, with no trailing empty cells."""
    if hint := _DELIMITER_HINT.match(text):
        text = text[hint.end() :]
    try:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = []
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append((reader.line_num, cells))
    except (csv.Error, ValueError) as error:
        raise ConfigError(f"{origin} is not a valid table: {error}. Look for an unclosed quote.") from error
    return rows


def write_rows(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
    """CSV in which no name can act as a spreadsheet's formula. `unescaped` gives the names back.

    In the column `path`, an odd beginning gets ./ before it, so that the cell leads to its file for any reader.
    """

    def cell(title: str, value: str | float | None) -> str:
        if not isinstance(value, str):
            return "" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"
        if title == "path" and re.match(r"[\s=+@#'-]", value):
            return "./" + value
        return "'" + value if _FORMULA.match(value) else value

    with (
        files.atomic(path) as scratch,
        open(scratch, "w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        csv.writer(file).writerows(map(cell, header, row) for row in itertools.chain([header], rows))


def unescaped(cell: str, *, is_path: bool) -> str:
    """A name as it was before `write_rows` kept it from being a formula, and spelt out bytes that are not UTF-8."""
    if not is_path and cell.startswith("'") and _FORMULA.match(cell):
        cell = cell[1:]
    return _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), cell) if "\\udc" in cell else cell


class _Constructor(yaml.SafeConstructor):
    """Dates, and numbers written like 007, 2024_01 or 0x1f, stay text: here they name folders and classes."""

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        if node.tag == "tag:yaml.org,2002:int":
            return int(node.value) if re.fullmatch(r"[-+]?(0|[1-9][0-9]{0,30})", node.value) else node.value
        return node.value if "_" in node.value else self.construct_yaml_float(node)


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.construct_number)
_Constructor.add_constructor("tag:yaml.org,2002:float", _Constructor.construct_number)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)


def _yaml() -> yaml.YAML:
    """YAML 1.2, in which 1e-3 is a number and `no` is a word."""
    library = yaml.YAML(typ="safe", pure=True)
    library.Constructor = _Constructor
    return library


def parse_yaml(text: str, origin: str) -> Any:
    try:
        _check_size(text, origin)
        return _yaml().load(text)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        twice = "a key is given twice: " if isinstance(error, yaml.constructor.DuplicateKeyError) else ""
        raise ConfigError(f"{origin}{where} is not valid YAML: {twice}{problem}.") from error


def yaml_text(value: Any) -> str:
    _yaml().dump(value, text := io.StringIO())
    return text.getvalue()


def _check_size(text: str, origin: str) -> None:
    """Counts nodes as they would be with aliases expanded, before anything is built."""
    nodes, anchors = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in _yaml().parse(text):
        if isinstance(event, yaml.AliasEvent):
            nodes += anchors.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, nodes))
            anchors[event.anchor] = MAX_YAML_NODES  # an alias inside its own anchor has no end
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchors[anchor] = nodes - before
        else:
            nodes += 1
        if len(opened) > MAX_YAML_DEPTH or nodes > MAX_YAML_NODES:
            raise ConfigError(f"{origin} passes the limit of {MAX_YAML_DEPTH} levels or {MAX_YAML_NODES:,} values.")


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path, MAX_YAML_BYTES), str(path))
