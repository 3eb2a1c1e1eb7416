"""From a cache folder and the data as it is today to a loader."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from logitcache import console
from logitcache.cache.local import Local, RememberedPath
from logitcache.cache.store import Store
from logitcache.cache.store import label_index as label_index
from logitcache.cache.store import stored_samples as stored_samples
from logitcache.config.clips import DEFAULT_FRAMES
from logitcache.config.data import DataConfig
from logitcache.config.runtime import RuntimeConfig
from logitcache.data import discovery, holdout, patterns, shares
from logitcache.data.class_names import canonical
from logitcache.data.index import index
from logitcache.data.listing import PixelRange, Root
from logitcache.data.locate import Located, locate
from logitcache.data.media import modalities
from logitcache.data.samples import PADDING, UNLABELLED, Samples, in_share
from logitcache.data.source import open_source
from logitcache.data.tables import table_files
from logitcache.errors import CacheError, some
from logitcache.replay import cache_data, draws
from logitcache.replay.pairing import Pairing
from logitcache.replay.view_loader import ViewLoader
from logitcache.targets.store import TargetStore

LIST_UP_TO = 2_000_000  # samples
RENAMED_SHARE = 0.9  # of a new class, that must come from one old class; the rest may have been relabelled


def data_paths(store: Store, data: Any, unlabelled: Sequence[Any], local: Local | None = None) -> tuple[Any, list[Any]]:
    found, extra = (local or Local.read(store.folder)).sources(store.folder, data, unlabelled)
    if found is None and not extra:
        raise CacheError(f"{store.folder} does not remember where its images are. Pass --data.", "missing_image")
    for path in (found, *extra) if data is None and not unlabelled else ():
        if path and not patterns.exists(path):
            raise CacheError(
                f"The images are no longer at {path}. Pass --data (or --unlabelled) with their new path.",
                "missing_image",
            )
    return found, extra


def find_images(
    store: Store,
    data: Any,
    unlabelled: Sequence[Any],
    given: DataConfig = discovery.DEFAULTS,
    *,
    thorough: bool = False,
    local: Local | None = None,
) -> Located:
    """`given` holds the command's own settings for the data. The cache remembers the others."""
    local = local or Local.read(store.folder)
    settings = cache_data.settings_for(store.folder, local, store.manifest, given)
    found, extra = data_paths(store, data, unlabelled, local)
    samples = stored_samples(store)
    as_remembered = data is None and not unlabelled and settings.label_column == local.label_column
    if as_remembered and not thorough and (roots := _remembered_roots(store, local, samples, settings.pixel_range)):
        # Listing millions of files takes minutes. Each is still verified when it is read.
        console.say(f"Data as saved: {len(samples):,} images, {len(samples.classes):,} classes; too many to list again")
        return Located(samples, roots, np.zeros(0, np.int64), [], [], 0, [], len(samples))
    listings = cache_data.listings(samples, found, extra, settings)
    discovery.warn_of_unused(given, listings, [found, *extra])
    return locate(samples, listings, thorough=thorough)


def _remembered_roots(store: Store, local: Local, samples: Samples, pixel_range: PixelRange | None) -> tuple[Root, ...]:
    """The origins that `settled_roots` noted; none if any is gone."""
    if not local.roots or samples.rows["origin"].max() >= len(local.roots):
        return ()
    origins, firsts = np.unique(samples.rows["origin"], return_index=True)
    first_keys = {origin: samples.keys[first] for origin, first in zip(origins.tolist(), firsts.tolist())}
    roots = []
    for origin, remembered in enumerate(local.roots):
        path = remembered.find(store.folder)
        source = open_source(path) if isinstance(path, Path) and path.exists() else None
        if source is None:
            return ()
        above, name, _ = first_keys.get(origin, "").partition(f"{path.name}/")
        prefix = above + name if name and path.is_file() else ""
        recipe = store.manifest.recipe
        roots.append(Root(source, str(path), prefix, pixel_range, recipe.modality, recipe.clip_decoding))
    return tuple(roots)


def settled_roots(store: Store, located: Located, given: Sequence[Any]) -> list[RememberedPath]:
    """What lets `find_images` skip the listing. Labels in a table can change unseen, so those never qualify."""
    if len(located.samples) <= LIST_UP_TO or not all(isinstance(data, Path) for data in given):
        return []
    lists = any(data.suffix.lower() in table_files.EXTENSIONS for data in given)
    if lists or any(root.is_distant for root in located.roots):
        return []
    if any(listing.labelled_by and os.path.isdir(listing.root.name) for listing in located.unknown):
        return []
    stored = stored_samples(store)
    same = not len(located.lost) and not located.moved and np.array_equal(stored.rows, located.samples.rows)
    return [RememberedPath.of(root.name, store.folder) for root in located.roots] if same else []


