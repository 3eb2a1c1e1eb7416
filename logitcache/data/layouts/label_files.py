"""Finds the files among the images that may hold labels or splits."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from logitcache.data import decisions, splits
from logitcache.data.listing import Root
from logitcache.data.source import Contents, Entry
from logitcache.data.tables import table_files
from logitcache.data.tables.table_files import Table

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
MOST_IN_A_FOLDER = 64  # more are notes on single images
_NO_LABELS = re.compile(
    r"submission|prediction|suspects|readme|licen[cs]e|synset|_boxes|^(classes|class_?names|words|wnids)\.txt$",
    re.IGNORECASE,
)
_OF_A_RUN = re.compile(
    r"(?<![a-z])(logs?|notes?|results?|config|args|history|metrics|scores|stats|report|requirements|features|embeddings)"
    r"(?![a-z])",
    re.IGNORECASE,
)
_UNREAD_FORMATS = (
    ".mat", ".npy", ".npz", ".pkl", ".pickle", ".h5", ".parquet", ".xls", ".xlsx", ".ods", ".xml", ".yaml", ".yml",
    ".lst", ".list", ".csv.gz",
)  # fmt: skip


@dataclass(frozen=True)
class LabelFile:
    root: Root
    contents: Contents  # whose `other_files` has it
    entry: Entry

    @property
    def path(self) -> str:
        return self.root.prefix + self.entry.key

    @property
    def name(self) -> str:
        return posixpath.basename(self.entry.key)

    @property
    def is_metadata(self) -> bool:
        return self.name in METADATA

    @property
    def is_readable(self) -> bool:
        return self.is_metadata or self.name.lower().endswith(table_files.EXTENSIONS)

    @property
    def is_of_a_run(self) -> bool:
        """Whether it is named like what training leaves behind, such as train_log.csv."""
        return bool(_OF_A_RUN.search(self.name))

    @property
    def split(self) -> str | None:
        return splits.split_of(posixpath.splitext(self.name)[0])

    def was_used(self) -> bool:
        with decisions.about(self.path):
            return "used" in decisions.stored()

    def content(self) -> bytes:
        (data,) = self.root.read([self.entry.key], [(self.entry.offset, self.entry.size)])
        return data or b""


@dataclass(frozen=True)
class Unused:
    """A file that gave nothing, or no split although its name speaks of one."""

    file: LabelFile
    reason: str  # it follows "but"
    table: Table | None = None  # if the file could be read as one


def among(root: Root, contents: Contents) -> Iterator[LabelFile]:
    """The files that could be tables of labels."""
    found = [f for f in contents.other_files if f.key.lower().endswith((*table_files.EXTENSIONS, *_UNREAD_FORMATS))]
    if not found:
        return
    images = {key.rpartition(".")[0] for key in contents.keys} | set(contents.keys)
    found = [entry for entry in found if entry.key.rpartition(".")[0] not in images]
    kinds = [(entry.key.rpartition("/")[0], entry.key.rpartition(".")[2]) for entry in found]
    crowd = Counter(kinds)
    for entry, kind in zip(found, kinds):
        file = LabelFile(root, contents, entry)
        if file.is_metadata or (crowd[kind] <= MOST_IN_A_FOLDER and not _NO_LABELS.search(file.name)):
            yield file
