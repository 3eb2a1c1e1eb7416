"""Judges the files among the images that gave nothing: would labels be lost, or test images be trained on?"""

import functools
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence

from logitcache.data import splits, tags
from logitcache.data.doubts import Doubt
from logitcache.data.layouts import folder_tree
from logitcache.data.layouts.label_files import LabelFile, Unused
from logitcache.data.listing import Listing
from logitcache.data.source import is_sample
from logitcache.data.tables.column_titles import LABEL_TITLES, plain_title
from logitcache.data.tables.table_files import Table

_SEARCHED_BYTES = 1 << 20
_OF_LABELS = re.compile(r"label|anno|ground.?truth|metadata|target", re.IGNORECASE)
_LIKE_A_SPLIT = re.compile(r"train|val|test|dev", re.IGNORECASE)
_SHEETS = (".csv", ".tsv", ".jsonl", ".xls", ".xlsx", ".ods")
_WAY_OUT = "Give a list with the columns path, label and split, or set label_column=folder to go by the folders alone."


class Judge:
    def __init__(self, parts: Mapping[str, Sequence[Listing]], named: set[str], *, trains_on_the_rest: bool) -> None:
        """`named` holds the splits that have folders or archives of their own."""
        self.parts = parts
        self.named = named
        self.is_split_whole = len(parts) > 1 and not trains_on_the_rest

    def doubts(self, unused: Sequence[Unused], *, of_labels: bool) -> Iterator[Doubt]:
        for each in unused:
            words = _Words(each.file)
            if self._may_hold_splits(each.file, words):
                yield Doubt(f"{each.file.path} may define a split, but {each.reason} {_WAY_OUT}")
            elif of_labels and self._may_hold_labels(each, words):
                yield Doubt(f"{each.file.path} may hold labels, but {each.reason} {_WAY_OUT}")

    @functools.cached_property
    def training_lacks_labels(self) -> bool:
        """Folders such as photos/, or part_1/ and part_2/, are only taken for classes for want of better."""
        listings = self.parts.get(splits.TRAIN, ())
        classes = {name for listing in listings for name in tags.classes_in(listing.labels)}
        return not classes or not (any(each.labelled_by for each in listings) or folder_tree.are_classes(classes))

    def _may_hold_splits(self, file: LabelFile, words: "_Words") -> bool:
        if self.is_split_whole or file.split in self.named:
            return False
        if _is_named_for_splits(file):
            return True
        if words.splits.isdisjoint(splits.HELD_OUT):
            return False
        return (_is_sheet(file) and splits.TRAIN in words.splits) or words.name_samples(self._stems)

    def _may_hold_labels(self, unused: Unused, words: "_Words") -> bool:
        file, table = unused.file, unused.table
        is_titled = table is not None and any(plain_title(column.title) in LABEL_TITLES for column in table.columns)
        if table is not None and not (len(table.columns) > 1 and (is_titled or _has_classes(table))):
            return False
        is_named = bool(_OF_LABELS.search(file.name))
        if self._lack_labels(file):
            is_likely = is_named or is_titled or _is_sheet(file) or _is_named_for_splits(file)
            return (is_likely and (table is None or _has_classes(table))) or words.name_samples(self._stems)
        has_table = any(listing.labelled_by for part in self.parts.values() for listing in part)
        if table is None and is_named and not has_table and words.name_samples(self._stems):
            return True  # it may contradict the folders
        return bool(self._unlabelled) and words.name_some_of(self._unlabelled)

    def _lack_labels(self, file: LabelFile) -> bool:
        """Whether the training images do, or those of the split that the file is named for or lies in."""
        own = {splits.split_of(name) for name in file.path.split("/")}
        held_out = (self.parts[split] for split in splits.HELD_OUT if split in own and split in self.parts)
        return self.training_lacks_labels or any(not any(any(each.labels) for each in part) for part in held_out)

    @functools.cached_property
    def _stems(self) -> set[str]:
        return {_stem(key) for part in self.parts.values() for listing in part for key in listing.keys}

    @functools.cached_property
    def _unlabelled(self) -> set[str]:
        listings = [listing for part in self.parts.values() for listing in part if None in listing.labels]
        return {_stem(key) for each in listings for key, label in zip(each.keys, each.labels) if label is None}


class _Words:
    """What can be seen in a text file that could not be understood, whatever its encoding and its shape."""

    def __init__(self, file: LabelFile) -> None:
        self.file = file

    @functools.cached_property
    def _all(self) -> set[str]:
        start = self.file.content()[:_SEARCHED_BYTES] if self.file.is_readable else b""
        return set(re.findall(r"[\w.-]+", start.replace(b"\0", b"").decode(errors="replace")))

    @functools.cached_property
    def splits(self) -> set[str | None]:
        likely = filter(_LIKE_A_SPLIT.search, self._all)
        return {splits.plain_split(word.removeprefix("is_")) for word in likely}

    def name_samples(self, stems: set[str]) -> bool:
        """By file names, even those of other images, or by ids."""
        return sum(map(is_sample, self._all)) > 1 or self.name_some_of(stems)

    def name_some_of(self, stems: set[str]) -> bool:
        """One word may be an id by chance, and so may any number of numbers."""
        named = {_stem(word) if is_sample(word) else word for word in self._all if not word.isdecimal()}
        return len(named & stems) > 1


def _stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0]


def _is_named_for_splits(file: LabelFile) -> bool:
    """Oxford Flowers has setid.mat, and UCF101 has testlist01.txt."""
    stem = posixpath.splitext(file.name)[0]
    return (stem == "setid" or splits.mentions_split(stem)) and not file.is_of_a_run


def _is_sheet(file: LabelFile) -> bool:
    return file.name.lower().endswith(_SHEETS) and not file.is_of_a_run


def _has_classes(table: Table) -> bool:
    """Whether some column repeats its values, which a list of the classes' names does not, or hides more inside."""
    columns = ([value for value in column.values if value is not None] for column in table.columns)
    return any(
        len(set(map(str, values))) < len(values) or any(isinstance(value, dict | list) for value in values[:1])
        for values in columns
    )
