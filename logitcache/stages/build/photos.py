"""What `build` needs to know of the photos, without decoding one."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from logitcache import console
from logitcache.config.build import BuildConfig
from logitcache.config.data import DataConfig
from logitcache.config.prompts import prompts_of
from logitcache.config.teacher import PromptConfig
from logitcache.data import discovery, splits, tags
from logitcache.data.class_names import canonical
from logitcache.data.layouts.layout import has_labels
from logitcache.data.listing import Listing, Root
from logitcache.data.locate import HASH_ALL_BYTES
from logitcache.data.media import modalities
from logitcache.data.sources.folder import Folder
from logitcache.data.tables.label_file import LabelFile, resolved, write_list
from logitcache.data.tags import Label
from logitcache.errors import ConfigError, some
from logitcache.stages.build.project import LABELS, NAMES, key_of

_JOINED = "labelled-"
FROM_THE_LIST = "listed"  # the note of a joined row whose label lasts only as long as the user's list has it


class Row(NamedTuple):
    label: str
    note: str
    split: str


@dataclass(frozen=True)
class Photos:
    count: int
    labelled: int
    classes: list[str]
    own_classes: list[str]  # those of the data itself, without the list and the negatives
    are_tagged: bool
    files_key: str  # changes with any file
    labels_key: str
    validation_key: str  # of the validation part of split data
    data: Any  # the source that has labels, if any has
    unlabelled: list[Any]
    keys: dict[str, Any]  # how the user has said that they are read
    leave_out: Path | None  # the list of labels, if it marks any as unusable
    joined: dict[str, Row]  # by file, if `data` is a list that is yet to be written

    @classmethod
    def of(cls, config: BuildConfig) -> Self:
        given = {key: getattr(config, key) for key in DataConfig.model_fields if key in config.model_fields_set}
        negatives, (listed, unusable) = _negatives(config), _listed(config)
        listings, validation = discovery.listings_of(config.data, [], config), _validation(config)
        if _has_stray_class(listings, config):
            listings = [replace(each, labels=[None] * len(each.keys)) for each in listings]
        own_classes = sorted(tags.classes_in(_labels(listings)))
        rows: dict[str, Row] = {}
        if negatives or listed or unusable:
            both = _relabelled([*validation, *listings], negatives | listed | dict.fromkeys(unusable), config)
            validation, listings = both[: len(validation)], both[len(validation) :]
            rows = _rows(listings, splits.TRAIN, listed) | _rows(validation, splits.VALIDATION, listed)
        labels, names = _labels(listings), list(_names(listings))
        stated = sorted((name, str(label)) for name, label in zip(names, labels) if label is not None)
        if not stated:  # a cache remembers an earlier list until it gets another
            emptied = listings if any(config.folder.glob(f"{_JOINED}*")) else []
            rows = {path: Row("", "", splits.TRAIN) for each in emptied for path in _files(each)}
        data = config.data if stated else None
        return cls(
            count=len(names),
            labelled=len(stated),
            classes=sorted(tags.classes_in(labels)),
            own_classes=own_classes,
            are_tagged=config.lists_tags or any(isinstance(label, tags.Tags) for label in labels),
            files_key=key_of(sorted(names), given),
            labels_key=key_of(stated, *map(os.path.basename, unusable)),
            validation_key=key_of(sorted(zip(_names(validation), map(str, _labels(validation))))),
            data=config.folder / f"{_JOINED}{key_of(rows)}.csv" if rows else data,
            unlabelled=[config.data] if rows or not stated else [],
            keys=given,
            leave_out=_label_file(config) if unusable else None,
            joined=rows,
        )

    @property
    def flags(self) -> dict[str, Any]:
        return {"data": self.data, "unlabelled": self.unlabelled}

    def write_joined(self) -> None:
        width = len(Row._fields) - all(row.split == splits.TRAIN for row in self.joined.values())
        write_list(self.data, {file: row[:width] for file, row in self.joined.items()}, Row._fields[:width])


def names_of(config: BuildConfig) -> Any:
    """The class names that were given, or else those that `review` has left in the project."""
    reviewed = config.folder / NAMES
    return reviewed if config.class_names is None and reviewed.is_file() else config.class_names


def _has_stray_class(listings: list[Listing], config: BuildConfig) -> bool:
    """Where names or a teacher give the classes, a lone subfolder such as new/ is none, unless it is named."""
    labels = set(_labels(listings)) - {None}
    if len(labels) != 1 or not isinstance(label := labels.pop(), str):
        return False
    prompts = prompts_of(PromptConfig(class_names=names_of(config), other=config.other))
    return canonical(label) not in map(canonical, prompts.names) if prompts else bool(config.teacher)


def _validation(config: BuildConfig) -> list[Listing]:
    found = discovery.find(config.data, config, validation=True, quiet=True)
    return found.listings if found.has_validation and has_labels(found.listings) else []


def _labels(listings: list[Listing]) -> list[Label]:
    return [label for listing in listings for label in listing.labels]


def _rows(listings: list[Listing], split: str, listed: dict[str, Label]) -> dict[str, Row]:
    pairs = (pair for each in listings for pair in zip(_files(each), each.labels))
    return {
        path: Row(str(label), FROM_THE_LIST * (path in listed), split) for path, label in pairs if label is not None
    }


def _negatives(config: BuildConfig) -> dict[str, Label]:
    listings = discovery.listings_of(None, [config.negatives], DataConfig()) if config.negatives else []
    return {file: config.other for each in listings for file in _files(each)}


def _listed(config: BuildConfig) -> tuple[dict[str, Label], list[str]]:
    """The list's labels by file, and the files that it marks as unusable."""
    own = LabelFile(_label_file(config))
    labels: dict[str, Label] = {file: mark.label for file, mark in own.read().items() if mark.label}
    unusable = own.unusable()
    if labels and not any(map(os.path.isfile, labels)):
        raise ConfigError(
            f"No photo that {_label_file(config)} labels is there: {some(list(labels), 3)}. A list's paths start at "
            "its own folder. If the photos have moved, correct the paths."
        )
    if gone := [file for file in (*labels, *unusable) if not os.path.isfile(file)]:
        console.warn(f"{len(gone):,} photo(s) of {_label_file(config)} are gone: {some(gone, 3)}")
    return labels, unusable


