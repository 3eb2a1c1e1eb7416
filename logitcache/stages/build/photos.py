"""What `build` needs to know of the photos, without decoding one."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from logitcache import console
from logitcache.config.build import BuildConfig
from logitcache.config.data import DataConfig
from logitcache.data import discovery, tags
from logitcache.data.listing import Listing, Root
from logitcache.data.locate import HASH_ALL_BYTES
from logitcache.data.media import modalities
from logitcache.data.sources.folder import Folder
from logitcache.data.tables.label_file import LabelFile, resolved
from logitcache.data.tags import Label
from logitcache.errors import ConfigError, some
from logitcache.stages.build.project import LABELS, key_of


@dataclass(frozen=True)
class Photos:
    count: int
    labelled: int
    classes: list[str]
    are_tagged: bool
    files_key: str  # changes with any file
    labels_key: str
    data: Any  # the source that has labels, if any has
    unlabelled: list[Any]
    keys: dict[str, Any]  # how the user has said that they are read
    leave_out: Path | None  # the list of labels, if it marks any as unusable
    joined: dict[str, str]  # the labels by file, if `data` is a list of them that is yet to be written

    @classmethod
    def of(cls, config: BuildConfig) -> Self:
        given = {key: getattr(config, key) for key in DataConfig.model_fields if key in config.model_fields_set}
        listed, unusable = _listed(config)
        data: Any = config.data
        listings, unlabelled, rows = discovery.listings_of(data, [], config), [], {}
        if listed or unusable:
            listings = _relabelled(listings, listed | dict.fromkeys(unusable), config)
            rows = {
                path: str(label)
                for each in listings
                for path, label in zip(_files(each), each.labels)
                if label is not None
            }
            data, unlabelled = config.folder / f"labelled-{key_of(rows)}.csv", [config.data]
        labels, names = [label for listing in listings for label in listing.labels], list(_names(listings))
        stated = sorted((name, str(label)) for name, label in zip(names, labels) if label is not None)
        if not stated:
            data, unlabelled = None, [config.data]
        return cls(
            count=len(names),
            labelled=len(stated),
            classes=sorted(tags.classes_in(labels)),
            are_tagged=config.lists_tags or any(isinstance(label, tags.Tags) for label in labels),
            files_key=key_of(sorted(names), given),
            labels_key=key_of(stated, *map(os.path.basename, unusable)),
            data=data,
            unlabelled=unlabelled,
            keys=given,
            leave_out=_label_file(config) if unusable else None,
            joined=rows,
        )

    @property
    def flags(self) -> dict[str, Any]:
        return {"data": self.data, "unlabelled": self.unlabelled}


def _listed(config: BuildConfig) -> tuple[dict[str, Label], list[str]]:
    """The labels that come from `labels` and `negatives`, by file; and the files that are marked unusable."""
    listed: dict[str, Label] = {}
    for each in discovery.listings_of(None, [config.negatives], DataConfig()) if config.negatives else ():
        listed |= dict.fromkeys(_files(each), config.other)
    own = LabelFile(_label_file(config))
    return listed | {file: mark.label for file, mark in own.read().items() if mark.label}, own.unusable()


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
    if gone := [path for path, label in outside.items() if label and not os.path.isfile(path)]:
        if len(gone) == len(listed):
            raise ConfigError(f"No labelled photo is there: {some(gone, 3)}. A list's paths start at its own folder.")
        console.warn(f"{len(gone):,} labelled photo(s) are gone: {some(gone, 3)}")
    rest = Listing(Root.of(Folder(Path("/")), Path("/")))
    for path in outside.keys() - gone:
        if outside[path]:
            rest.add(os.path.relpath(path, "/"), outside[path])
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
