"""Labels and splits from tables that lie among the images: metadata.csv, val_annotations.txt, train.txt, ..."""

import posixpath
from collections.abc import Collection, Sequence

from logitcache.config.data import DataConfig
from logitcache.data import decisions, splits, tags
from logitcache.data.class_names import canonical
from logitcache.data.doubts import Doubt
from logitcache.data.layouts.annotations import Annotations
from logitcache.data.layouts.label_files import LabelFile, Unused
from logitcache.data.listing import Root
from logitcache.data.source import Contents, Notes, is_sample
from logitcache.data.tables import label_columns, table_files
from logitcache.data.tables.column_titles import LABEL_TITLES, is_about_guess, is_guess, plain_title
from logitcache.data.tables.table_files import Column, Table
from logitcache.data.tags import Label
from logitcache.errors import ConfigError, some

_IDS = "images.txt"
_FLAGS_BY_ID = "train_test_split.txt"  # as in CUB-200 and NABirds: an id of images.txt, and 1 for training
_PARTITION = "list_eval_partition."  # as in CelebA: an image, and the number of its split
_NUMBERED_SPLITS = {"0": splits.TRAIN, "1": splits.VALIDATION, "2": splits.TEST}
_ANEW = "To read the data anew, set label_column."
_WHICH = "Set label_column to the title of its column, or to `folder`."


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
        self.given = Annotations(trees)
        self._ids: dict[str, int] = {}  # the image for each id of a table that numbers the paths
        self._absent: list[tuple[LabelFile, list[str], int]] = []  # names that fit no image, and how many did
        self.unused: list[Unused] = []

    def apply(self, files: Sequence[LabelFile]) -> None:
        reports = []
        for file in _in_order(files):
            with decisions.about(file.path):
                table = self._read(file)
                if table and self._is_report(table):
                    reports.append((file, table))
                else:
                    self._record(file, is_used=table is not None and self._apply(file, table))
        for file, table in reports:
            with decisions.about(file.path):
                self._record(file, is_used=self._apply_report(file, table))
        self.notes.warnings += [self.given.about_absent(*each) for each in self._absent]
        self._name_split_files()
        gives_way = decisions.settle("a folder that is no class gives way", not self.earlier)
        if self.given.labels or self.given.splits:
            self.given.write(self.given.overruled() if gives_way else set())

    def hold_out(self, files: Sequence[LabelFile]) -> None:
        """For data whose labels are not wanted: marks only the validation and test images, and is never stopped."""
        for file in _in_order([file for file in files if _speaks_of_splits(file)]):
            with decisions.about(file.path):
                try:
                    table = self._read(file)
                    is_used = table is not None and not table.is_report and self._apply(file, table)
                except ConfigError as error:
                    self.unused.append(Unused(file, f"it cannot be used: {error}"))
                    is_used = False
                self._record(file, is_used=is_used)
        self.given.splits = {
            number: found for number, found in self.given.splits.items() if found[0] in splits.HELD_OUT
        }
        self._name_split_files()
        for number, (split, _) in self.given.splits.items():
            _, contents, n = self.given.images[number]
            if contents.splits[n] in (None, splits.TRAIN):
                contents.splits[n] = split

    def _name_split_files(self) -> None:
        if origins := sorted({origin for _, origin in self.given.splits.values()}):
            self.notes.facts.append(f"Splits are read from {some(origins)}.")

    def _read(self, file: LabelFile) -> Table | None:
        if not file.is_readable:
            self.unused.append(Unused(file, "files of that format are not read."))
            return None
        try:
            table = table_files.parse(file.content(), posixpath.join(file.root.name, file.entry.key))
        except ConfigError as error:
            if file.is_metadata or "used" in decisions.stored():
                raise
            self.unused.append(Unused(file, f"it cannot be read: {error}"))
            return None
        if file.name.startswith(_PARTITION) and decisions.settle("numbered splits", "used" not in decisions.stored()):
            for column in table.columns[1:]:
                column.values = [_NUMBERED_SPLITS.get(str(value), value) for value in column.values]
        return table

    def _record(self, file: LabelFile, *, is_used: bool) -> None:
        if is_used:
            decisions.note("used", True)
            file.contents.other_files.remove(file.entry)
        else:
            decisions.forget()

    def _is_report(self, table: Table) -> bool:
        """Whether it holds a model's answers, which are labels only for one who names their column."""
        if not table.is_report or is_guess(self.wanted or ""):
            return False
        return decisions.settle("is a report", "used" not in decisions.stored())

    def _apply_report(self, file: LabelFile, table: Table) -> bool:
        """Only what a person may have written beside the answers counts: labels, and a column of splits."""
        to_fill_in = any(plain_title(column.title) == "alternative" for column in table.columns)
        images = table.path_column() or table.columns[0]
        own = [c for c in table.columns if c is not images and any(c.values) and not is_about_guess(c.title)]
        split_column, row_splits = label_columns.find_splits(table.only(*own), self.wanted)
        labels = table.only(*(c for c in own if plain_title(c.title) in LABEL_TITLES or c.title == self.wanted))
        if not labels.columns and not split_column:
            if own:
                reason = "it has a model's answers, and no column titled label."
                self.unused.append(Unused(file, reason, table.only(images, *own)))
            return False
        rows = (self._match(file, table) or (images, {}))[1]
        filled = {row: number for row, number in rows.items() if any(column.values[row] for column in labels.columns)}
        if not to_fill_in:  # the other reports copy the labels, which may have been corrected since
            filled = {row: number for row, number in filled.items() if not self.given.label(number)}
        rows = rows if split_column else filled
        if not rows or self._comes_too_late(file, rows.values(), gives_splits=bool(split_column or file.split)):
            return False
        self.given.set_splits(file, rows, row_splits)
        if filled:
            self._read_labels(file, labels, filled)
        return True

    def _apply(self, file: LabelFile, table: Table) -> bool:
        """Returns whether the file is a table of these images."""
        if file.name == _FLAGS_BY_ID and self._apply_flags(file, table):
            return True
        if not (matched := self._match(file, table)):
            return False
        images, rows = matched
        if max(rows) == table.length - 2 and not is_sample(str(images.values[-1])):  # totals would sway the guesses
            place, table = table.columns.index(images), table.first_rows(table.length - 1)
            images = table.columns[place]
        split_column, row_splits = label_columns.find_splits(table.without(images), self.wanted)
        gives_splits = bool(split_column or file.split)
        if self._comes_too_late(file, rows.values(), gives_splits=gives_splits):
            return False
        if len(table.columns) == 2 and images is table.columns[1]:
            self._ids |= {str(table.columns[0].values[row]): number for row, number in rows.items()}
        self.given.set_splits(file, rows, row_splits)
        if not gives_splits and splits.mentions_split(file.name):
            self.unused.append(Unused(file, "no column of it says train, validation or test.", table.only(images)))
        self._read_labels(file, table.without(images).without(split_column), rows)
        self.given.named.update(rows.values())
        if absent := [str(value) for row, value in enumerate(images.values) if row not in rows]:
            self._absent.append((file, absent, len(rows)))
        if file.is_metadata:
            self.given.described.append(file)
            for number in rows.values():
                self.given.labels.setdefault(number, (self.given.own_label(number), file.path))
        return True

    def _match(self, file: LabelFile, table: Table) -> tuple[Column, dict[int, int]] | None:
        """The column that names the images, and the image of each row that has one."""
        images = table.path_column()
        by_id = images is None
        if by_id and (table.length > 1 or file.is_metadata or file.split):
            images = self.given.finder.id_column(table)
        if images is None:
            reason = (
                f"no column of it names the images, such as {self.given.example}." if table.length else "it is empty."
            )
            self.unused.append(Unused(file, reason, table))
            return None
        try:
            found = self.given.finder.find_all(table, images, file.split, posixpath.dirname(file.path))
        except ConfigError as error:
            if file.split or label_columns.find_splits(table, None)[0] or not self._is_optional(file):
                raise
            self.unused.append(Unused(file, f"it cannot be matched: {error}", table))
            return None
        rows = {row: number for row, number in enumerate(found) if number is not None}
        first = str(images.values[0])
        if not rows:
            reason = f"its paths, such as {first}, fit none of the images, such as {self.given.example}."
            self.unused.append(Unused(file, f"{reason} Correct its folders, or keep only the files' names.", table))
            return None
        # A short table of numbers, such as one of class names, matches images called 0.jpg and 1.jpg by chance.
        is_expected = "used" in decisions.stored() or (file.split and not file.is_of_a_run)
        if by_id and not is_expected and first.isdecimal() and self.given.is_sparse(rows):
            self.unused.append(Unused(file, "its numbers name so few images that they may do so by chance.", table))
            return None
        return images, rows

    def _comes_too_late(self, file: LabelFile, numbers: Collection[int], *, gives_splits: bool) -> bool:
        """Whether a table that has been added names images whose label or split was decided without it."""
        if not self.earlier or "used" in decisions.stored():
            return False
        for number in numbers:
            _, contents, n = self.given.images[number]
            is_earlier = posixpath.dirname(self.given.finder.keys[number]) in self.earlier
            if is_earlier and (
                self.given.label(number) or (gives_splits and contents.splits[n] not in splits.HELD_OUT)
            ):
                self.notes.warnings.append(f"{file.path} is not used: the cache reads those images without it. {_ANEW}")
                return True
        return False

    def _is_optional(self, file: LabelFile) -> bool:
        """Class folders need no table, so doubt about one beside them stops nothing."""
        return self.given.folders_are_classes and not file.is_metadata and not self.wanted

    def _apply_flags(self, file: LabelFile, table: Table) -> bool:
        pairs = list(zip(*(column.values for column in table.columns)))
        if len(table.columns) != 2 or not all(name in self._ids and flag in ("0", "1") for name, flag in pairs):
            return False
        for name, flag in pairs:
            self.given.set_split(self._ids[name], splits.TRAIN if flag == "1" else splits.TEST, file)
        return True

    def _read_labels(self, file: LabelFile, table: Table, rows: dict[int, int]) -> None:
        before = {row: self.given.own_label(number) for row, number in rows.items()}
        # A folder that one split's list fills, such as val_256, is that split's home and no class.
        is_home = file.split and len(set(before.values())) == 1 and not self.given.is_sparse(rows)
        by_folder = any(before.values())
        named = any(self.wanted in (column.title, str(column.number)) for column in table.columns)
        gives_labels = decisions.stored().get("gives labels")
        if gives_labels is False or (self.wanted and not named and not file.is_metadata):
            return
        guess = not by_folder or not self.given.folders_are_classes or bool(is_home)
        guess = guess or self.settings.lists_tags
        repeated = len(set(rows.values())) < len(rows)
        try:
            labels = label_columns.find_labels(
                table, self.settings, self.notes, known=self.given.known, guess=guess, repeated=repeated
            )
        except ConfigError as error:
            if gives_labels or not by_folder or not self._is_optional(file):
                raise
            decisions.note("gives labels", False)
            text = f"The classes are the folders', not those of {file.path}: {error}"
            if _is_beside_the_point(table, before):
                self.notes.facts.append(text)
            else:
                self.notes.warnings.append(Doubt(f"{text} Or set label_column=folder."))
            return
        if not labels.origin:
            return
        pairs = {(before[row], labels.values[row]) for row in rows if labels.values[row]}
        divides_home = is_home and len(pairs) > 1
        has_tags = self.settings.lists_tags and (repeated or any(len(tags.names_of(own)) > 1 for _, own in pairs))
        is_plain = not by_folder or named or divides_home or has_tags
        if not decisions.once("gives labels", lambda: bool(is_plain or self._overrules_folders(file, pairs))):
            return
        self.given.set_labels(
            file, [(number, labels.values[row]) for row, number in rows.items()], lists_tags=self.settings.lists_tags
        )
        for _, contents in self.trees:
            contents.labelled_by = contents.labelled_by or f"{labels.origin} of {file.path}"
            contents.class_order = contents.class_order or labels.class_order

    def _overrules_folders(self, file: LabelFile, pairs: set[tuple[Label, Label]]) -> bool:
        """`pairs` holds each image's class by its folder and by the table."""
        folders = {canonical(str(folder or "")) for folder, _ in pairs}
        stated = {canonical(str(label or "")) for _, label in pairs}
        if file.is_metadata or not self.given.folders_are_classes:
            return True
        if len(pairs) == len(folders) == len(stated):  # the same classes under other names
            return False
        if folders & stated:
            self.notes.warnings.append(Doubt(f"{file.path} and the folders disagree on some labels. {_WHICH}"))
            return False
        raise ConfigError(
            f"The folders give the classes {some(sorted(folders), 3)}, and {file.path} "
            f"gives {some(sorted(stated), 3)}. {_WHICH}"
        )


def _in_order(files: Sequence[LabelFile]) -> list[LabelFile]:
    return sorted(files, key=lambda file: (not file.was_used(), file.split == splits.TRAINVAL, file.path))


def _speaks_of_splits(file: LabelFile) -> bool:
    """Spares the reading of a long table that can hold out nothing."""
    if splits.mentions_split(file.name) or file.name in (_IDS, "metadata.parquet"):
        return True
    content = file.content().replace(b"\0", b"").lower() if file.is_readable else b""
    return any(word in content for word in (b"train", b"val", b"test", b"dev"))


def _is_beside_the_point(table: Table, folders: dict[int, Label]) -> bool:
    """Whether a table has only scraped `tags`, or has a column that gives each row the class of its folder."""
    titled = [column for column in table.columns if plain_title(column.title) in LABEL_TITLES]
    if all(plain_title(column.title) == "tags" for column in titled):
        return True
    return any(all(tags.same(str(c.values[row]), label) for row, label in folders.items()) for c in titled)