def _label_file(config: BuildConfig) -> Path:
    return config.labels or config.folder / LABELS


def _files(listing: Listing) -> list[str]:
    return list(map(resolved, listing.root.addresses(listing.keys)))


def _relabelled(listings: list[Listing], listed: dict[str, Label], config: BuildConfig) -> list[Listing]:
    """A listed label comes before the data's own. Files from outside the data are added."""
    outside, changed = dict(listed), []
    if any(isinstance(label, tags.Tags) for each in listings for label in each.labels):
        raise ConfigError(
            f"{config.data} has tags, and a list of labels cannot be joined with those. Put all into one."
        )
    for each in listings:
        paths = _files(each)
        changed.append(replace(each, labels=[outside.pop(path, own) for path, own in zip(paths, each.labels)]))
        if any(label is not None and not os.path.isfile(path) for path, label in zip(paths, changed[-1].labels)):
            raise ConfigError(
                f"A list of labels or --negatives can be joined only with files on disk, unlike {each.root.name}. "
                "Unpack it, or put all the labels into it."
            )
    rest = Listing(Root.of(Folder(Path("/")), Path("/")))
    for path, label in outside.items():
        if label and os.path.isfile(path):
            rest.add(os.path.relpath(path, "/"), label)
    return [*changed, rest]


def _names(listings: list[Listing]) -> Iterator[str]:
    """One for each file, which is the same on any machine: its hash; or in large data, its name and size."""
    sizes = [[stat.size or 0 for stat in listing.root.stat(listing.keys, listing.spans)] for listing in listings]
    is_large = sum(map(sum, sizes)) > HASH_ALL_BYTES
    for listing, own in zip(listings, sizes):
        if is_large or listing.root.is_distant:
            yield from (f"{key} {size}" for key, size in zip(listing.keys, own))
        else:
            yield from map(str, modalities.hashes(listing.root, listing.keys, listing.spans))
