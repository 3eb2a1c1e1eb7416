"""Lists the data of an existing cache by the rules and settings that the cache was made with."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from logitcache import console
from logitcache.cache.local import Local
from logitcache.cache.manifest import Manifest
from logitcache.config.data import DataConfig
from logitcache.config.runtime import LoaderConfig
from logitcache.data import holdout, layout, released, sources, splits
from logitcache.data.listing import Found, Listing
from logitcache.data.locate import Located
from logitcache.errors import CacheError, ConfigError, some


def settings_for(folder: Path, local: Local, manifest: Manifest | None, given: DataConfig) -> DataConfig:
    """What was given, over what the cache remembers. `manifest` is None for a cache that is yet to be made."""
    remembered: dict[str, Any] = {
        "label_column": local.label_column,
        "image_root": local.image_root.find(folder) if local.image_root else None,
        "pixel_range": manifest.pixel_range if manifest else None,
    }
    settings = DataConfig(**remembered | {key: getattr(given, key) for key in given.model_fields_set & set(remembered)})
    if manifest and settings.pixel_range != manifest.pixel_range:
        raise CacheError(
            f"{folder} was saved with other settings:\n  pixel_range: the cache has {manifest.pixel_range}, "
            f"you gave {settings.pixel_range}\nDrop it, or use another --cache."
        )
    return settings


def has_released_rules(manifest: Manifest, settings: DataConfig) -> bool:
    """Naming a label column or an image root asks for today's rules, which alone have them."""
    return manifest.versions.get("logitcache") == released.VERSION and not (
        settings.label_column or settings.image_root
    )


def listings(manifest: Manifest, data: Any, unlabelled: Sequence[Any], settings: DataConfig) -> list[Listing]:
    if not has_released_rules(manifest, settings):
        return sources.list_training(data, unlabelled, settings)
    return sources.list_training(data, unlabelled, settings, _find_as_released)


def _find_as_released(data: Any, settings: DataConfig) -> Found:
    """Data that the release could not read is no source of its caches, but may be a new copy of one."""
    with contextlib.suppress(ConfigError):
        found = released.find(data)
        if any(listing.keys for listing in found.listings):
            console.say(
                f"Data in {sources.name_of(data)}, by the rules of version {released.VERSION}, which made the cache: "
                f"{layout.describe(found.listings)}"
            )
            return found
    return sources.find(data, settings)


def validation(
    manifest: Manifest, val: Any, data: Any, config: LoaderConfig, settings: DataConfig
) -> holdout.HeldOut | None:
    """`--val`, or else the validation part of the cache's data."""
    if val is None and has_released_rules(manifest, settings):
        if not isinstance(data, Path) or (data.is_dir() and not sources.may_be_split(data)):
            return None
        try:
            found = released.find(data, validation=True)
        except ConfigError:
            return holdout.own_folder(None, data, config, settings)
        return holdout.own_part(found, data, config)
    return holdout.own_folder(val, data, config, settings)


def warn_of_held_out(manifest: Manifest, located: Located, given: Sequence[Any], settings: DataConfig) -> None:
    """The release did not know every kind of split, and so took some validation images for training."""
    if not has_released_rules(manifest, settings):
        return
    held: set[str] = set()
    test_files: set[str] = set()
    for data in given:
        if isinstance(data, Path) and (not data.is_dir() or sources.may_be_split(data)):
            for understood in _understood(data):
                test_files.update(map(os.path.realpath, understood.unopened))
                for listing in (each for split in splits.HELD_OUT for each in understood.parts.get(split, ())):
                    held.update(listing.root.addresses(listing.keys))
    if not held:
        return
    found = []
    for origin, root in enumerate(located.roots):
        keys = list(located.samples.take(located.samples.rows["origin"] == origin).keys)
        all_test = os.path.realpath(root.name) in test_files
        found += [key for key, address in zip(keys, root.addresses(keys)) if all_test or address in held]
    if found:
        console.warn(
            f"{len(found):,} of the cache's {len(located.samples):,} images are validation or test images, such as "
            f"{some(sorted(found), 3)}. Version {released.VERSION} took them for training, so scores on them are too "
            "high. Save a new cache to hold them out."
        )


def _understood(data: Path) -> list[layout.Layout]:
    """Today's reading. Doubts about labels or configurations must not hide the splits, nor stop the command."""
    for settings in (DataConfig(), DataConfig(label_column="folder")):
        with contextlib.suppress(ConfigError):
            return [layout.understand(data, settings)]
    return []
