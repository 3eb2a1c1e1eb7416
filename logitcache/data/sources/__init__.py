"""From DATA, as the user gave it, to listings and bytes. Each other file here is one kind of source."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from logitcache import console
from logitcache.config.data import BY_FOLDER, DataConfig
from logitcache.data import layout, splits, tables
from logitcache.data.listing import Found, Listing, PixelRange, Root
from logitcache.data.source import NOUNS, is_clutter, modality_of
from logitcache.data.sources.folder import open_folder
from logitcache.errors import ConfigError, some
from logitcache.remote.url import Location, is_location

DEFAULTS = DataConfig()
_MANY_CLASSES = 64


def name_of(data: Any) -> str:
    return data.name if isinstance(data, Root) else layout.name_of(data)


def find(data: Any, settings: DataConfig = DEFAULTS, *, validation: bool = False, quiet: bool = False) -> Found:
    """The training or validation part of split data; all of any other. It says what it understood, unless `quiet`."""
    understood = layout.understand(data, settings)
    if not quiet:
        understood.report()
    held_out = understood.validation_split
    split = held_out if validation and held_out else splits.TRAIN
    if split not in understood.parts and held_out:
        raise ConfigError(
            f"{name_of(data)} has validation and test images, but none for training. Give one of the two."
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
    listing = Listing(replace(root, pixel_range=settings.pixel_range, modality=settings.modality))
    listing.add(path.name, None)
    return listing


def may_be_split(folder: Path) -> bool:
    """False for what is plainly a folder of many classes, which spares a second listing of huge data."""
    names = sorted(name for name in os.listdir(folder) if not is_clutter(name))
    folders = [name for name in names if os.path.isdir(folder / name)]
    if len(folders) <= _MANY_CLASSES or any(name.lower().endswith(tables.EXTENSIONS) for name in names):
        return True
    if splits.among(folders, str(folder)):
        return True
    return any(splits.split_of(name) for name in os.listdir(folder / folders[0]))


def list_training(
    data: Any,
    unlabelled: Sequence[Any] = (),
    settings: DataConfig = DEFAULTS,
    finder: Callable[[Any, DataConfig], Found] | None = None,
) -> list[Listing]:
    """A file under both `data` and `unlabelled` is listed once, with its label. `finder` replaces today's rules."""
    listings = [] if data is None else list((finder or find)(data, settings).listings)
    for extra in unlabelled:
        taken = {address for listing in listings for address in listing.root.addresses(listing.keys)}
        # The labels are dropped, so no doubt about them may stop the command.
        kept = {key: getattr(settings, key) for key in ("image_root", "pixel_range", "modality")}
        plain = DataConfig(label_column=BY_FOLDER, **kept)
        found = finder(extra, plain).listings if finder else _unlabelled(extra, plain)
        for whole in found:
            new = whole.take([n for n, address in enumerate(whole.root.addresses(whole.keys)) if address not in taken])
            listings.append(replace(new, labels=[None] * len(new.keys), class_order=None, labelled_by=""))
    return listings


def _unlabelled(data: Any, settings: DataConfig) -> list[Listing]:
    understood = layout.understand(data, settings)
    for listing in (listing for listings in understood.parts.values() for listing in listings):
        listing.labels = [None] * len(listing.keys)
    understood.report()
    return understood.parts.get(splits.TRAIN, [])


def listings_of(data: Any, unlabelled: Sequence[Any], settings: DataConfig = DEFAULTS) -> list[Listing]:
    """The training images for a new cache or run."""
    if data is None and not unlabelled:
        raise ConfigError("Give the images with --data, --unlabelled or both.")
    listings = list_training(data, unlabelled, settings)
    require_images(listings, unlabelled[0] if data is None else data)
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


def warn_of_unused(settings: DataConfig, listings: Sequence[Listing], given: Sequence[Any]) -> None:
    if settings.label_column not in (None, BY_FOLDER) and not any(listing.labelled_by for listing in listings):
        console.warn(f"label_column has no effect: no table of these images has a column '{settings.label_column}'.")
    if settings.image_root and not any(is_location(p) and p.suffix.lower() in tables.EXTENSIONS for p in given):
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