def validation(store: Store, val: Any, config: Any) -> holdout.HeldOut | None:
    """`val`, or else the validation part of the cache's data. `config` has the keys of the data and of the loader."""
    local = Local.read(store.folder)
    settings = cache_data.settings_for(store.folder, local, store.manifest, config)
    data = data_paths(store, config.data, config.unlabelled, local)[0]
    return cache_data.validation(store.manifest, val, data, config, settings)


def image_problems(located: Located) -> list[CacheError]:
    remedy = "Restore them, pass --data if they have moved, or leave their views out with `distill --skip-changed`."
    kinds = (("changed_image", "have changed", located.changed), ("missing_image", "are missing", located.missing))
    return [
        CacheError(f"{len(keys):,} of the cache's {len(located.samples):,} images {what}: {some(keys)}. {remedy}", kind)
        for kind, what, keys in kinds
        if keys
    ]


def renamed_classes(store: Store, located: Located) -> dict[str, int]:
    """The cache's class for each new name that holds the images of one class whose old name is gone."""
    index = label_index(store.manifest)
    strangers = {n: name for n, name in enumerate(located.samples.classes) if canonical(name) not in index}
    if not strangers or located.samples.is_tagged:
        return {}
    stored = stored_samples(store).labels(index)
    still_named = {index.get(canonical(name)) for name in located.samples.classes}
    pairs, counts = np.unique(
        np.stack([located.samples.rows["label"], stored])[:, stored >= 0], axis=1, return_counts=True
    )
    sizes = np.bincount(pairs[0] + 1, counts)
    return {
        canonical(strangers[new]): old
        for (new, old), count in zip(pairs.T.tolist(), counts.tolist())
        if new in strangers and old not in still_named and count >= RENAMED_SHARE * sizes[new + 1]
    }


def notices(store: Store, located: Located) -> None:
    """Tells what has happened to the data since it was saved."""
    if not located.unknown:  # the data was not listed
        return
    renamed = renamed_classes(store, located)
    index = label_index(store.manifest) | renamed
    stored = stored_samples(store)
    if renamed:
        pairs = [f"{store.manifest.classes[old]} is now {name}" for name, old in renamed.items()]
        console.say(f"Classes were renamed: {some(pairs)}. The cache and its students keep the old names.")
    if located.moved:
        console.say(f"Found {located.moved:,} moved or renamed image(s) by their content.")
    if located.samples.is_tagged and not store.manifest.multi_label:
        console.warn("The labels are now multi-label, unlike the cache. Images with several count as unlabelled.")
    changed = _label_codes(located.samples, index) != _label_codes(stored, index)
    changed[located.lost] = False
    if changed.any():
        console.say(f"{np.count_nonzero(changed):,} image(s) have a new label. Their stored targets still hold.")
    if strangers := [name for name in located.samples.classes if canonical(name) not in index]:
        effect = "tags are passed over" if located.samples.is_tagged else "images count as unlabelled"
        console.warn(f"The cache has no class {some(strangers)}. Those {effect}.")
    if new := new_files(store, located):
        console.say(
            f"{len(new):,} new file(s) are not in the cache: {some(new, 3)}. `logitcache save --append` adds them."
        )


def _label_codes(samples: Samples, index: dict[str, int]) -> np.ndarray:
    """A number for each sample, which is the same for the same classes in any order."""
    table = samples.tag_table(index)
    hashes = draws.hashed((table - UNLABELLED).ravel()).reshape(table.shape)
    return (hashes * (table != PADDING)).sum(1)[samples.rows["label"]]


def new_files(store: Store, located: Located) -> list[str]:
    """Files that were not left out on purpose: neither undecodable nor held out for validation."""
    skipped, fraction = {key for segment in store.segments for key in segment.skipped}, store.manifest.val_fraction

    new, outside = [], []
    for listing in located.unknown:
        rest = listing.take([number for number, key in enumerate(listing.keys) if key not in skipped])
        labelled = rest.take([number for number, label in enumerate(rest.labels) if fraction and label is not None])
        hashes = modalities.hashes(labelled.root, labelled.keys, labelled.spans)
        held = {key for key, own in zip(labelled.keys, hashes) if in_share(np.uint64(own), fraction)}
        new += [key for key in rest.keys if key not in held]
        outside.append(rest)
    if not new or not fraction:
        return new
    samples = index(outside, RuntimeConfig(), refuse_dark=False).samples  # copies of held-out images went with them
    held = set(samples.take(shares.held_out_beside(located.samples, samples, located.roots, fraction)).keys)
    return [key for key in new if key not in held]


def pairing_of(store: Store) -> Pairing:
    return Pairing(store.manifest.seed, store.sizes, store.manifest.recipe.block_epochs)


def view_loader(store: TargetStore, located: Located, *, records: bool = True) -> ViewLoader:
    manifest = store.manifest
    return ViewLoader(
        located.samples,
        located.roots,
        manifest.recipe,
        pairing_of(store),
        manifest.size,
        label_index(store.manifest) | renamed_classes(store, located),
        store if records else None,
        store.targets if records else None,
        manifest.frames or DEFAULT_FRAMES,
        tag_classes=len(manifest.classes) if manifest.multi_label else 0,
    )
