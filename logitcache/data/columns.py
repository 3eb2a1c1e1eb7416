"""Decides which columns of a table hold the labels and the split."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from logitcache.config.data import BY_FOLDER
from logitcache.data import splits
from logitcache.data.names import canonical
from logitcache.data.source import Contents, Entry, Notes, is_image
from logitcache.data.tables import LABEL_TITLES, Column, Table, plain_title
from logitcache.errors import ConfigError, some

ONE_LABEL = "Multi-label data is not supported: keep one label for each image, or give the images as --unlabelled."

_SPLIT_TITLES = ("split", "subset", "partition")
_FLAG_TITLE = re.compile(r"is(valid|val|validation|test|train|training)(ima?ge?)?")
_BOOKKEEPING = re.compile(r"|(image|img|row|file|sample)?(id|idx|index|number)|unnamed\d*|indexlevel\d+|k?fold")
_NEVER_LABELS = re.compile(
    r"key|no|(original)?(width|height)|.*(url|path|filename)|caption|text|txt|description|prompt|size|bytes|md5|sha\d*"
    r"|hash|date|time(stamp)?|licen[cs]e|notes?|comments?|remarks?|status|errormessage|exif"
)
_TRUTH = {"false": False, "no": False, "true": True, "yes": True}
_NUMBER = re.compile(r"-?\d+([.,]\d+)?(e[-+]?\d+)?", re.IGNORECASE)
_CLASS_AND_BOXES = re.compile(r"(\S*[^\W\d]\S*)( \d+){4}( \1( \d+){4})*")


class NoLabelColumn(ConfigError):
    """The column that was asked for is not there, or no single one stands out."""


@dataclass(frozen=True)
class Labels:
    values: list[str | None]
    origin: str = ""  # such as "the column 'label'"; empty if the table has no labels
    class_order: list[str] | None = None


def add_rows(contents: Contents, entries: Sequence[Entry], table: Table, wanted: str | None) -> None:
    """Adds one image for each row of a table, which no longer has its column of images."""
    column, row_splits = find_splits(table, wanted)
    labels = find_labels(table.without(column), wanted, contents.notes)
    for entry, label, split in zip(entries, labels.values, row_splits):
        contents.add(entry, label, split)
    contents.labelled_by = labels.origin or contents.labelled_by
    contents.class_order = labels.class_order or contents.class_order


def class_names(feature: Any) -> list[str] | None:
    """The names of a Hugging Face ClassLabel, or of a list of them, as an object or in its stored form."""
    fields = feature if isinstance(feature, dict) else getattr(feature, "__dict__", {})
    if "feature" in fields:
        return class_names(fields["feature"])
    return [str(name) for name in fields["names"]] if fields.get("names") else None


def text_of(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def find_splits(table: Table, wanted: str | None) -> tuple[Column | None, list[str | None]]:
    """The column that names each row's split, if there is one, and those splits."""
    for column in table.columns:
        title = plain_title(column.title)
        if title in LABEL_TITLES or column.title == wanted or not table.length:
            continue
        if flag := _FLAG_TITLE.fullmatch(title):
            marked = splits.split_of(flag[1])
            unmarked = splits.TEST if marked == splits.TRAIN else splits.TRAIN
            if None not in (truths := [_truth(value) for value in column.values]):
                return column, [marked if truth else unmarked for truth in truths]
        if title not in _SPLIT_TITLES and not splits.split_of(str(_cell(column, column.values[0]))[:40]):
            continue
        cells = [str(_cell(column, value)) for value in column.values]
        distinct = {cell: _split_in_cell(cell) for cell in set(cells)}
        if all(distinct.values()) or (title in _SPLIT_TITLES and splits.TRAIN in distinct.values()):
            return column, [distinct[cell] or splits.LEFT_OUT for cell in cells]
        is_meant = title in ("split", "partition") or (title in _SPLIT_TITLES and any(distinct.values()))
        if is_meant and len(distinct) > 1:
            raise ConfigError(
                f"The column '{column.title}' of {table.name} holds {some(sorted(distinct))}, which do not say what is "
                "for training. Write train, validation or test there, or rename the column."
            )
    return None, [None] * table.length


