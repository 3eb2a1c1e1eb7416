"""Labels from one column of 0 and 1 for each class."""

from collections.abc import Sequence

from logitcache.data import tags
from logitcache.data.class_names import canonical
from logitcache.data.tables.cells import Labels, truth
from logitcache.data.tables.table_files import Column, Table
from logitcache.data.tags import Tags
from logitcache.errors import ConfigError, some

_MINUS_ONE = (-1, "-1", "-1.0")


def titles(columns: Sequence[Column]) -> str:
    return some([f"'{column.title}'" for column in columns], 12)


def among(columns: Sequence[Column]) -> list[Column]:
    """The columns of 0 and 1, if there are several."""
    flags = [c for c in columns if all(value is None or truth(value) is not None for value in c.values)]
    return flags if len(flags) > 1 else []


def among_signed(table: Table, columns: Sequence[Column]) -> list[Column]:
    """The same, where -1 may stand for 0 as in CelebA. Beside 0 it means something else, such as "uncertain".

    A column that is nearly such a one stops the command, or its class would be lost unseen.
    """
    odd_rows = {column: _odd_rows(column) for column in columns}
    flags = [column for column in columns if not odd_rows[column]]
    for column, rows in odd_rows.items() if len(flags) > 1 else ():
        if rows and 4 * len(rows) <= sum(value is not None for value in column.values):
            raise ConfigError(
                f"{table.where(rows[0])}: '{column.title}' is {column.values[rows[0]]}, and mostly 0 or 1 elsewhere. "
                "Correct that, or remove the column if it is no tag."
            )
    signed = [column for column in flags if any(value in _MINUS_ONE for value in column.values)]
    if len(flags) > 1 and signed and any(truth(value) is False for column in flags for value in column.values):
        raise ConfigError(f"{table.name} has -1 beside 0 and 1 in {titles(signed)}. Replace each -1 with 0 or 1.")
    return flags if len(flags) > 1 else []


def require_flags(table: Table, flags: Sequence[Column]) -> None:
    """Rows may have been added since the columns were chosen."""
    for column in flags:
        if rows := _odd_rows(column):
            cell = column.values[rows[0]]
            raise ConfigError(f"{table.where(rows[0])}: '{column.title}' is {cell}. Write 0 or 1 there.")


def _odd_rows(column: Column) -> list[int]:
    return [n for n, v in enumerate(column.values) if not (v is None or v in _MINUS_ONE or truth(v) is not None)]


def marked(table: Table, flags: Sequence[Column]) -> list[list[str]]:
    """The titles that each row marks. An empty cell is 0."""
    return [[column.title for column in flags if truth(column.values[row])] for row in range(table.length)]


def one_label_each(table: Table, flags: Sequence[Column], rows: list[list[str]]) -> Labels:
    """A row of zeros has no label."""
    if several := [row for row, hot in enumerate(rows) if len(hot) > 1]:
        finding = f"{table.where(several[0])} marks {some(rows[several[0]])} at once."
        raise tags.second_labels(finding, len(several), table.length, separator=None)
    order = [column.title for column in flags]
    return Labels([hot[0] if hot else None for hot in rows], f"the one-hot columns {titles(flags)}", order)


def tags_in(table: Table, flags: Sequence[Column]) -> Labels:
    """A row of zeros has none of the tags, and a row of empty cells is unlabelled."""
    is_empty = [all(column.values[row] is None for column in flags) for row in range(table.length)]
    # A table that marks only what is there has no zeros at all.
    has_zeros = any(value is not None and not truth(value) for column in flags for value in column.values)
    values = [None if empty and has_zeros else Tags.of(hot) for hot, empty in zip(marked(table, flags), is_empty)]
    return Labels(values, f"the several-hot columns {titles(flags)}", [column.title for column in flags])


def _key(name: str) -> str:
    return canonical(name).casefold()


def beside_list(table: Table, flags: Sequence[Column], listed: Labels) -> Labels | None:
    """The labels that a column of tags and the columns named after those tags agree on. None if none is so named."""
    classes = {_key(name) for name in tags.classes_in(listed.values)}
    if not any(_key(column.title) in classes for column in flags):
        return None
    flags = [c for c in flags if _key(c.title) in classes or not any(map(truth, c.values))]
    covered = {_key(column.title) for column in flags}
    hot = tags_in(table, flags)
    for row, (own, other) in enumerate(zip(listed.values, hot.values)):
        if set(map(_key, tags.names_of(own))) & covered != set(map(_key, tags.names_of(other))):
            raise ConfigError(
                f"{table.where(row)} has the tags {own or '[]'} in {listed.origin}, but marks {other or '[]'} in "
                f"{hot.origin}. Correct it, or name the column of tags with label_column."
            )
    values = [own or other for own, other in zip(listed.values, hot.values)]
    return Labels(values, listed.origin, hot.class_order if classes <= covered else listed.class_order)
