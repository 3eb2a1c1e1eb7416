"""Keeps a cache or a run of version 0.1.0 on the images that it began with, and warns where those were misread."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from logitcache import console
from logitcache.config.data import DataConfig
from logitcache.config.runtime import LoaderConfig
from logitcache.data import holdout, layout, released, sources, splits
from logitcache.data.listing import Found, Root
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError, some
from logitcache.remote.url import Url


def allows(settings: DataConfig) -> bool:
    """Naming a label column, an image root or tags asks for today's rules, which alone have them."""
    return not (settings.label_column or settings.image_root or settings.lists_tags)


def find(data: Any, settings: DataConfig) -> Found:
    """Data that the release could not read is no source of its caches, but may be a new copy of one."""
    if isinstance(data, Url):
        return sources.find(data, settings)
    with contextlib.suppress(ConfigError):
        found = released.find(data)
        if any(listing.keys for listing in found.listings):
            console.say(
                f"Data in {sources.name_of(data)}, as version {released.VERSION} listed it: "
                f"{layout.describe(found.listings)}"
            )
            return found
    return sources.find(data, settings)


def validation(data: Any, config: LoaderConfig, settings: DataConfig) -> holdout.HeldOut | None:
    """The part of split data that the release validated on."""
    if isinstance(data, Url):
        return holdout.own_folder(None, data, config, settings)
    if not isinstance(data, Path) or (data.is_dir() and not sources.may_be_split(data)):
        return None
    try:
        found = released.find(data, validation=True)
    except ConfigError:
        return holdout.own_folder(None, data, config, settings)
    return holdout.own_part(found, data, config)


def warn_of_held_out(owner: str, samples: Samples, roots: Sequence[Root], given: Sequence[Any]) -> None:
    """The release did not know every kind of split, and so took some validation images for training.

    `owner` is "cache" or "run".
    """
    held: set[str] = set()
    test_files: set[str] = set()
    for data in given:
        if isinstance(data, Path) and (not data.is_dir() or sources.may_be_split(data)):
            for understood in _understood(data):
                test_files.update(os.path.realpath(str(path)) for path in understood.unopened)
                for listing in (each for split in splits.HELD_OUT for each in understood.parts.get(split, ())):
                    held.update(listing.root.addresses(listing.keys))
    if not held:
        return
    found = []
    for origin, root in enumerate(roots):
        keys = list(samples.take(samples.rows["origin"] == origin).keys)
        all_test = os.path.realpath(root.name) in test_files
        found += [key for key, address in zip(keys, root.addresses(keys)) if all_test or address in held]
    if found:
        console.warn(
            f"{len(found):,} of the {owner}'s {len(samples):,} images are validation or test images, such as "
            f"{some(sorted(found), 3)}. Version {released.VERSION} took them for training, so scores on them are too "
            f"high. Make a new {owner} to hold them out."
        )


def _understood(data: Path) -> list[layout.Layout]:
    """Today's reading. Doubts about labels or configurations must not hide the splits, nor stop the command."""
    for settings in (DataConfig(), DataConfig(label_column="folder")):
        with contextlib.suppress(ConfigError):
            return [layout.understand(data, settings)]
    return []
