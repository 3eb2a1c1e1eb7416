"""Labels and splits from tables that lie among the images: metadata.csv, val_annotations.txt, train.txt, ..."""

import functools
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from logitcache.config.data import DataConfig
from logitcache.data import decisions, splits, tags
from logitcache.data.class_names import canonical
from logitcache.data.listing import Root
from logitcache.data.source import Contents, Entry, Notes
from logitcache.data.tables import label_columns, table_files
from logitcache.data.tables.row_matching import Finder
from logitcache.data.tags import Label
from logitcache.errors import ConfigError, some

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
MOST_IN_A_FOLDER = 64  # more are notes on single images
_NO_LABELS = re.compile(
    r".*(submission|prediction|suspects|readme|licen[cs]e|synset|_boxes).*|(classes|class_?names|words|wnids)\.txt",
    re.IGNORECASE,
)
_PART = re.compile(r"(.*[-_ ])?(images?|imgs?|part|batch|chunk|shard|folder)[-_ ]?\d+", re.IGNORECASE)
_FLAGS_BY_ID = "train_test_split.txt"  # as in CUB-200 and NABirds: an id of images.txt, and 1 for training
_UNREAD_TABLES = (".mat", ".npy", ".pkl", ".pickle", ".xls", ".xlsx")
_HOLD_OUT = "Give a list with the columns path, label and split to hold images out."
_ANEW = "To read the data anew, set label_column."
_WAY_OUT = "Give one list as the data, or set label_column=folder to go by the folders alone."


@dataclass(frozen=True)
class LabelFile:
    root: Root
    contents: Contents  # whose `other_files` has it
    entry: Entry

    @property
    def path(self) -> str:
        return self.root.prefix + self.entry.key

    @property
    def is_metadata(self) -> bool:
        return posixpath.basename(self.entry.key) in METADATA

    @property
    def split(self) -> str | None:
        return splits.split_of(posixpath.splitext(posixpath.basename(self.entry.key))[0])

    def was_used(self) -> bool:
        with decisions.about(self.path):
            return "used" in decisions.stored()

    def read(self) -> table_files.Table:
        (data,) = self.root.read([self.entry.key], [(self.entry.offset, self.entry.size)])
        return table_files.parse(data or b"", posixpath.join(self.root.name, self.entry.key))


def among(root: Root, contents: Contents) -> Iterator[LabelFile]:
    """The files that could be tables of labels."""
    found = [f for f in contents.other_files if f.key.lower().endswith((*table_files.EXTENSIONS, "metadata.parquet"))]
    if not found:
        return
    images = {key.rpartition(".")[0] for key in contents.keys} | set(contents.keys)
    found = [entry for entry in found if entry.key.rpartition(".")[0] not in images]
    crowd = Counter(posixpath.dirname(entry.key) for entry in found)
    for entry in found:
        file = LabelFile(root, contents, entry)
        few = crowd[posixpath.dirname(entry.key)] <= MOST_IN_A_FOLDER
        if file.is_metadata or (few and not _NO_LABELS.fullmatch(posixpath.basename(entry.key))):
            yield file


def warn_of_unread_splits(trees: Sequence[Contents], notes: Notes) -> None:
    """Stanford Dogs has train_list.mat, and Oxford Flowers has setid.mat."""
    paths = [file.key for contents in trees for file in contents.other_files if file.key.endswith(_UNREAD_TABLES)]
    names = [posixpath.basename(path) for path in paths]
    if found := [name for name in names if name == "setid.mat" or splits.mentions_split(name)]:
        notes.warnings.append(
            f"{some(sorted(found), 3)} may define a split, but files of that format are not read. {_HOLD_OUT}"
        )


