"""Decides which columns of a table hold the labels and the split."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from logitcache.config.data import BY_FOLDER, DataConfig
from logitcache.data import splits, tags
from logitcache.data.class_names import canonical
from logitcache.data.doubts import DoubtIfUnlabelled
from logitcache.data.source import Contents, Entry, Notes, is_sample
from logitcache.data.tables import cells, hot_columns
from logitcache.data.tables.cells import Labels, name_in, truth
from logitcache.data.tables.column_titles import LABEL_TITLES, plain_title
from logitcache.data.tables.hot_columns import titles
from logitcache.data.tables.table_files import Column, Table
from logitcache.errors import ConfigError, some

SPLITS = "splits"  # the question of which column names them
_SPLIT_TITLES = ("split", "subset", "partition")
_FLAG_TITLE = re.compile(r"is(valid|val|validation|test|train|training)(ima?ge?)?")
_BOOKKEEPING = re.compile(r"|(image|img|row|file|sample)?(id|idx|index|number)|unnamed\d*|indexlevel\d+|k?fold")
_NEVER_LABELS = re.compile(
    r"key|no|(original)?(width|height)|.*(url|path|filename)|caption|text|txt|description|prompt|size|bytes|md5|sha\d*"
    r"|hash|date|time(stamp)?|licen[cs]e|notes?|comments?|remarks?|status|errormessage|exif"
)
_TRIED_CELLS = 1000
_LONGEST_NAME = 32  # an MD5 hash has as many letters
_NUMBER = re.compile(r"-?\d+([.,]\d+)?(e[-+]?\d+)?", re.IGNORECASE)


class NoLabelColumn(ConfigError):
    """The column that was asked for is not there, or no single one stands out."""


def add_rows(contents: Contents, entries: Sequence[Entry], table: Table, settings: DataConfig) -> None:
    """Adds one image for each row of a table, which no longer has its column of images."""
    column, row_splits = find_splits(table, settings.label_column)
    repeated = settings.lists_tags and len({entry.key for entry in entries}) < len(entries)
    labels = find_labels(table.without(column), settings, contents.notes, repeated=repeated)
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


def find_splits(table: Table, wanted: str | None) -> tuple[Column | None, list[str | None]]:
    """The column that names each row's split, if there is one, and those splits."""
    candidates = (column for column in table.columns if column.title != wanted and _holds_splits(table, column))
    chosen = table.decide(SPLITS, lambda: list(itertools.islice(candidates, 1)))
    if not chosen or chosen[0].title == wanted:
        return None, [None] * table.length
    return chosen[0], [split or splits.LEFT_OUT for split in _splits_in(chosen[0])]


def _splits_in(column: Column) -> list[str | None]:
    """None for a cell that names no split."""
    if flag := _FLAG_TITLE.fullmatch(plain_title(column.title)):
        marked = splits.split_of(flag[1])
        meanings = {True: marked, False: splits.TEST if marked == splits.TRAIN else splits.TRAIN, None: None}
        if any(by_flag := [meanings[truth(value)] for value in column.values]):
            return by_flag
    texts = [str(name_in(column, value)) for value in column.values]
    distinct = {cell: _split_in_cell(cell) for cell in set(texts)}
    return [distinct[cell] for cell in texts]


