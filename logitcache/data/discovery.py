"""From DATA, as the user gave it, to listings and bytes."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from logitcache import console, files
from logitcache.config.data import BY_FOLDER, DataConfig, without_labels
from logitcache.data import doubts, splits
from logitcache.data.decisions import Record
from logitcache.data.layouts import layout, opening
from logitcache.data.listing import Found, Listing, PixelRange, Root
from logitcache.data.source import NOUNS, is_clutter, modality_of
from logitcache.data.sources.folder import open_folder
from logitcache.data.tables import table_files
from logitcache.errors import ConfigError, some
from logitcache.remote.url import Location, Url, is_location

DEFAULTS = DataConfig()
DATA = "data"  # among the records of a cache's sources, the one that is not `unlabelled`
_MANY_CLASSES = 64


def name_of(data: Any) -> str:
    return data.name if isinstance(data, Root) else layout.name_of(data)


def find(
    data: Any,
    settings: DataConfig = DEFAULTS,
    *,
    validation: bool = False,
    quiet: bool = False,
    record: Record | None = None,
) -> Found:
    """The training or validation part of split data; all of any other.

    It says what it understood and stops at a doubt, unless it is a `quiet` second look.
    """
    is_new = not record
    understood = layout.understand(data, settings, record)
    if not quiet:
        _accept(understood, strict=is_new and not settings.trust_data)
    return _part(understood, validation)


def find_to_predict(data: Any, settings: DataConfig) -> Found:
    """As `find` for validation, but labels that cannot be read are done without."""
    try:
        understood = layout.understand(data, settings)
    except ConfigError as error:
        if settings.label_column:
            raise
        understood = _understand_without_labels(data, settings, {})
        understood.notes.facts.append(f"Going on without labels: {error}")
    understood.report()
    return _part(understood, validation=True)


def _accept(understood: "layout.Layout", *, strict: bool) -> None:
    if strict:
        doubts.refuse(understood.notes.warnings)
    understood.report()


def _understand_without_labels(data: Any, settings: DataConfig, record: Record) -> "layout.Layout":
    understood = layout.understand(data, without_labels(settings), record)
    for listing in (listing for part in understood.parts.values() for listing in part):
        listing.labels = [None] * len(listing.keys)
    return understood


def _part(understood: "layout.Layout", validation: bool) -> Found:
    held_out = understood.validation_split
    split = held_out if validation and held_out else splits.TRAIN
    if split not in understood.parts and held_out:
        raise ConfigError(
            f"{understood.name} has validation and test images, but none for training. Give one of the two."
        )
    return Found(understood.parts.get(split, []), held_out is not None)


def holds(data: Any, settings: DataConfig) -> bool:
    """Whether the data has files of the settings' modality to score on."""
    try:
        return any(listing.keys for listing in find(data, settings, validation=True, quiet=True).listings)
    except ConfigError:
        return False


def one_image(path: Location, settings: DataConfig = DEFAULTS) -> Listing:
    """A single image file, with no label."""
    root = Root.of(open_folder(path.parent), path.parent)
    root = replace(root, clip_decoding=settings.clip_decoding)
    listing = Listing(replace(root, pixel_range=settings.pixel_range, modality=settings.modality))
    listing.add(path.name, None)
    return listing


def may_be_split(folder: Path) -> bool:
    """False for what is plainly a folder of many classes, which spares a second listing of huge data."""
    names = sorted(name for name in os.listdir(folder) if not is_clutter(name))
    folders = [name for name in names if os.path.isdir(folder / name)]
    if len(folders) <= _MANY_CLASSES or any(name.lower().endswith(table_files.EXTENSIONS) for name in names):
        return True
    if splits.among(folders, str(folder)):
        return True
    return any(splits.split_of(name) for name in os.listdir(folder / folders[0]))


def list_training(
    data: Any,
    unlabelled: Sequence[Any] = (),
    settings: DataConfig = DEFAULTS,
    records: dict[str, Record] | None = None,
    report: Callable[["layout.Layout"], None] | None = None,
    *,
    adding: bool = False,
) -> list[Listing]:
    """A file under both `data` and `unlabelled` is listed once, with its label.

    `records` has the decisions about each source, and gets new ones. `report` gets each layout, in place of the user.
    A doubt stops it if nothing has been decided about `data` yet, or if `adding` says that new images are to be used.
    """
    records = {} if records is None else records
    strict = (adding or not records.get(DATA)) and not settings.trust_data
    listings: list[Listing] = []
    if data is not None:
        understood = layout.understand(data, settings, records.setdefault(DATA, {}))
        (report or functools.partial(_accept, strict=strict))(understood)
        listings += _part(understood, validation=False).listings
    for number, extra in enumerate(unlabelled):
        # It stands for the source wherever that lies, and tells nothing to those who get a copy of the cache.
        name = files.checksum(files.pack([number, os.path.basename(name_of(extra))]))
        understood = _understand_without_labels(extra, settings, records.setdefault(name, {}))
        (report or layout.Layout.report)(understood)
        taken = {address for listing in listings for address in listing.root.addresses(listing.keys)}
        for whole in understood.parts.get(splits.TRAIN, []):
            new = whole.take([n for n, address in enumerate(whole.root.addresses(whole.keys)) if address not in taken])
            listings.append(replace(new, class_order=None, labelled_by=""))
    return listings


