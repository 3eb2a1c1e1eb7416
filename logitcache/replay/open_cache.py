"""From a cache folder and the data as it is today to a loader."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from logitcache import console
from logitcache.cache.local import Local, Place
from logitcache.cache.manifest import Manifest
from logitcache.cache.store import Store
from logitcache.data import patterns, sources
from logitcache.data.listing import Root, Span
from logitcache.data.locate import Located, locate
from logitcache.data.names import canonical
from logitcache.data.samples import Samples, in_share
from logitcache.data.tables import TABLE_EXTENSIONS
from logitcache.errors import CacheError, some
from logitcache.replay.pairing import Pairing
from logitcache.replay.view_loader import ViewLoader
from logitcache.targets.store import TargetStore

LIST_UP_TO = 2_000_000  # samples


def stored_samples(store: Store) -> Samples:
    return Samples.join([segment.samples for segment in store.segments])


def data_paths(store: Store, data: Any, unlabelled: Sequence[Any], local: Local | None = None) -> tuple[Any, list[Any]]:
    found, extra = (local or Local.read(store.folder)).sources(store.folder, data, unlabelled)
    if found is None and not extra:
        raise CacheError(f"{store.folder} does not remember where its images are. Pass --data.", "missing_image")
    for path in (found, *extra) if data is None and not unlabelled else ():
        if path and not patterns.exists(path):
            raise CacheError(
                f"The images are no longer at {path}. Pass --data (or --unlabelled) with their new place.",
                "missing_image",
            )
    return found, extra


def find_images(
    store: Store, data: Any, unlabelled: Sequence[Any], *, thorough: bool = False, local: Local | None = None
) -> Located:
    local = local or Local.read(store.folder)
    paths, roots = data_paths(store, data, unlabelled, local), [place.find(store.folder) for place in local.roots]
    if roots and data is None and not unlabelled and not thorough and all(root.exists() for root in roots):
        # Listing millions of files takes minutes. Each is still verified when it is read.
        samples = stored_samples(store)
        if samples.rows["origin"].max() < len(roots):
            return Located(samples, tuple(map(str, roots)), np.zeros(0, np.int64), [], [], 0, [])
    return locate(stored_samples(store), sources.list_training(*paths), thorough=thorough)


def settled_roots(store: Store, located: Located, given: Sequence[Any]) -> list[Place]:
    """What lets `find_images` skip the listing. Labels in a CSV file can change unseen, so lists never qualify."""
    if len(located.samples) <= LIST_UP_TO or not all(
        isinstance(s, Path) and s.suffix.lower() not in TABLE_EXTENSIONS for s in given
    ):
        return []
    stored = stored_samples(store)
    same = not len(located.lost) and not located.moved and np.array_equal(stored.rows, located.samples.rows)
    return [Place.of(root, store.folder) for root in located.roots] if same else []


def image_problems(located: Located) -> list[CacheError]:
    remedy = "Restore them, pass --data if they have moved, or leave their views out with `distill --skip-changed`."
    kinds = (("changed_image", "have changed", located.changed), ("missing_image", "are missing", located.missing))
    return [
        CacheError(f"{len(keys):,} of the cache's {len(located.samples):,} images {what}: {some(keys)}. {remedy}", kind)
        for kind, what, keys in kinds
        if keys
    ]


def label_index(manifest: Manifest) -> dict[str, int]:
    own = {canonical(name): place for place, name in enumerate(manifest.classes)}
    return own | manifest.aliases


def notices(store: Store, located: Located) -> None:
    """Tells what has happened to the data since it was saved."""
    if not located.unknown:  # the data was not listed
        return
    index, stored = label_index(store.manifest), stored_samples(store)
    if located.moved:
        console.say(f"Found {located.moved:,} moved or renamed image(s) by their content.")
    changed = located.samples.labels(index) != stored.labels(index)
    changed[located.lost] = False
    if changed.any():
        console.say(f"{np.count_nonzero(changed):,} image(s) have a new label. Their stored targets still hold.")
    if strangers := [name for name in located.samples.classes if canonical(name) not in index]:
        console.warn(f"The cache has no class {some(strangers)}. Those images count as unlabelled.")
    if new := new_files(store, located):
        console.say(
            f"{len(new):,} new file(s) are not in the cache: {some(new, 3)}. `logitcache save --append` adds them."
        )


def new_files(store: Store, located: Located) -> list[str]:
    """Files that were not left out on purpose: neither undecodable nor held out for validation."""
    skipped, fraction = {key for segment in store.segments for key in segment.skipped}, store.manifest.val_fraction

    def held(root: Root, key: str, span: Span) -> bool:
        return bool(in_share(np.uint64(sources.content_hash(sources.read(root, key, span) or b"")), fraction))

    return [
        key
        for listing in located.unknown
        for key, label, span in zip(listing.keys, listing.labels, listing.spans)
        if key not in skipped and not (fraction and label is not None and held(listing.root, key, span))
    ]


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
        label_index(store.manifest),
        store if records else None,
        store.targets if records else None,
    )