def _split_in_cell(cell: str) -> str | None:
    split = splits.plain_split(re.sub("public|private", "", unicodedata.normalize("NFKC", cell), flags=re.IGNORECASE))
    return splits.TRAIN if split == splits.TRAINVAL else split


def find_labels(
    table: Table, wanted: str | None, notes: Notes, *, known: Collection[str] = (), guess: bool = True
) -> Labels:
    """`known` holds canonical classes that a column may show itself by. Without `guess`, it needs a usual title."""
    none = Labels([None] * table.length)
    if wanted:
        named = [c for c in table.columns if wanted in (c.title, str(c.number))]
        named = named or [c for c in table.columns if plain_title(c.title) == plain_title(wanted)]
        if named:
            return _labels_in(table, named[0])
        if wanted == BY_FOLDER or not table.columns:
            return none
        raise NoLabelColumn(f"label_column is '{wanted}', and {table.name} has only {_titles(table.columns)}.")
    columns = [column for column in table.columns if any(value is not None for value in column.values)]
    if titled := _titled(table):
        return _labels_in(table, _only(table, titled))
    if not guess:
        return none
    columns = [column for column in columns if not _BOOKKEEPING.fullmatch(plain_title(column.title))]
    if table.has_header and (one_hot := _one_hot(table, columns)):
        return one_hot
    columns = [column for column in columns if not _NEVER_LABELS.fullmatch(plain_title(column.title))]
    if verified := [c for c in columns if known and {canonical(str(v)) for v in c.values} <= set(known)]:
        return _labels_in(table, _only(table, verified))
    if not table.has_header and len(columns) == 5 and all(map(_is_numeric, columns[1:])):
        columns = columns[:1]  # a class and its box
    if candidates := [column for column in columns if _could_be_classes(column)]:
        # With no header, the other cells may be the rest of a label that holds the delimiter.
        return _labels_in(table, _only(table, candidates, allow_equivalent=table.has_header))
    if columns:
        notes.warnings.append(
            f"{table.name} gives no labels: the values of the column {_titles(columns)} look like row numbers, ids or "
            "measurements. If they are classes, name the column with label_column."
        )
    return none


def _titled(table: Table) -> list[Column]:
    """The columns that are declared as labels, by the best kind of evidence that any has."""
    for titles in (("label",), ("labels", "finelabel")):
        if found := [column for column in table.columns if plain_title(column.title) in titles]:
            return found
    declared = [column for column in table.columns if column.class_names]
    titled = [column for column in table.columns if plain_title(column.title) in LABEL_TITLES]
    return [column for column in declared if column in titled] or declared or titled


def _only(table: Table, columns: list[Column], *, allow_equivalent: bool = True) -> Column:
    """Columns that group the images alike, such as a class's number and its name, count as one."""
    if len(columns) == 1:
        return columns[0]
    cells = [[str(value) for value in column.values] for column in columns]
    if allow_equivalent and len(set(zip(*cells))) == min(len(set(each)) for each in cells) < table.length:
        return min(columns, key=_is_numeric)
    remedy = "" if table.has_header else ", or add a header with 'path' and 'label'"
    raise NoLabelColumn(
        f"{table.name} has several columns that could be the label: {_titles(columns)}. Name one with "
        f"label_column{remedy}. If none is, give the images as --unlabelled."
    )


def _titles(columns: Sequence[Column]) -> str:
    return some([f"'{column.title}'" for column in columns], 12)


def _is_numeric(column: Column) -> bool:
    return all(_NUMBER.fullmatch(str(value)) for value in column.values if value is not None)


def _could_be_classes(column: Column) -> bool:
    values = [value for value in column.values if value is not None]
    if any(isinstance(value, dict | bytes) for value in values[:100]) or is_image(str(values[0])):
        return False
    if isinstance(values[0], list):
        return all(isinstance(part, str | int) for value in values[:100] for part in value)
    if _CLASS_AND_BOXES.fullmatch(str(values[0]).strip()):
        return True
    distinct = {canonical(str(value)) for value in values}
    if _is_numeric(column):
        whole = all(text.removeprefix("-").isdecimal() for text in distinct)
        return whole and (len(values) < 3 or len(distinct) <= 0.9 * len(values))
    return len(values) < 8 or len(distinct) <= 0.9 * len(values)