def _holds_splits(table: Table, column: Column) -> bool:
    title = plain_title(column.title)
    if title in LABEL_TITLES or not table.length:
        return False
    is_titled = title in _SPLIT_TITLES
    first = (str(name_in(column, value))[:40] for value in column.values[:: table.length // 20 + 1])
    is_flag = bool(_FLAG_TITLE.fullmatch(title))
    if not (is_titled or is_flag or any(map(splits.split_of, first))):
        return False
    found = Counter(_splits_in(column))
    mostly = len(found) > 2 and 2 * found[None] < table.length  # unlike the class `train` among other vehicles
    if None not in found or (splits.TRAIN in found and (is_titled or is_flag or mostly)):
        return True
    distinct = {str(name_in(column, value)) for value in column.values}
    if (title in ("split", "partition") or (is_titled and any(found))) and len(distinct) > 1:
        raise ConfigError(
            f"The column '{column.title}' of {table.name} holds {some(sorted(distinct))}, which do not say what is "
            "for training. Write train, validation or test there, or rename the column."
        )
    return False


def _split_in_cell(cell: str) -> str | None:
    split = splits.plain_split(re.sub("public|private", "", unicodedata.normalize("NFKC", cell), flags=re.IGNORECASE))
    return splits.TRAIN if split == splits.TRAINVAL else split


def find_labels(
    table: Table,
    settings: DataConfig,
    notes: Notes,
    *,
    known: Collection[str] = (),
    guess: bool = True,
    repeated: bool = False,
) -> Labels:
    """`known` holds canonical classes that a column may show itself by. Without `guess`, it needs a usual title.

    `repeated` says whether some image has several rows.
    """

    def read(column: Column) -> Labels:
        if settings.lists_tags:
            return cells.tags_in(table, column, settings, notes, repeated)
        return cells.one_label_each(table, column, settings)

    wanted, none = settings.label_column, Labels([None] * table.length)
    if wanted:
        named = [c for c in table.columns if wanted in (c.title, str(c.number))]
        named = named or [c for c in table.columns if plain_title(c.title) == plain_title(wanted)]
        if named:
            return cells.with_empty_cells(table, named[0], read(named[0]), settings, notes)
        if wanted == BY_FOLDER or not table.columns:
            return none
        raise NoLabelColumn(f"label_column is '{wanted}', and {table.name} has only {titles(table.columns)}.")
    columns = [column for column in table.columns if any(value is not None for value in column.values)]
    columns = [column for column in columns if not _BOOKKEEPING.fullmatch(plain_title(column.title))]
    chosen = table.decide("labels", lambda: _label_columns(table, columns, settings, notes, known, guess))
    if not chosen:
        return none
    if len(chosen) > 1:
        return _read_hot(table, chosen, columns, settings)
    labels = read(chosen[0])
    if settings.lists_tags and chosen[0] in _titled(table):
        flags = hot_columns.among([other for other in columns if other is not chosen[0]])
        if agreed := hot_columns.beside_list(table, flags, labels):
            return agreed
    return cells.with_empty_cells(table, chosen[0], labels, settings, notes)


def _label_columns(
    table: Table, columns: list[Column], settings: DataConfig, notes: Notes, known: Collection[str], guess: bool
) -> list[Column]:
    """One column of labels, several of 0 and 1, or none."""
    if titled := _titled(table):
        return [_only(table, titled)]
    if not guess:
        return []
    if table.has_header and (flags := (_several_hot if settings.lists_tags else _one_hot)(table, columns, settings)):
        return flags
    columns = [column for column in columns if not _NEVER_LABELS.fullmatch(plain_title(column.title))]
    if verified := [c for c in columns if known and {canonical(str(v)) for v in c.values} <= set(known)]:
        return [_only(table, verified)]
    if not table.has_header and len(columns) == 5 and all(map(_is_numeric, columns[1:])):
        columns = columns[:1]  # a class and its box
    if candidates := [column for column in columns if _could_be_classes(column) or _could_be_tags(column)]:
        # With no header, the other cells may be the rest of a label that holds the delimiter.
        return [_only(table, candidates, allow_equivalent=table.has_header)]
    if named := [column for column in columns if _could_be_names(column)]:
        notes.warnings.append(
            DoubtIfUnlabelled(
                f"{table.name} gives no labels, as the values of {titles(named)} hardly ever repeat. If they are "
                "classes, name the column with label_column."
            )
        )
    elif columns:
        notes.facts.append(
            f"{table.name} gives no labels: the values of the column {titles(columns)} look like row numbers, ids or "
            "measurements. If they are classes, name the column with label_column."
        )
    return []


def _titled(table: Table) -> list[Column]:
    """The columns that are declared as labels, by the best kind of evidence that any has."""
    for usual in (("label",), ("labels", "finelabel")):
        if found := [column for column in table.columns if plain_title(column.title) in usual]:
            return found
    declared = [column for column in table.columns if column.class_names]
    titled = [column for column in table.columns if plain_title(column.title) in LABEL_TITLES]
    return [column for column in declared if column in titled] or declared or titled


def _only(table: Table, columns: list[Column], *, allow_equivalent: bool = True) -> Column:
    """Columns that group the images alike, such as a class's number and its name, count as one."""
    if len(columns) == 1:
        return columns[0]
    texts = [[str(value) for value in column.values] for column in columns]
    if allow_equivalent and len(set(zip(*texts))) == min(len(set(each)) for each in texts) < table.length:
        return min(columns, key=_is_numeric)
    remedy = "" if table.has_header else ", or add a header with 'path' and 'label'"
    if table.has_header and hot_columns.among(columns):
        remedy = ", or take each column of 0 and 1 as a tag with --set task=multilabel"
    raise NoLabelColumn(
        f"{table.name} has several columns that could be the label: {titles(columns)}. Name one with "
        f"label_column{remedy}. If none is, give the images as --unlabelled."
    )


def _is_numeric(column: Column) -> bool:
    return all(_NUMBER.fullmatch(str(value)) for value in column.values if value is not None)


def _could_be_classes(column: Column) -> bool:
    values = [value for value in column.values if value is not None]
    if any(isinstance(value, dict | bytes) for value in values[:100]) or is_sample(str(values[0])):
        return False
    if isinstance(values[0], list):
        return all(isinstance(part, str | int) for value in values[:100] for part in value)
    if cells.CLASS_AND_BOXES.fullmatch(str(values[0]).strip()):
        return True
    distinct = {canonical(str(value)) for value in values}
    if _is_numeric(column):
        whole = all(text.removeprefix("-").isdecimal() for text in distinct)
        return whole and (len(values) < 3 or len(distinct) <= 0.9 * len(values))
    return len(values) < 8 or len(distinct) <= 0.9 * len(values)


def _could_be_names(column: Column) -> bool:
    """Short texts, unlike numbers, paths, hashes and captions."""
    values = [value for value in column.values[:_TRIED_CELLS] if value is not None]
    texts = [value for value in values if isinstance(value, str) and len(value) < _LONGEST_NAME]
    return 2 * sum(not is_sample(text) and not _NUMBER.fullmatch(text) for text in texts) > len(values)


def _could_be_tags(column: Column) -> bool:
    """Nearly every image may have its own set of tags, so the cells need not repeat as classes do."""
    texts = [value for value in column.values[:_TRIED_CELLS] if value is not None]
    if any(isinstance(value, list) for value in texts):
        return _could_be_classes(column)
    if not texts or not all(isinstance(value, str) for value in texts):
        return False
    if all(map(tags.is_list, texts)):
        return not any("." in part and _NUMBER.fullmatch(part) for part in tags.parse_list(texts[0]))
    found = tags.find_split(dict.fromkeys(texts), plain_title(column.title))
    return bool(found and found.certain and not found.example[0].isdigit())


def _one_hot(table: Table, columns: list[Column], settings: DataConfig) -> list[Column]:
    if not (flags := hot_columns.among(columns)):
        return []
    rows = hot_columns.marked(table, flags)
    others = [column for column in columns if column not in flags]
    if any(len(hot) != 1 for hot in rows) and any(map(_could_be_classes, others)):
        listed = any(len(hot) > 1 for hot in rows) and _listing_the_same(table, flags, others, settings)
        if not listed:
            return []  # attributes beside a label
    return flags


def _several_hot(table: Table, columns: list[Column], settings: DataConfig) -> list[Column]:
    if not (flags := hot_columns.among_signed(table, columns)):
        return []
    others = [column for column in columns if column not in flags]
    rivals = [column for column in others if _could_be_tags(column)]
    if rivals and not _listing_the_same(table, flags, others, settings):
        raise NoLabelColumn(
            f"{table.name} may have its tags in {titles(rivals)}, or in the columns {titles(flags)}. "
            "Name the column of tags with label_column, or remove it."
        )
    return flags


def _read_hot(table: Table, flags: list[Column], columns: list[Column], settings: DataConfig) -> Labels:
    hot_columns.require_flags(table, flags)
    if not settings.lists_tags:
        return hot_columns.one_label_each(table, flags, hot_columns.marked(table, flags))
    others = [column for column in columns if column not in flags]
    return _listing_the_same(table, flags, others, settings) or hot_columns.tags_in(table, flags)


def _listing_the_same(table: Table, flags: list[Column], others: list[Column], settings: DataConfig) -> Labels | None:
    """The labels, if one of the other columns lists the tags that the flags are named after."""
    for column in others:
        first = [str(value).casefold() for value in column.values[:_TRIED_CELLS] if value]
        names_a_flag = 2 * sum(any(flag.title.casefold() in text for flag in flags) for text in first) > len(first)
        if names_a_flag or column.class_names or _could_be_tags(column):
            listed = cells.tags_in(table, column, settings, Notes(), repeated=False)
            if agreed := hot_columns.beside_list(table, flags, listed):
                return agreed
    return None
