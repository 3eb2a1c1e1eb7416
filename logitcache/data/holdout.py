"""Finds a run's validation images."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from logitcache.config.data import DataConfig
from logitcache.config.runtime import LoaderConfig
from logitcache.data import discovery, splits
from logitcache.data.decisions import Record
from logitcache.data.index import index
from logitcache.data.layouts.layout import has_labels
from logitcache.data.listing import Listing, Root
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError
from logitcache.remote.url import is_location

HeldOut = tuple[Samples, tuple[Root, ...]]


def own_folder(
    val: Any, data: Any, config: LoaderConfig, settings: DataConfig | None = None, record: Record | None = None
) -> HeldOut | None:
    """`--val`, or else the validation part of split data. `settings` are those of `config` by default.

    `record` has the decisions about `data`.
    """
    settings = settings or (config if isinstance(config, DataConfig) else discovery.DEFAULTS)
    if val is not None:
        of_sound = settings.model_copy(update={"modality": "audio"})
        if getattr(config, "hears", False) and discovery.holds(val, of_sound):
            settings = of_sound  # a student that hears a cache of videos
        return indexed(discovery.find(val, settings, validation=True).listings, val, config)
    if data is None or (isinstance(data, Path) and data.is_dir() and not discovery.may_be_split(data)):
        return None
    if not is_location(data) and not _names_splits(data):
        return None
    found = discovery.find(data, settings, validation=True, quiet=True, record=record)
    # A test folder may hold unlabelled images, as in competitions. It is then no validation part.
    return indexed(found.listings, data, config) if found.has_validation and has_labels(found.listings) else None


def _names_splits(items: Any) -> bool:
    """Spares a second pass over a Python sequence, unless its items are records with a word such as "train"."""
    first = items[0] if len(items) else None
    words = [*first, *first.values()] if isinstance(first, Mapping) else []
    return any(isinstance(word, str) and splits.mentions_split(word) for word in words)


def indexed(listings: list[Listing], data: Any, config: LoaderConfig) -> HeldOut:
    samples = index(listings, config, strict=config.strict, refuse_dark=False).samples  # the run has settled the range
    if not len(samples):
        raise ConfigError(f"There are no validation images in {discovery.name_of(data)}.")
    return samples, discovery.roots_of(listings)


def require_both(held: int, rest: int, fraction: float) -> None:
    if not held or not rest:
        raise ConfigError(
            f"val_fraction={fraction} holds out {held:,} labelled image(s) and leaves {rest:,} to train on. "
            "Copies stay together, and each class keeps an image. Choose another share, or give --val."
        )
