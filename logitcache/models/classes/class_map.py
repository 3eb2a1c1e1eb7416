"""The user's own file that says which of a model's classes each class of the data stands for."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from logitcache import console
from logitcache.data.class_names import canonical
from logitcache.errors import ConfigError, some
from logitcache.models.classes.imagenet import loose
from logitcache.text import read_rows, read_yaml

LACKING = ("-", "-1")  # the model has no such class


@dataclass(frozen=True)
class ClassMap:
    targets: dict[str, list[str]] = field(default_factory=dict)  # canonical data class: names or output numbers
    names: list[str] | None = None  # a name for each of the model's outputs


def _roughly(name: str) -> str:
    return loose(unicodedata.normalize("NFKC", name).replace(".", " "))


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml", ".json")


def rows_of(path: Path) -> list[list[str]]:
    """Returns the file as rows of a name and what it maps to, whatever its format."""
    if not is_yaml(path):
        return [cells for _, cells in read_rows(path)]
    content = read_yaml(path)
    if isinstance(content, list):
        return [[_text(name)] for name in content]
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold 'data class: model class' pairs, or a list of the model's classes.")
    return [
        [_text(name), *map(_text, value if isinstance(value, list) else [value])] for name, value in content.items()
    ]


def _text(value: object) -> str:
    """JSON writes a character such as an emoji as two surrogates, which YAML's parser leaves apart."""
    text = "-" if value is None else str(value).strip()
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def tell_unused(path: Path | None, data_classes: Sequence[str]) -> None:
    """Lists the rows that `read` passes over, so that a misspelt one is seen."""
    known = {canonical(name) for name in data_classes}
    rows = rows_of(path) if path and known else []
    unused = [name for name, *cells in rows if cells and canonical(name) not in known and not name.startswith("#")]
    if unused:
        console.say(f"Leaving out the rows of {path} that name no class of the data: {some(unused)}.")


def read(path: Path, data_classes: Sequence[str], outputs: int) -> ClassMap:
    rows = rows_of(path)
    known = {canonical(name) for name in data_classes}
    rows = [row for row in rows if not row[0].startswith("#") or canonical(row[0]) in known]
    targets: dict[str, list[str]] = {}
    alike = {_roughly(name): name for name in data_classes}
    for name, *cells in rows:  # titles, headers and classes that this data lacks are passed over
        if cells and canonical(name) in known:
            targets.setdefault(canonical(name), []).extend(cell for cell in cells if cell)
        elif cells and (meant := alike.get(_roughly(name))):
            raise ConfigError(f"{path} has a row for '{name}', but the data's class is '{meant}'. Spell it that way.")
    if targets:
        return ClassMap(targets)
    column = [row[0] for row in rows if len(row) == 1]
    if 0 < len(column) == len(data_classes) != outputs and all(re.fullmatch(r"-?\d+", cell) for cell in column):
        return ClassMap({canonical(name): [cell] for name, cell in zip(data_classes, column)})
    if len(column) == outputs:
        return ClassMap(names=column)
    raise ConfigError(
        f"{path} maps none of the data's classes. Give rows of 'data class,model class', with the data's class in the "
        f"first column. Or give one name per line for each of the model's {outputs:,} outputs "
        f"(it has {len(column):,} such lines)."
    )
