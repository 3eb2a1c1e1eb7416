"""A cache's sample lists: the first, its restoration, and those that `--append` adds."""

import contextlib
from collections.abc import Mapping
from typing import Any

from logitcache import console
from logitcache.cache import manifest as manifests
from logitcache.cache import segments
from logitcache.cache.local import Local, StoredLayout
from logitcache.cache.manifest import Manifest, TeacherInfo
from logitcache.cache.store import Store
from logitcache.config.commands import SaveConfig
from logitcache.data import discovery, shares
from logitcache.data.class_names import canonical
from logitcache.data.index import MEMO, Index, index
from logitcache.data.listing import Listing
from logitcache.data.locate import Located
from logitcache.data.samples import LOST_ON_WHITE
from logitcache.errors import CacheError, some
from logitcache.remote.url import Location
from logitcache.replay import cache_data, open_cache

COUNT_UP_TO = 5000  # images that `plan` opens to count them


def list_data(
    config: SaveConfig, local: Local, data: Any, unlabelled: list[Any]
) -> tuple[list[Listing], StoredLayout | None]:
    """The training images, by the layout of the cache if it exists; and the layout to store."""
    manifest = Manifest.read(config.cache) if (config.cache / manifests.NAME).exists() else None
    settings = cache_data.settings_for(config.cache, local, manifest, config)
    if manifest is None or (data is None and not unlabelled):
        listings = discovery.listings_of(data, unlabelled, settings, settings.records)
    else:
        samples = None
        with contextlib.suppress(CacheError):  # a lost list is made again from this listing
            samples = segments.all_samples(config.cache, manifest.samples) if settings.lacks_layout else None
        listings = cache_data.listings(samples, data, unlabelled, settings, adding=config.append)
        discovery.require_images(listings, unlabelled[0] if data is None else data)
        discovery.warn_of_unused(config, listings, [data, *unlabelled])
    return listings, settings.layout_to_store()


def inherited(config: SaveConfig, notes: Mapping[str, Any], key: str) -> Any:
    """A setting as it was given, or else as it was given when the teacher was trained."""
    is_own = key in config.model_fields_set or key in notes.get("unasked", ())
    return getattr(config, key) if is_own else notes.get(key, getattr(config, key))


def count_stored(listings: list[Listing], config: SaveConfig, val_fraction: float) -> int:
    """How many images `save` would store: those that can be decoded and are not held out. Of many, it estimates."""
    total = sum(len(listing.keys) for listing in listings)
    if total > COUNT_UP_TO:
        labelled = sum(label is not None for listing in listings for label in listing.labels)
        console.say("The number of images is an estimate: only `save` opens them all.")
        return total - round(labelled * val_fraction)
    samples = index(listings, config, strict=config.strict).samples
    return len(samples) - int(shares.held_out(samples, discovery.roots_of(listings), val_fraction).sum())


def training_index(
    listings: list[Listing], config: SaveConfig, val_fraction: float, start: float, teachers: list[TeacherInfo]
) -> Index:
    is_new = not (config.cache / manifests.NAME).exists()
    hears = any(info.clip and info.clip.sample_rate for info in teachers)
    found = index(
        listings, config, strict=config.strict, memo=config.cache / MEMO, start=start, refuse_dark=is_new, hears=hears
    )
    held = shares.held_out(found.samples, discovery.roots_of(listings), val_fraction)
    if not held.any():
        return found
    console.say(f"Holding out {held.sum():,} of {len(held):,} images for validation.")
    return Index(found.samples.take(~held), found.skipped)


def surviving_list(folder: Location) -> Index | None:
    """The samples of a cache that has lost its manifest. The data may have grown since."""
    paths: list[Location] = list(folder.glob("samples/000-*.bin"))
    for path in sorted(paths, key=str)[: int(any(folder.glob("shards/*.mdb")))]:
        with contextlib.suppress(CacheError):
            segment = segments.read(path, "")
            return Index(segment.samples, segment.skipped)
    return None


def restore_samples(config: SaveConfig, manifest: Manifest, listings: list[Listing]) -> None:
    found = training_index(listings, config, 0, 0, manifest.teachers)
    every, fraction = found.samples, manifest.val_fraction
    if manifest.format < segments.least_format(every, manifest.recipe.modality):  # its teacher saw them all on white
        every.rows["detail"][every.rows["detail"] == LOST_ON_WHITE] = 0
    # Caches of version 0.2 and before held out by the hashes alone.
    masks = shares.held_out(every, discovery.roots_of(listings), fraction), every.held_out(fraction)
    lists = (every.take(~mask) for mask in masks)
    if (own := next((each for each in lists if segments.chain("", each) == manifest.samples), None)) is None:
        raise CacheError(
            f"The sample list of {config.cache} is lost, and the data no longer holds exactly the images that "
            "the cache was made with. Restore the list from a copy, or move later additions away for one `save`.",
            "samples",
        )
    segments.write(config.cache, 0, "", own, found.skipped)


def append(config: SaveConfig, store: Store, located: Located, start: float) -> dict[str, str]:
    """Returns the new files that cannot be decoded."""
    found = training_index(located.unknown, config, 0, start, store.manifest.teachers)
    if fraction := store.manifest.val_fraction:
        held = shares.held_out_beside(located.samples, found.samples, located.roots, fraction)
        found = Index(found.samples.take(~held), found.skipped)
    if found.samples.is_tagged and not store.manifest.multi_label:
        raise CacheError(f"The labels are now multi-label, unlike those of {store.folder}. Save a new cache.")
    known = open_cache.label_index(store.manifest) | open_cache.renamed_classes(store, located)
    strangers = [name for name in found.samples.classes if canonical(name) not in known]
    if strangers and store.manifest.class_source == "data" and store.manifest.topk:
        raise CacheError(
            f"The new images bring new classes ({some(strangers)}), and the stored targets cover only the cache's "
            f"{len(store.manifest.classes):,}. Save a new cache, or move those images to an --unlabelled folder."
        )
    if len(found.samples):
        segments.write(store.folder, len(store.segments), store.segments[-1].digest, found.samples, found.skipped)
    console.say(f"Appending {len(found.samples):,} new image(s).")
    return found.skipped
