"""Lists the data of an existing cache by the rules and settings that the cache was made with."""

from collections.abc import Sequence
from typing import Any

from logitcache.cache.local import Local
from logitcache.cache.manifest import Manifest
from logitcache.config.data import DataConfig, for_tags
from logitcache.config.runtime import LoaderConfig
from logitcache.data import as_released, holdout, released, sources
from logitcache.data.listing import Listing
from logitcache.data.locate import Located
from logitcache.errors import CacheError
from logitcache.remote.url import Location


def settings_for(folder: Location, local: Local, manifest: Manifest | None, given: DataConfig) -> DataConfig:
    """What was given, over what the cache remembers. `manifest` is None for a cache that is yet to be made."""
    remembered: dict[str, Any] = {
        "label_column": local.label_column,
        "task": given.task or local.task,
        "label_separator": given.label_separator or local.label_separator,
        "image_root": local.image_root.find(folder) if local.image_root else None,
        "pixel_range": manifest.pixel_range if manifest else None,
        "modality": manifest.recipe.modality if manifest else "image",
    }
    stated = given.model_fields_set & set(remembered) - {"task", "label_separator"}
    settings = DataConfig(**remembered | {key: getattr(given, key) for key in stated})
    for key in ("pixel_range", "modality") if manifest else ():
        if getattr(settings, key) != remembered[key]:
            raise CacheError(
                f"{folder} was saved with other settings:\n  {key}: the cache has {remembered[key]}, "
                f"you gave {getattr(settings, key)}\nDrop it, or use another --cache."
            )
    return settings


def has_released_rules(manifest: Manifest, settings: DataConfig) -> bool:
    return manifest.versions.get("logitcache") == released.VERSION and as_released.allows(settings)


def listings(manifest: Manifest, data: Any, unlabelled: Sequence[Any], settings: DataConfig) -> list[Listing]:
    if not has_released_rules(manifest, settings):
        return sources.list_training(data, unlabelled, settings)
    return sources.list_training(data, unlabelled, settings, as_released.find)


def validation(
    manifest: Manifest, val: Any, data: Any, config: LoaderConfig, settings: DataConfig
) -> holdout.HeldOut | None:
    """`--val`, or else the validation part of the cache's data."""
    if val is None and has_released_rules(manifest, settings):
        return as_released.validation(data, config, settings)
    settings = for_tags(settings, manifest.classes) if manifest.multi_label else settings
    return holdout.own_folder(val, data, config, settings)


def warn_of_held_out(manifest: Manifest, located: Located, given: Sequence[Any], settings: DataConfig) -> None:
    if has_released_rules(manifest, settings):
        as_released.warn_of_held_out("cache", located.samples, located.roots, given)