class Annotator:
    """Applies label files to the images of one or more trees, whose folders have been read already."""

    def __init__(
        self, trees: Sequence[tuple[Root, Contents]], settings: DataConfig, notes: Notes, earlier: Collection[str]
    ) -> None:
        """`earlier` holds the folders that were there when the layout was decided."""
        self.earlier = earlier
        self.trees = trees
        self.settings = settings
        self.wanted = settings.label_column
        self.notes = notes
        self._labels: dict[int, tuple[Label, str]] = {}  # by image: the label and the file that gave it
        self._splits: dict[int, tuple[str, str]] = {}
        self._ids: dict[str, int] = {}  # the image for each id of a table that numbers the paths
        self._described: list[LabelFile] = []  # metadata files, which name all the images below them

    def apply(self, files: Sequence[LabelFile]) -> None:
        for file in sorted(files, key=lambda file: (not file.was_used(), file.split == splits.TRAINVAL, file.path)):
            with decisions.about(file.path):
                if is_used := self._apply(file):
                    decisions.note("used", True)
            if is_used:
                file.contents.other_files.remove(file.entry)
            elif splits.mentions_split(posixpath.basename(file.path)) and not self._split_by_folders:
                self.notes.warnings.append(
                    f"{file.path} may define a split, but it does not name the images, so it is not used. {_HOLD_OUT}"
                )
        if origins := sorted({origin for _, origin in self._splits.values()}):
            self.notes.facts.append(f"Splits are read from {some(origins)}.")
        if self._labels or self._splits:
            self._write()

    @functools.cached_property
    def _images(self) -> list[tuple[Root, Contents, int]]:
        return [(root, contents, n) for root, contents in self.trees for n in range(len(contents.keys))]

    @functools.cached_property
    def _finder(self) -> Finder:
        return Finder([root.prefix + contents.keys[n] for root, contents, n in self._images])

    @functools.cached_property
    def _split_by_folders(self) -> bool:
        return any(split in splits.HELD_OUT for _, contents in self.trees for split in set(contents.splits))

    @functools.cached_property
    def _known(self) -> set[str]:
        return {canonical(name) for _, contents in self.trees for name in tags.classes_in(contents.labels)}

    @functools.cached_property
    def _folders_are_classes(self) -> bool:
        return len(self._known) > 1 and not all(map(_PART.fullmatch, self._known))

    def _apply(self, file: LabelFile) -> bool:
        """Returns whether the file is a table of these images."""
        try:
            table = file.read()
        except ConfigError as error:
            if file.is_metadata:
                raise
            if file.path.lower().endswith((".csv", ".tsv")) or (file.split and file.path.endswith(".txt")):
                self.notes.warnings.append(f"{error} That file is not used.")
            return False
        if posixpath.basename(file.path) == _FLAGS_BY_ID and self._apply_flags(file, table):
            return True
        images = table.path_column()
        by_id = images is None
        if by_id and (table.length > 1 or file.is_metadata):
            images = self._finder.id_column(table)
        if images is None:
            return False
        try:
            found = self._finder.find_all(table, images, file.split, posixpath.dirname(file.path))
        except ConfigError as error:
            if file.split or label_columns.find_splits(table, None)[0] or not self._is_optional(file):
                raise
            self.notes.warnings.append(f"{file.path} is not used: {error}")
            return False
        rows = {row: number for row, number in enumerate(found) if number is not None}
        # A short table of numbers, such as one of class names, matches images called 0.jpg and 1.jpg by chance.
        is_new = "used" not in decisions.stored()
        by_chance = is_new and by_id and not file.split and str(images.values[0]).isdecimal() and self._is_sparse(rows)
        if not rows and not by_id and not self._folders_are_classes:
            self.notes.warnings.append(
                f"{file.path} is not used: its paths, such as {images.values[0]}, fit none of the images, such as "
                f"{some(self._finder.keys[:1])}. Correct its folders, or keep only the files' names."
            )
        if not rows or by_chance:
            return False
        split_column, row_splits = label_columns.find_splits(table.without(images), self.wanted)
        if is_new and self._would_change(rows.values(), gives_splits=bool(split_column or file.split)):
            self.notes.warnings.append(f"{file.path} is not used: the cache reads those images without it. {_ANEW}")
            return False
        if len(rows) < table.length:
            absent = [str(value) for value, number in zip(images.values, found) if number is None]
            self.notes.warnings.append(f"{len(absent):,} image(s) of {file.path} are not there: {some(absent, 3)}.")
        if len(table.columns) == 2 and images is table.columns[1]:
            self._ids |= {str(table.columns[0].values[row]): number for row, number in rows.items()}
        for row, number in rows.items():
            if split := row_splits[row] or file.split:
                self._set_split(number, split, file)
        self._read_labels(file, table.without(images).without(split_column), rows)
        if file.is_metadata:
            self._described.append(file)
            for number in rows.values():
                _, contents, n = self._images[number]
                self._labels.setdefault(number, (contents.labels[n], file.path))
        return True

    def _would_change(self, numbers: Collection[int], gives_splits: bool) -> bool:
        """Whether a table that has been added names images whose label or split was decided without it."""
        if not self.earlier:
            return False
        for number in numbers:
            _, contents, n = self._images[number]
            has_label = contents.labels[n] or self._labels.get(number, (None,))[0]
            is_earlier = posixpath.dirname(self._finder.keys[number]) in self.earlier
            if is_earlier and (has_label or (gives_splits and contents.splits[n] not in splits.HELD_OUT)):
                return True
        return False

    def _is_optional(self, file: LabelFile) -> bool:
        """Class folders need no table, so doubt about one beside them stops nothing."""
        return self._folders_are_classes and not file.is_metadata and not self.wanted

    def _apply_flags(self, file: LabelFile, table: table_files.Table) -> bool:
        pairs = list(zip(*(column.values for column in table.columns)))
        if len(table.columns) != 2 or not all(name in self._ids and flag in ("0", "1") for name, flag in pairs):
            return False
        for name, flag in pairs:
            self._set_split(self._ids[name], splits.TRAIN if flag == "1" else splits.TEST, file)
        return True

    def _is_sparse(self, rows: dict[int, int]) -> bool:
        folders = {posixpath.dirname(self._finder.keys[number]) for number in rows.values()}
        return 2 * len(rows) < sum(posixpath.dirname(key) in folders for key in self._finder.keys)

    def _set_split(self, number: int, split: str, file: LabelFile) -> None:
        if split == splits.TRAINVAL:
            self._splits.setdefault(number, (splits.TRAIN, file.path))
            return
        earlier, origin = self._splits.setdefault(number, (split, file.path))
        if earlier != split and splits.TRAIN in (earlier, split):
            key = self._finder.keys[number]
            raise ConfigError(f"{key} is for {earlier} in {origin}, and for {split} in {file.path}. {_WAY_OUT}")

    def _read_labels(self, file: LabelFile, table: table_files.Table, rows: dict[int, int]) -> None:
        before = {row: self._images[number][1].labels[self._images[number][2]] for row, number in rows.items()}
        # A folder that one split's list fills, such as val_256, is that split's home and no class.
        is_home = file.split and len(set(before.values())) == 1 and not self._is_sparse(rows)
        by_folder = any(before.values())
        named = any(self.wanted in (column.title, str(column.number)) for column in table.columns)
        gives_labels = decisions.stored().get("gives labels")
        if gives_labels is False or (self.wanted and not named and not file.is_metadata):
            return
        guess = not by_folder or not self._folders_are_classes or bool(is_home)
        guess = guess or self.settings.lists_tags
        repeated = len(set(rows.values())) < len(rows)
        try:
            labels = label_columns.find_labels(
                table, self.settings, self.notes, known=self._known, guess=guess, repeated=repeated
            )
        except ConfigError as error:
            if gives_labels or not by_folder or not self._is_optional(file):
                raise
            decisions.note("gives labels", False)
            self.notes.warnings.append(f"The classes are the folders', not those of {file.path}: {error}")
            return
        if not labels.origin:
            return
        pairs = {(before[row], labels.values[row]) for row in rows if labels.values[row]}
        divides_home = is_home and len(pairs) > 1
        has_tags = self.settings.lists_tags and (repeated or any(len(tags.names_of(own)) > 1 for _, own in pairs))
        is_plain = not by_folder or named or divides_home or has_tags
        if not decisions.once("gives labels", lambda: bool(is_plain or self._overrules_folders(file, pairs))):
            return
        self._set_labels(file, [(number, labels.values[row]) for row, number in rows.items()])
        for _, contents in self.trees:
            contents.labelled_by = contents.labelled_by or f"{labels.origin} of {file.path}"
            contents.class_order = contents.class_order or labels.class_order

    def _set_labels(self, file: LabelFile, rows: list[tuple[int, Label]]) -> None:
        """In multi-label data an image has the tags of all its rows."""
        own: dict[int, Label] = {}
        conflicts: dict[int, str] = {}
        for number, label in rows:
            earlier = own.setdefault(number, label)
            if self.settings.lists_tags:
                own[number] = tags.united(earlier, label)
            elif not tags.same(earlier, label):
                conflicts[number] = f"{self._finder.keys[number]} is both '{earlier}' and '{label}' in {file.path}."
        if conflicts:
            raise tags.second_labels(next(iter(conflicts.values())), len(conflicts), len(own), separator="none")
        for number, label in own.items():
            earlier, origin = self._labels.setdefault(number, (label, file.path))
            if not tags.same(earlier, label):
                key = self._finder.keys[number]
                raise ConfigError(f"{key} is '{earlier}' in {origin}, and '{label}' in {file.path}. {_WAY_OUT}")

    def _overrules_folders(self, file: LabelFile, pairs: set[tuple[Label, Label]]) -> bool:
        """`pairs` holds each image's class by its folder and by the table."""
        folders = {canonical(str(folder or "")) for folder, _ in pairs}
        stated = {canonical(str(label or "")) for _, label in pairs}
        if file.is_metadata or not self._folders_are_classes:
            return True
        if len(pairs) == len(folders) == len(stated):  # the same classes under other names
            return False
        if folders & stated:
            self.notes.warnings.append(
                f"{file.path} and the folders disagree on some labels. The folders count, unless label_column is set."
            )
            return False
        raise ConfigError(
            f"The folders give the classes {some(sorted(folders), 3)}, and {file.path} "
            f"gives {some(sorted(stated), 3)}. Set label_column to the title of its column, or to `folder`."
        )

    def _write(self) -> None:
        listed_training = any(split == splits.TRAIN for split, _ in self._splits.values())
        described = tuple(posixpath.join(posixpath.dirname(file.path), "") for file in self._described)
        for number, (_, contents, n) in enumerate(self._images):
            if number in self._labels:
                contents.labels[n] = self._labels[number][0]
            elif self._finder.keys[number].startswith(described):
                contents.splits[n] = splits.LEFT_OUT
            if contents.splits[n] in (None, splits.TRAIN) and number in self._splits:
                contents.splits[n] = self._splits[number][0]
            elif contents.splits[n] is None and self._splits:
                contents.splits[n] = splits.LEFT_OUT if listed_training else splits.TRAIN
