"""Finds a run's validation images."""

from pathlib import Path

from logitcache.config.commands import Fitting
from logitcache.data import sources
from logitcache.data.index import index
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError

HeldOut = tuple[Samples, tuple[str, ...]]


def own_folder(config: Fitting, data: Path | None) -> HeldOut | None:
    """`--val`, or else the validation part of split data."""
    path = config.val or (data if data and sources.has_validation(data) else None)
    if path is None:
        return None
    listing = sources.list_data(path, validation=True)
    if not config.val and not any(listing.labels):  # a test folder of unlabelled images, as in competitions
        return None
    samples = index([listing], config, strict=config.strict).samples
    if not len(samples):
        raise ConfigError(f"There are no validation images in {path}.")
    return samples, (str(listing.root),)


def require_both(held: int, rest: int, fraction: float) -> None:
    if not held or not rest:
        raise ConfigError(
            f"val_fraction={fraction} holds out {held:,} labelled image(s) and leaves {rest:,} to train on. "
            "Choose another share, or give --val."
        )