def _truth(value: Any) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(value))
    except (TypeError, ValueError):
        return _TRUTH.get(str(value).lower()) if isinstance(value, str) else None


def _one_hot(table: Table, columns: list[Column]) -> Labels | None:
    """Labels from one column of 0 and 1 for each class. An empty cell is 0, and a row of zeros has no label."""
    flags = [c for c in columns if all(value is None or _truth(value) is not None for value in c.values)]
    if len(flags) < 2:
        return None
    rows = [[c.title for c in flags if _truth(c.values[row])] for row in range(table.length)]
    if any(_could_be_classes(c) for c in columns if c not in flags) and any(len(hot) != 1 for hot in rows):
        return None  # attributes beside a label
    for row, hot in enumerate(rows):
        if len(hot) > 1:
            raise ConfigError(f"{table.where(row)} marks {some(hot)} at once. {ONE_LABEL} label_column picks a column.")
    order = [column.title for column in flags]
    return Labels([hot[0] if hot else None for hot in rows], f"the one-hot columns {_titles(flags)}", order)


def _cell(column: Column, value: Any) -> str | None:
    if value is None or value != value or value == "" or (value == -1 and not isinstance(value, str)):
        return None
    if column.class_names and isinstance(value, int | float) and value in range(len(column.class_names)):
        return column.class_names[int(value)]
    return text_of(value).strip() or None


def _labels_in(table: Table, column: Column) -> Labels:
    values = column.values
    if not table.lines or table.name.endswith(".jsonl"):
        values = _single_values(table, column)
    labels = [_cell(column, value) for value in values]
    if all(_CLASS_AND_BOXES.fullmatch(label) for label in labels if label):  # as in ImageNet's LOC_val_solution.csv
        labels = [label and label.partition(" ")[0] for label in labels]
    distinct = {label: row for row, label in reversed(list(enumerate(labels))) if label}
    for label, row in distinct.items():
        if "\n" in label:
            raise ConfigError(f"{table.where(row)}: a label runs over several lines. Look for an unclosed quote.")
    if not column.class_names and (tagged := _several_tags(distinct, plain_title(column.title))):
        raise ConfigError(f"{table.where(distinct[tagged])}: '{tagged}' is several labels. {ONE_LABEL}")
    if distinct and all(re.fullmatch(r"\[.*\]", label) for label in distinct):  # lists of one, as pandas writes them
        labels = [(label or "").strip("[]'\" ") or None for label in labels]
    return Labels(labels, f"the column '{column.title}'", column.class_names)


def _single_values(table: Table, column: Column) -> list[Any]:
    """Unwraps lists of one label, and one-hot vectors."""
    lists = [value for value in column.values if isinstance(value, list | tuple)]
    if not lists:
        return column.values
    lengths = set(map(len, lists))
    vectors = len(lengths) == 1 and lengths != {1} and all(part in (0, 1) for value in lists for part in value)
    singles = []
    for row, value in enumerate(column.values):
        if isinstance(value, list | tuple):
            parts = [n for n, part in enumerate(value) if part] if vectors else value
            if len(parts) > 1:
                raise ConfigError(f"{table.where(row)} has several labels in '{column.title}'. {ONE_LABEL}")
            value = parts[0] if parts else None
        singles.append(value)
    return singles


def _several_tags(labels: Collection[str], title: str) -> str | None:
    """A label that is a list of tags. Names such as "sea lion" or "tench, Tinca tinca" are not."""
    for label in labels:
        if re.fullmatch(r"\[.+[, ].+\]|\d+([ ;|]+\d+)+|\d+(, ?\d+){2,}", label):
            return label
    for separator in "|;, ":
        parts = {label: [part.strip() for part in label.split(separator) if part.strip()] for label in labels}
        compounds = [label for label in labels if len(parts[label]) > 1]
        if not compounds:
            continue
        alone = [label for label in compounds if all(part in labels for part in parts[label])]
        every = [part for label in labels for part in parts[label]]
        shared = len(set(every)) < len(every)
        plural = title == "tags" or (title == "labels" and len(set(every)) <= len(labels))
        if 2 * len(alone) >= len(compounds) or (shared and (plural or separator in "|;")):
            return (alone or compounds)[0]
    return None
