"""From a cache folder and the data as it is today to a player."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from logitcache import console
from logitcache.cache.local import Local
from logitcache.cache.manifest import Manifest
from logitcache.cache.store import Store
from logitcache.data import sources
from logitcache.data.locate import Located, locate
from logitcache.data.names import canonical
from logitcache.data.samples import Samples, in_share
from logitcache.errors import CacheError, some
from logitcache.replay.pairing import Pairing
from logitcache.replay.player import Player
from logitcache.replay.targets import Rebuilder


def stored_samples(store: Store) -> Samples:
    return Samples.join([segment.samples for segment in store.segments])


def data_paths(
    store: Store, data: Path | None, unlabelled: Sequence[Path], local: Local | None = None
) -> tuple[Path | None, list[Path]]:
    found, extra = (local or Local.read(store.folder)).sources(store.folder, data, unlabelled)
    if not found and not extra:
        raise CacheError(f"{store.folder} does not remember where its images are. Pass --data.", "missing_image")
    for path in [path for path in (found, *extra) if path and path != data and path not in unlabelled]:
        if not path.exists():
            raise CacheError(
                f"The images are no longer at {path}. Pass --data (or --unlabelled) with their new place.",
                "missing_image",
            )
    return found, extra


def find_images(
    store: Store, data: Path | None, unlabelled: Sequence[Path], *, thorough: bool = False, local: Local | None = None
) -> Located:
    listings = sources.list_training(*data_paths(store, data, unlabelled, local))
    return locate(stored_samples(store), listings, thorough=thorough)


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

    def held(root: Path, key: str) -> bool:
        return bool(in_share(np.uint64(sources.content_hash(sources.read(root, key) or b"")), fraction))

    return [
        key
        for listing in located.unknown
        for key, label in zip(listing.keys, listing.labels)
        if key not in skipped and not (fraction and label is not None and held(listing.root, key))
    ]


def pairing_of(store: Store) -> Pairing:
    return Pairing(store.manifest.seed, store.sizes, store.manifest.recipe.block_epochs)


def player_of(store: Store, located: Located, *, records: bool = True) -> Player:
    manifest = store.manifest
    rebuilder = Rebuilder(len(manifest.classes), manifest.absent, store.head()) if records and manifest.topk else None
    return Player(
        located.samples,
        located.roots,
        manifest.recipe,
        pairing_of(store),
        manifest.size,
        label_index(store.manifest),
        store if records else None,
        rebuilder,
    )
