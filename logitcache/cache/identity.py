"""Holds a command to the settings that an existing cache was saved with."""

from typing import Any

from logitcache.cache.manifest import Manifest
from logitcache.cache.store import Store
from logitcache.config.commands import SaveConfig
from logitcache.config.recipe import STYLES, Recipe, RecipeConfig
from logitcache.errors import CacheError
from logitcache.remote.url import Location

_MIXING = ("mixup", "mix_prob")  # each style has values of its own for these


def refuse_changes(folder: Location, pairs: dict[str, tuple[Any, Any]]) -> None:
    """`pairs` holds (saved, asked for) by key."""
    if changes := [
        f"\n  {key}: the cache has {old}, you gave {new}" for key, (old, new) in pairs.items() if old != new
    ]:
        raise CacheError(
            f"{folder} was saved with other settings:{''.join(changes)}\nDrop these, or use another --cache."
        )


def recipe_changes(config: RecipeConfig, manifest: Manifest) -> dict[str, tuple[Any, Any]]:
    given = config.given_recipe()
    pairs = {key: (getattr(manifest.recipe, key), value) for key, value in given.items()}
    saved = [name for name, style in STYLES.items() if _mixing(Recipe(**style)) == _mixing(manifest.recipe)]
    if config.augment == "plain" or (config.augment != "auto" and saved and given.keys().isdisjoint(_MIXING)):
        pairs["augment"] = (saved[0] if saved else "another", config.augment)
    return pairs


def _mixing(recipe: Recipe) -> list[float]:
    return [getattr(recipe, key) for key in _MIXING]


def hold_to_identity(config: SaveConfig, store: Store) -> None:
    manifest = store.manifest
    has_classes = bool(store.segments[0].samples.classes) or manifest.class_source == "data"
    size = manifest.teachers[0].size
    pairs = {
        "seed": (manifest.seed, config.seed),
        "topk": (
            manifest.topk,
            manifest.topk
            if config.topk == "auto" or not manifest.topk
            else min(config.topk, len(manifest.classes) - len(manifest.absent)),
        ),
        "task": (manifest.task, config.task or manifest.task),
        "embeddings": (manifest.embeddings, manifest.embeddings if config.embeddings == "auto" else config.embeddings),
        "img_size": (size, config.img_size or size),
        "frames": (manifest.frames, config.frames or manifest.frames),
        "other": (manifest.other, config.other),
        "val_fraction": (manifest.val_fraction, config.val_fraction),
        "classes": (manifest.class_source, (config.classes if has_classes else "teacher") if manifest.topk else "data"),
    }
    given = {key: pair for key, pair in pairs.items() if key in config.model_fields_set}
    refuse_changes(store.folder, given | recipe_changes(config, manifest))
