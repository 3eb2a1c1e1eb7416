"""Which cache a run reads, and which of its images and epochs."""

from pathlib import Path
from typing import Any

from logitcache import console
from logitcache.cache import manifest as manifests
from logitcache.cache.local import Local
from logitcache.config.commands import DistillConfig, SaveConfig
from logitcache.errors import CacheError, ConfigError, some
from logitcache.stages.distill.loss_weights import matches_embeddings_unasked
from logitcache.stages.save import save
from logitcache.targets.store import TargetStore
from logitcache.training import methods
from logitcache.training.output.lock import VIEWS


def live_store(config: DistillConfig, output: Path) -> TargetStore:
    """The cache whose views to use; or, given --data and no --cache, one with no records in the run's folder."""
    if "cache" in config.model_fields_set or (config.data is None and not config.unlabelled):
        return TargetStore(config.cache)
    folder = output / VIEWS
    if not config.teacher and not (folder / manifests.NAME).exists():
        raise ConfigError("--live needs --teacher, or a --cache that remembers one.")
    # Keys of these names mean something else to `save`.
    own = {"epochs", "seed", "img_size", "frames", "graphs"}
    shared = (config.model_fields_set & SaveConfig.model_fields.keys()) - own
    settings = {key: getattr(config, key) for key in shared}
    if wanted := wanted_embeddings(config):
        settings["embeddings"] = wanted
    if not (folder / manifests.NAME).exists():
        settings.setdefault("embeddings", None)
    save(SaveConfig(cache=folder, epochs=0, **settings))
    return TargetStore(folder)


def with_modality_of(config: DistillConfig, store: TargetStore) -> DistillConfig:
    """Fills in the kind and length of the cache's clips. On a cache of videos, `-c audio` makes the student hear."""
    recipe = store.manifest.recipe
    if (config.modality, recipe.modality) == ("audio", "video"):
        config = config.model_copy(update={"modality": "video", "hears": True})
    unset = {"modality", "clip_seconds"} - config.model_fields_set
    return config.model_copy(update={key: getattr(recipe, key) for key in unset})


def wanted_embeddings(config: DistillConfig) -> str | None:
    """As `save` names it: "auto" if only optional objectives need them."""
    required = [name for name, given in config.extra_objectives.items() if not given.get("optional")]
    if "embeddings" in methods.needs(required, config.transforms):
        return "fp16"
    is_optional = "embeddings" in methods.needs(config.extra_objectives) or matches_embeddings_unasked(config)
    return "auto" if is_optional else None


def keep_to_own_images(store: TargetStore, resumed: dict[str, Any] | None) -> bool:
    """A resumed run leaves out what has been appended since it started. Returns whether there is any."""
    digests = [segment.digest for segment in store.segments]
    own = resumed["identity"].get("images") if resumed else None
    if own not in digests[:-1]:
        return False
    count = digests.index(own) + 1
    console.say(
        f"The run goes on without the {sum(store.sizes[count:]):,} image(s) appended since. A new run uses them."
    )
    while len(store.segments) > count:
        store.forget_last_segment()
    return True


def stored_epochs(store: TargetStore) -> list[int]:
    while not store.complete_epochs() and len(store.segments) > 1:
        console.warn(f"Leaving out the {store.sizes[-1]:,} appended image(s) that `logitcache save` has yet to finish.")
        store.forget_last_segment()
    stored = store.complete_epochs()
    if not stored:
        raise CacheError(f"{store.folder} has no complete epoch yet. `logitcache save` carries on.", "incomplete_epoch")
    if lacking := sorted({*range(Local.read(store.folder).epochs), *store.started_epochs()} - set(stored)):
        console.warn(f"Epoch(s) {some(lacking)} of the cache are incomplete. Using its {len(stored)} complete one(s).")
    if store.strays:
        console.warn(f"{store.strays[0]} is not part of this cache. Run `logitcache check`.")
    return stored
