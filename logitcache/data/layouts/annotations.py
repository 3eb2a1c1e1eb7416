"""The labels and splits that tables have given to images so far, each with the file that gave it."""

import functools
import itertools
import posixpath
from collections.abc import Sequence

from logitcache.data import splits, tags
from logitcache.data.class_names import canonical
from logitcache.data.doubts import Doubt
from logitcache.data.layouts import folder_tree
from logitcache.data.layouts.label_files import LabelFile
from logitcache.data.listing import Root
from logitcache.data.source import Contents
from logitcache.data.tables.row_matching import Finder, loose_name
from logitcache.data.tags import Label
from logitcache.errors import ConfigError, some

_WAY_OUT = "Give one list as the data, or set label_column=folder to go by the folders alone."


class Annotations:
    """Images are numbered through all the trees, which stay as they are until `write`."""

    def __init__(self, trees: Sequence[tuple[Root, Contents]]) -> None:
        self._trees = trees
        self.labels: dict[int, tuple[Label, str]] = {}  # by image: the label and the file that gave it
        self.splits: dict[int, tuple[str, str]] = {}
        self.described: list[LabelFile] = []  # metadata files, which name all the images below them
        self.named: set[int] = set()  # the images that some table has a row for

    @property
    def trains_on_the_rest(self) -> bool:
        """Whether the tables name only held-out images, so that all others are taken for training."""
        return bool(self.splits) and all(split != splits.TRAIN for split, _ in self.splits.values())

    @functools.cached_property
    def images(self) -> list[tuple[Root, Contents, int]]:
        return [(root, contents, n) for root, contents in self._trees for n in range(len(contents.keys))]

    @functools.cached_property
    def finder(self) -> Finder:
        return Finder([root.prefix + contents.keys[n] for root, contents, n in self.images])

    @functools.cached_property
    def known(self) -> set[str]:
        return {canonical(name) for _, contents in self._trees for name in tags.classes_in(contents.labels)}

    @functools.cached_property
    def folders_are_classes(self) -> bool:
        return folder_tree.are_classes(self.known)

    @property
    def example(self) -> str:
        return next((root.prefix + contents.keys[0] for root, contents in self._trees if contents.keys), "1.jpg")

    def own_label(self, number: int) -> Label:
        """By its folder, or by a file of its own."""
        _, contents, n = self.images[number]
        return contents.labels[n]

    def label(self, number: int) -> Label:
        return self.own_label(number) or self.labels.get(number, (None,))[0]

    def is_sparse(self, rows: dict[int, int]) -> bool:
        folders = {posixpath.dirname(self.finder.keys[number]) for number in rows.values()}
        return 2 * len(rows) < sum(posixpath.dirname(key) in folders for key in self.finder.keys)

    def set_splits(self, file: LabelFile, rows: dict[int, int], row_splits: Sequence[str | None]) -> None:
        by_name = file.split
        for row, number in rows.items():
            if split := row_splits[row] or by_name:
                self.set_split(number, split, file)

    def set_split(self, number: int, split: str, file: LabelFile) -> None:
        if split == splits.TRAINVAL:
            self.splits.setdefault(number, (splits.TRAIN, file.path))
            return
        earlier, origin = self.splits.setdefault(number, (split, file.path))
        if earlier != split and splits.TRAIN in (earlier, split):
            key = self.finder.keys[number]
            raise ConfigError(f"{key} is for {earlier} in {origin}, and for {split} in {file.path}. {_WAY_OUT}")

    def set_labels(self, file: LabelFile, rows: list[tuple[int, Label]], *, lists_tags: bool) -> None:
        """In multi-label data an image has the tags of all its rows."""
        own: dict[int, Label] = {}
        conflicts: dict[int, str] = {}
        for number, label in rows:
            earlier = own.setdefault(number, label)
            if lists_tags:
                own[number] = tags.united(earlier, label)
            elif not tags.same(earlier, label):
                conflicts[number] = f"{self.finder.keys[number]} is both '{earlier}' and '{label}' in {file.path}."
        if conflicts:
            raise tags.second_labels(next(iter(conflicts.values())), len(conflicts), len(own), separator="none")
        for number, label in own.items():
            earlier, origin = self.labels.setdefault(number, (label, file.path))
            if not tags.same(earlier, label):
                key = self.finder.keys[number]
                raise ConfigError(f"{key} is '{earlier}' in {origin}, and '{label}' in {file.path}. {_WAY_OUT}")

    def about_absent(self, file: LabelFile, names: list[str], found: int) -> str:
        """Rows for images that have been deleted do no harm. Rows that misspell an image's name do."""
        text = f"{len(names):,} image(s) of {file.path} are not there: {some(names, 3)}."
        if not any(origin == file.path for _, origin in itertools.chain(self.labels.values(), self.splits.values())):
            return text
        meant = [self._loosely_unnamed[name] for name in map(loose_name, names) if name in self._loosely_unnamed]
        if not meant and min(len(names), len(self._unnamed)) <= found:
            return text
        return Doubt(
            f"{text} They may be some that no table names: {some(meant or self._unnamed, 3)}. Correct the rows."
        )

    @functools.cached_property
    def _unnamed(self) -> list[str]:
        """The images for training that no table has a row for."""
        return [
            self.finder.keys[number]
            for number, (_, contents, n) in enumerate(self.images)
            if number not in self.named and contents.splits[n] in (None, splits.TRAIN)
        ]

    @functools.cached_property
    def _loosely_unnamed(self) -> dict[str, str]:
        return {loose_name(key): key for key in self._unnamed}

    def overruled(self) -> set[Label]:
        """Folders such as photos/, which tables have shown to be no class even for the images that they leave out."""
        if self.folders_are_classes:
            return set()
        return {self.own_label(number) for number in self.labels} - {label for label, _ in self.labels.values()}

    def write(self, overruled: set[Label]) -> None:
        rest = splits.TRAIN if self.trains_on_the_rest else splits.LEFT_OUT
        described = tuple(posixpath.join(posixpath.dirname(file.path), "") for file in self.described)
        for number, (_, contents, n) in enumerate(self.images):
            if number in self.labels:
                contents.labels[n] = self.labels[number][0]
            elif self.finder.keys[number].startswith(described):
                contents.splits[n] = splits.LEFT_OUT
            elif contents.labels[n] in overruled:
                contents.labels[n] = None
            if contents.splits[n] in (None, splits.TRAIN) and number in self.splits:
                contents.splits[n] = self.splits[number][0]
            elif contents.splits[n] is None and self.splits:
                contents.splits[n] = rest