def other_files(given: Sequence[Any], settings: DataConfig, listed: Sequence[Listing]) -> list[Listing]:
    """The samples in local data that are not `listed`, whatever their split, and with no labels."""
    taken = {place for listing in listed for place in listing.places()}
    others = []
    for data in given:
        if data is not None and not isinstance(data, Url):
            for whole in opening.every_sample(data, without_labels(settings)):
                others.append(whole.take([n for n, place in enumerate(whole.places()) if place not in taken]))
    return others


def listings_of(
    data: Any, unlabelled: Sequence[Any], settings: DataConfig = DEFAULTS, records: dict[str, Record] | None = None
) -> list[Listing]:
    """The training images for a new cache or run."""
    if data is None and not unlabelled:
        raise ConfigError("Give the images with --data, --unlabelled or both.")
    listings = list_training(data, unlabelled, settings, records)
    require_images(listings, unlabelled[0] if data is None else data)
    if data is not None and not settings.trust_data:
        doubts.refuse(_about_label_column(settings, listings))
    warn_of_unused(settings, listings, [data, *unlabelled])
    return listings


def require_images(listings: Sequence[Listing], data: Any) -> None:
    if not any(listing.keys for listing in listings):
        others = sum((listing.ignored for listing in listings), Counter[str]())
        kinds = [f"{count:,} {kind}" for kind, count in others.most_common()]
        seen = f" (other files: {some(kinds)})" if others else ""
        noun = NOUNS[listings[0].root.modality] if listings else "image"
        meant = next(
            (kind for name, _ in others.most_common() if (kind := modality_of(name)) not in (None, "image")), None
        )
        advice = f" For those, add -c {meant}." if meant else ""
        raise ConfigError(f"There are no {noun}s in {name_of(data)}{seen}.{advice}")


def _about_label_column(settings: DataConfig, listings: Sequence[Listing]) -> list[doubts.Doubt]:
    if settings.label_column in (None, BY_FOLDER) or any(listing.labelled_by for listing in listings):
        return []
    return [
        doubts.Doubt(f"label_column has no effect: no table of these images has a column '{settings.label_column}'.")
    ]


def warn_of_unused(settings: DataConfig, listings: Sequence[Listing], given: Sequence[Any]) -> None:
    for doubt in _about_label_column(settings, listings):
        console.warn(doubt)
    if settings.image_root and not any(is_location(p) and p.suffix.lower() in table_files.EXTENSIONS for p in given):
        console.warn("image_root has no effect: it is for data that is a list, such as train.csv.")


def with_pixel_range(listings: Sequence[Listing], pixel_range: PixelRange | None) -> list[Listing]:
    """For a range that is known only after listing, such as a model's own."""
    return [replace(listing, root=replace(listing.root, pixel_range=pixel_range)) for listing in listings]


def roots_of(listings: Sequence[Listing]) -> tuple[Root, ...]:
    return tuple(listing.root for listing in listings)


def read_sample(roots: Sequence[Root], key: str, row: np.void) -> bytes | None:
    """The bytes that a row of the sample list points at, which may have changed."""
    (data,) = roots[row["origin"]].read([key], [(int(row["offset"]), int(row["bytes"]))])
    return data


def requested(roots: Sequence[Root], keys: Sequence[str], rows: np.ndarray) -> tuple[Root, ...]:
    """Roots for reading these samples once. Requests for those on a server all start now, and run side by side."""
    own = list(roots)
    spans = rows[["offset", "bytes"]].tolist()
    for origin in np.unique(rows["origin"]).tolist():
        if roots[origin].is_distant:
            chosen = np.flatnonzero(rows["origin"] == origin).tolist()
            own[origin] = roots[origin].requested([keys[n] for n in chosen], [spans[n] for n in chosen])
    return tuple(own)


def content_hash(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data)
