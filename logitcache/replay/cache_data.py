"""Lists the data of an existing cache with the settings and the layout that the cache has stored."""

import copy
from collections.abc import Sequence
from typing import Any

from pydantic import SkipValidation

from logitcache import migrations
from logitcache.cache import segments
from logitcache.cache.local import Local, StoredLayout
from logitcache.cache.manifest import Manifest
from logitcache.config.data import DataConfig, for_tags
from logitcache.config.runtime import LoaderConfig
from logitcache.data import discovery, holdout
from logitcache.data.decisions import Record
from logitcache.data.listing import Listing
from logitcache.data.samples import Samples
from logitcache.errors import CacheError
from logitcache.remote.url import Location


class CacheSettings(DataConfig):
    """The settings for the data of one cache, with what has been decided about its layout."""

    folder: Any
    records: SkipValidation[dict[str, Record]]  # listing adds what it decides
    lacks_layout: bool  # as the caches of earlier releases do

    def layout_to_store(self) -> StoredLayout | None:
        return StoredLayout(settings=_of_labels(self), records=self.records) if self.records else None


def settings_for(folder: Location, local: Local, manifest: Manifest | None, given: DataConfig) -> CacheSettings:
    """What was given, over what the cache remembers. `manifest` is None for a cache that is yet to be made."""
    remembered: dict[str, Any] = {
        "label_column": local.label_column,
        "task": given.task or local.task,
        "label_separator": given.label_separator or local.label_separator,
        "empty_tags": given.empty_tags,  # the layout has it for each table
        "trust_data": given.trust_data,
        "image_root": local.image_root.find(folder) if local.image_root else None,
        "pixel_range": manifest.pixel_range if manifest else None,
        "modality": manifest.recipe.modality if manifest else "image",
        "clip_decoding": manifest.recipe.clip_decoding if manifest else given.clip_decoding,
    }
    stated = given.model_fields_set & set(remembered) - {"task", "label_separator"}
    settings = DataConfig(**remembered | {key: getattr(given, key) for key in stated})
    for key in ("pixel_range", "modality", "clip_decoding") if manifest else ():
        if getattr(settings, key) != remembered[key]:
            raise CacheError(
                f"{folder} was saved with other settings:\n  {key}: the cache has {remembered[key]}, "
                f"you gave {getattr(settings, key)}\nDrop it, or use another --cache."
            )
    # Other settings for the labels ask for the data to be read anew.
    holds = _of_labels(settings) == (local.layout.settings if local.layout else _of_labels(local))
    records = copy.deepcopy(local.layout.records) if holds and local.layout else {}
    return CacheSettings(**dict(settings), folder=folder, records=records, lacks_layout=holds and not local.layout)


def listings(
    samples: Samples | None, data: Any, unlabelled: Sequence[Any], settings: CacheSettings, *, adding: bool = False
) -> list[Listing]:
    """The training images. `samples` are the cache's, if it has them yet."""
    if samples is not None and settings.lacks_layout:
        return migrations.listings_without_record(samples, data, unlabelled, settings, settings.records)
    return discovery.list_training(data, unlabelled, settings, settings.records, adding=adding)


def validation(
    manifest: Manifest, val: Any, data: Any, config: LoaderConfig, settings: CacheSettings
) -> holdout.HeldOut | None:
    """`--val`, or else the validation part of the cache's data."""
    scoring = for_tags(settings, manifest.classes) if manifest.multi_label else settings
    if val is None and settings.lacks_layout:
        return migrations.validation_without_record(
            segments.all_samples(settings.folder, manifest.samples), data, config, scoring
        )
    return holdout.own_folder(val, data, config, scoring, settings.records.get(discovery.DATA))


def _of_labels(settings: DataConfig | Local) -> list[str | None]:
    return [settings.label_column, settings.task, settings.label_separator]
