"""What the cells of one column say: one label each, or tags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from logitcache.config.data import DataConfig, KnownTags
from logitcache.data import decisions, tags
from logitcache.data.class_names import canonical
from logitcache.data.doubts import Doubt
from logitcache.data.source import Notes
from logitcache.data.tables.column_titles import plain_title
from logitcache.data.tables.table_files import Column, Table
from logitcache.data.tags import Label, Tags
from logitcache.errors import ConfigError

CLASS_AND_BOXES = re.compile(r"(?=\S*[^\W\d])(\S+)( \d+){4}( \1( \d+){4})*")
_FRACTION = re.compile(r"-?0\.0*[1-9]\d*")
_TRUTH = {"false": False, "no": False, "true": True, "yes": True}


@dataclass(frozen=True)
class Labels:
    values: Sequence[Label]
    origin: str = ""  # such as "the column 'label'"; empty if the table has no labels
    class_order: list[str] | None = None


def text_of(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def truth(value: Any) -> bool | None:
    """None for a value that is neither a yes nor a no."""
    try:
        return {0.0: False, 1.0: True}.get(float(value))
    except (TypeError, ValueError):
        return _TRUTH.get(str(value).lower()) if isinstance(value, str) else None


def name_in(column: Column, value: Any) -> str | None:
    if value is None or value != value or value == "" or (value == -1 and not isinstance(value, str)):
        return None
    if column.class_names and isinstance(value, int | float) and value in range(len(column.class_names)):
        return column.class_names[int(value)]
    return text_of(value).strip() or None


def one_label_each(table: Table, column: Column, settings: DataConfig) -> Labels:
    """Raises SeveralLabels for a column that plainly holds tags."""
    cells, as_lists = _read(table, column)
    for row, names in enumerate(cells):
        if names and len(names) > 1:
            raise tags.SeveralLabels(f"{table.where(row)} has several labels in '{column.title}'.")
    labels = [names[0] if names else None for names in cells]
    distinct = {label: row for row, label in reversed(list(enumerate(labels))) if label}
    may_be_split = not as_lists and not column.class_names and settings.task is None
    is_decided = decisions.stored().get(_separator_of(column)) == "none"
    if may_be_split and not is_decided and (found := tags.find_split(distinct, plain_title(column.title))):
        where = f"{table.where(distinct[found.example])}: '{found.example}'"
        if found.certain:
            raise tags.SeveralLabels(f"{where} is several labels.", found.separator)
        raise ConfigError(f"{where} may be one name or several labels. {tags.ASK}")
    if distinct:
        decisions.note(_separator_of(column), "none")
    return Labels(labels, f"the column '{column.title}'", column.class_names)


def tags_in(table: Table, column: Column, settings: DataConfig, notes: Notes, repeated: bool) -> Labels:
    """`repeated` says whether some image has several rows."""
    cells, as_lists = _read(table, column)
    origin = f"the column '{column.title}'"
    earlier = decisions.stored().get(_separator_of(column))
    if (earlier or not as_lists) and not column.class_names:
        distinct = dict.fromkeys(names[0] for names in cells if names)
        known = set(map(canonical, settings.classes)) if isinstance(settings, KnownTags) else set()
        separator = (
            settings.label_separator
            or tags.separator_by(known, distinct)
            or earlier
            or tags.separator_for(distinct, plain_title(column.title), repeated)
        )
        if distinct:
            decisions.note(_separator_of(column), separator)
        cells = [names and [tag for name in names for tag in tags.split(name, separator)] for names in cells]
        if separator != "none":
            notes.facts.append(f"The cells of {origin} are split into tags at each {separator} (label_separator).")
    distinct_tags = {names: Tags.of(names) for names in {tuple(names) for names in cells if names is not None}}
    return Labels(
        [None if names is None else distinct_tags[tuple(names)] for names in cells], origin, column.class_names
    )


def with_empty_cells(table: Table, column: Column, labels: Labels, settings: DataConfig, notes: Notes) -> Labels:
    """No tags, joined into a text, give an empty cell. But so does an image that nobody has labelled."""
    may_be_tags = settings.lists_tags or (settings.task is None and plain_title(column.title) == "tags")
    if not may_be_tags or table.is_report or any(isinstance(value, list | tuple) for value in column.values):
        return labels
    rows = [row for row, label in enumerate(labels.values) if label is None and column.values[row] != -1]
    if not rows:
        return labels
    question = f"empty cells in {column.title}"
    meaning = decisions.stored().get(question) or settings.empty_tags
    if settings.empty_tags not in (None, meaning):
        raise ConfigError(f"The cache reads {table.name} with empty_tags={meaning}. To read it anew, set label_column.")
    if meaning is None and Tags(()) in labels.values:  # the table has its own way to say "none"
        meaning = "unlabelled"
    if meaning is None:
        if len(rows) < table.length:
            notes.warnings.append(
                Doubt(
                    f"{table.where(rows[0])}: '{column.title}' is empty, in {len(rows):,} of {table.length:,} rows. If "
                    "those images have none of the tags, --set empty_tags=negative; if nobody has labelled them, "
                    "empty_tags=unlabelled."
                )
            )
        return labels
    if meaning == "negative" and not settings.lists_tags:
        raise tags.SeveralLabels(f"{table.where(rows[0])} has none of the tags.")
    decisions.note(question, meaning)
    notes.facts.append(f"Images with an empty cell in {labels.origin} count as {meaning} (empty_tags).")
    empty = set(rows) if meaning == "negative" else set()
    return replace(labels, values=[Tags(()) if row in empty else label for row, label in enumerate(labels.values)])


def _separator_of(column: Column) -> str:
    return f"separator in {column.title}"


def _read(table: Table, column: Column) -> tuple[list[list[str] | None], bool]:
    """Each cell's names, or None for an empty one; and whether the column is written as lists or vectors."""
    values = column.values
    texts = {value for value in values if isinstance(value, str) and value.strip()}
    listed = {text for text in texts if tags.is_list(text.strip())}  # as pandas writes lists
    if bool(texts) and decisions.settle(f"lists in {column.title}", listed == texts):
        parsed = {text: tags.parse_list(text.strip()) for text in listed}
        values = [parsed.get(value, value) if isinstance(value, str) else value for value in values]
    lists = [value for value in values if isinstance(value, list | tuple)]
    lengths = set(map(len, lists))
    vectors = len(lengths) == 1 and max(lengths) > 1 and all(_is_bit(part) for value in lists for part in value)
    if lists and decisions.settle(f"vectors in {column.title}", vectors) != vectors:
        if not vectors:
            raise ConfigError(f"'{column.title}' of {table.name} held vectors of 0 and 1. Give each row one as long.")
        vectors = False
    # As in ImageNet's LOC_*.csv.
    boxes = bool(texts) and decisions.once(
        f"boxes in {column.title}", lambda: all(CLASS_AND_BOXES.fullmatch(text.strip()) for text in texts)
    )
    cells: list[list[str] | None] = []
    as_lists = bool(lists)
    for row, value in enumerate(values):
        if isinstance(value, list | tuple):
            parts = [n for n, part in enumerate(value) if truth(part)] if vectors else value
            names = list(dict.fromkeys(name for part in parts if (name := name_in(column, part))))
            if len(parts) > 1 and any(_FRACTION.fullmatch(name) for name in names):
                raise ConfigError(f"{table.where(row)}: '{column.title}' holds scores. Give classes, or only 0 and 1.")
            cells.append(names)
        elif (name := name_in(column, value)) is None:
            cells.append(None)
        elif ("\n" in name or "\r" in name) and not table.is_report:
            raise ConfigError(f"{table.where(row)}: a label runs over several lines. Look for an unclosed quote.")
        elif tags.is_list(name) and not re.fullmatch(r"\[\w+\]", name):  # which is a name, like [UNK]
            cells.append(tags.parse_list(name))
            as_lists = as_lists or name != "[]"
        else:
            cells.append([name.partition(" ")[0] if boxes and CLASS_AND_BOXES.fullmatch(name) else name])
    return cells, as_lists


def _is_bit(value: Any) -> bool:
    return truth(value) is not None and str(value).lower() not in ("yes", "no")
