"""Finds a run's validation images."""

from pathlib import Path
from typing import Any

from logitcache.config.runtime import LoaderConfig
from logitcache.data import sources
from logitcache.data.index import index
from logitcache.data.listing import Root
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError

HeldOut = tuple[Samples, tuple[Root, ...]]


def own_folder(val: Any, data: Any, config: LoaderConfig) -> HeldOut | None:
    """`--val`, or else the validation part of split data."""
    if val is None and not isinstance(data, Path):
        return None
    if val is None and data.is_dir() and not sources.may_be_split(data):
        return None
    found = sources.find(data if val is None else val, validation=True)
    # A test folder may hold unlabelled images, as in competitions.
    if val is None and not (found.has_validation and any(any(listing.labels) for listing in found.listings)):
        return None
    samples = index(found.listings, config, strict=config.strict).samples
    if not len(samples):
        raise ConfigError(f"There are no validation images in {sources.name_of(data if val is None else val)}.")
    return samples, sources.roots_of(found.listings)


def require_both(held: int, rest: int, fraction: float) -> None:
    if not held or not rest:
        raise ConfigError(
            f"val_fraction={fraction} holds out {held:,} labelled image(s) and leaves {rest:,} to train on. "
            "Choose another share, or give --val."
        )
