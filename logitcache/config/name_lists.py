"""Class names as people have them: numbered, bulleted or quoted lines, and lists or mappings within other files."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from logitcache.errors import ConfigError, some
from logitcache.text import MAX_YAML_BYTES, parse_yaml, read_rows, read_text

LONGEST_LINE = 1000
_TITLES = r"(class|label|category)[ _]?names?|names?|class(es)?|labels?|categor(y|ies)"  # of a column
_HOLDER = re.compile(rf"{_TITLES}|(id|idx|index)(2|_to_)(label|class)|(label|class)(2|_to_)(id|idx|index)", re.I)
_OF_A_DATA_SET = {"nc", "path", "train", "val", "test", "info", "images", "version", "model_type", "architectures"}
_BULLET = re.compile(r"[-*+•·‣◦▪–—]\s+(?:\[[ xX]\]\s+)?")  # noqa: RUF001
_NUMBERED = (
    re.compile(r"[(\[#]?(?P<number>\d{1,9})(?P<mark>[.)\]:,;=|]+(?!\d)\s*|\s+[-:=|]\s+|\s+)(?P<name>\S.*)"),
    re.compile(r"(?P<name>.*[^\s,;:=|])(?P<mark>\s?[,;:=|]\s?|\s)(?P<number>\d{1,9})"),
)
_QUOTES = {'"': '"', "'": "'", "`": "`", "“": "”", "‘": "’", "„": "“", "«": "»"}  # noqa: RUF001


def read(path: Path) -> Any:
    text, suffix = read_text(path, MAX_YAML_BYTES), path.suffix.lower()
    if suffix == ".json":
        return _parse_json(text, path)
    lines = [line for line in map(str.strip, text.split("\n")) if line and not re.match(r"#(\s|$)", line)]
    structured = bool(lines) and (lines[0][0] in "[{" or all(re.search(r"^-\s|^---$|:(\s|$)", line) for line in lines))
    if suffix in (".yaml", ".yml") or (structured and not re.match(r"\[\d+\]|- \[", lines[0])):
        return parse_yaml(text, str(path))
    if len(lines) == 1:  # no file of one class is valid, so this is a,b,c
        return plain(lines[0].removesuffix(",").split(","), str(path))
    if suffix in (".csv", ".tsv"):
        lines = _rows_without_title(path)
    if lines and (re.fullmatch(rf"(\w+[\t,;])?({_TITLES})([\t,;]\w+)?:?", lines[0], re.I) or lines[0][:3] == "```"):
        raise ConfigError(f"{path} starts with '{lines[0]}', which looks like no class. Remove it, or use a YAML list.")
    return plain(lines, str(path))


def _rows_without_title(path: Path) -> list[str]:
    rows = [(line, "\t".join(cells)) for line, cells in read_rows(path) if not re.match(r"#(\s|$)", cells[0])]
    gaps = [n for n in range(1, len(rows)) if rows[n][0] > rows[n - 1][0] + 1]
    if len(gaps) == 1 and gaps[0] <= min(2, len(rows) - 2) and len(rows) > 3:
        raise ConfigError(f"'{rows[0][1]}' stands apart in {path}, like a title. Remove it, or the empty row below it.")
    return [text for _, text in rows]


def plain(lines: Sequence[str], origin: str) -> list[str] | dict[str, str]:
    """The names without the marks of a list. Lines that start with WordNet ids map those to their descriptions."""
    if any(len(line) > LONGEST_LINE for line in lines):
        raise ConfigError(f"A class name in {origin} is longer than the limit of {LONGEST_LINE:,} letters.")
    names = [line.strip() for line in lines]
    names = [name[bullet.end() :] if (bullet := _BULLET.match(name)) else name for name in names]
    if names and all(re.match(r"n\d{8}[\s,:]", name) for name in names):
        return {name[:9]: name[10:].strip() for name in names}
    names = [_unquoted(name) for name in _unnumbered([_unquoted(name) for name in names], origin)]
    if any("\t" in name for name in names):
        raise ConfigError(f"{origin} has several columns. Give one name per line, or YAML with 'name: description'.")
    if odd := [name for name in names if re.search(r"^[\[{\"]|[{}=]|[\"']\]$", name)]:
        raise ConfigError(f"'{odd[0]}' in {origin} looks like no class. Give one name per line, or a YAML list.")
    return names


def _unquoted(name: str) -> str:
    name = name.rstrip(",; ")
    return name[1:-1].strip() if len(name) > 1 and _QUOTES.get(name[0]) == name[-1] else name


def _unnumbered(lines: list[str], origin: str) -> list[str]:
    for pattern in _NUMBERED:
        found = [match for match in map(pattern.fullmatch, lines) if match]
        names = [match["name"] for match in found]
        if len(found) < len(lines) or len({name.removesuffix("s") for name in names}) < len(
            names
        ):  # "1 star", "2 stars"
            continue
        numbers = [int(match["number"]) for match in found]
        if _count_up(numbers) or all(match["mark"].strip() or "\t" in match["mark"] for match in found):
            return [name for _, name in sorted(zip(numbers, names), key=lambda pair: pair[0])]
        if pattern is _NUMBERED[0]:
            raise ConfigError(
                f"Each name in {origin} starts with a number, and they do not count up. Remove the numbers; or if they "
                "are part of the names, give a YAML list."
            )
    return lines


def _count_up(numbers: Sequence[int]) -> bool:
    return (
        bool(numbers)
        and min(numbers) <= 1
        and sorted(numbers) == list(range(min(numbers), min(numbers) + len(numbers)))
    )


def _number(value: Any) -> int | None:
    return int(value) if isinstance(value, int | str) and re.fullmatch(r"\d{1,9}", str(value)) else None


def within(content: Any, origin: str) -> Any:
    """The list of names, or the mapping from names to descriptions, that this content holds."""
    if isinstance(content, list | tuple) and content and all(isinstance(each, Mapping) for each in content):
        if all("name" in each for each in content):  # as COCO lists its categories
            return [each["name"] for each in sorted(content, key=lambda each: _number(each.get("id")) or 0)]
        return content
    if not isinstance(content, Mapping) or not content:
        return content
    holders = [key for key, value in content.items() if _HOLDER.fullmatch(str(key)) and isinstance(value, list | dict)]
    if holders and (len(holders) == len(content) or _OF_A_DATA_SET & content.keys()):
        inner = [content[key] for key in holders]
        options = [_by_numbers(each, origin) if isinstance(each, dict) else within(each, origin) for each in inner]
        if any(option != options[0] for option in options):
            raise ConfigError(f"{origin} has different names under {some(holders)}. Give a file with one of them.")
        return options[0]
    if holders or len(_OF_A_DATA_SET & content.keys()) > 1:
        raise ConfigError(
            f"It is unclear whether the keys of {origin} ({some(list(content))}) are classes. Give a list of the "
            "names; or to describe them, put the whole mapping under the key 'names'."
        )
    return _by_numbers(content, origin)


def _by_numbers(content: Mapping[Any, Any], origin: str) -> Any:
    keys, values = ([_number(each) for each in side] for side in (content.keys(), content.values()))
    for numbers, names in ((values, content.keys()), (keys, content.values())):
        known = [number for number in numbers if number is not None]
        if len(known) == len(numbers) and _count_up(known) and all(isinstance(name, str) and name for name in names):
            return [name for _, name in sorted(zip(known, names))]
    if None not in keys and any(isinstance(name, str) and name for name in content.values()):
        for number in (number for number, name in content.items() if name in (None, "")):
            raise ConfigError(f"{origin} has no name for the class {number}. Give it one.")
    for name, described in content.items():
        texts = described if isinstance(described, list | tuple) else [described]
        if any(re.fullmatch(r"n?\d+", str(text)) for text in texts):
            raise ConfigError(
                f"{origin} gives '{name}' a number, which describes nothing, and the numbers do not count the classes "
                "from 0 or 1. Give a list of the names."
            )
    return content


def refuse_repeats(names: Iterable[str], origin: object) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ConfigError(f"{origin} names the class '{name}' twice.")
        seen.add(name)


def _parse_json(text: str, path: Path) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        refuse_repeats((name for name, _ in pairs), path)
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=mapping)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from error
