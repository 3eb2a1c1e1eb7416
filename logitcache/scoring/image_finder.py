"""Finds the images on which models are calibrated and scored: those of `--data`, or else a cache's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from logitcache import console
from logitcache.cache import manifest
from logitcache.cache.local import Local
from logitcache.config.data import for_tags
from logitcache.config.presets import RUN_SETTINGS
from logitcache.config.runtime import LoaderConfig
from logitcache.config.shipping import ScoringConfig
from logitcache.data import discovery, shares
from logitcache.data.index import Index, index, with_sound
from logitcache.data.learnt import Learnt, unseen
from logitcache.data.listing import Listing, PixelRange, Root
from logitcache.data.locate import Located
from logitcache.data.samples import Samples
from logitcache.errors import CacheError, ConfigError, some
from logitcache.models import loading
from logitcache.models.formats import exported
from logitcache.models.model import Model
from logitcache.replay import cache_data, open_cache
from logitcache.scoring.inputs import Pictures
from logitcache.targets.store import TargetStore
from logitcache.text import read_yaml


@dataclass(frozen=True)
class Images:
    samples: Samples  # in order of their hashes, so the first are a random choice
    roots: Sequence[Root]
    description: str
    listings: Sequence[Listing] = ()  # they may know an order of the classes

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def has_labels(self) -> bool:
        return bool((self.samples.rows["label"] >= 0).any())

    def first(self, count: int) -> "Images":
        return replace(self, samples=self.samples.take(np.arange(min(count, len(self)))))

    def without_labels(self) -> "Images":
        return replace(self, samples=self.samples.without_labels())

    def batches(self, model: Model, size: int) -> Iterator[Tensor]:
        """Of a sound or a video, they hold the middle clip."""
        positions = range(len(self))
        pictures = Pictures(self.samples, self.roots, replace(model, scored_clips=1))
        for batch in pictures.batches([positions[n : n + size] for n in positions[::size]]):
            yield batch[:, 0] if model.clip else batch


class ImageFinder:
    def __init__(self, config: ScoringConfig, specs: Sequence[Any], models: Sequence[Model]) -> None:
        self._config = config
        self._specs = specs
        self._models = models
        self._loader = LoaderConfig(workers=getattr(config, "workers", None))

    @cached_property
    def store(self) -> TargetStore | None:
        """`--cache`; or else a run's own cache or the default one, if it has a model's classes."""
        if self._config.cache is not None:
            return TargetStore(self._config.cache)
        for folder in [*filter(None, map(_cache_of, self._specs)), Path("cache")]:
            if (folder / manifest.NAME).is_file():
                store = TargetStore(folder)
                if any(model.classes == store.manifest.classes or model.headless for model in self._models):
                    return store
        return None

    @cached_property
    def located(self) -> Located:
        """The cache's images. `--data` is asked for them only if they have moved."""
        assert self.store
        # Held-out images are among the files that the cache lacks, so the data must be listed.
        local = Local.read(self.store.folder).model_copy(update={"roots": []} if self._fraction() else {})
        try:
            data = None
            open_cache.data_paths(self.store, None, ())
        except CacheError:
            data = self._config.data
        settings = self._config if self._config.data is data else discovery.DEFAULTS
        located = open_cache.find_images(self.store, data, (), settings, local=local)
        if len(located.lost) == len(located.samples):
            raise open_cache.image_problems(located)[0]
        return located

    def training(self) -> Images | None:
        """Those of `--cache`, else the training part of `--data`, else those of a cache that was found."""
        return self._usable(self._training)

    def held_out(self) -> Images | None:
        """The validation part of `--data`, or all of it; or else the images that the cache's runs validate on."""
        images = self._usable(self._held_out)
        return images and self.unseen(images)

    def unseen(self, images: Images) -> Images:
        """Those that none of the models has learnt from, unless the training score is asked for."""
        if self._config.score_learnt:
            return images
        learnt = Learnt.of_models([model.notes for model in self._models])
        who = self._models[0].name if len(self._models) == 1 else "one of the models or more"
        return replace(images, samples=unseen(images.samples, images.roots, learnt, who))

    def _usable(self, find: Callable[[], Images | None]) -> Images | None:
        """If one model hears, all are scored on the videos that have sound."""
        try:
            images = find()
        except CacheError as error:
            if self._config.cache is not None or error.kind not in ("missing_image", "changed_image"):
                raise
            console.warn(f"Going on without the cache that was found. {error}")
            self.store = images = None
        if images and any(model.hears for model in self._models):
            return replace(images, samples=with_sound(Index(images.samples, {})).samples)
        return images

    def _training(self) -> Images | None:
        if self._config.cache is None and self._config.data is not None:
            images, is_split = self._given
            return (
                self._listed(discovery.find(self._config.data, self._config, quiet=True).listings)
                if is_split
                else images
            )
        if self.store is None:
            return None
        return Images(self.located.samples.take(self.present()), self.located.roots, f"images of {self.store.folder}")

    def _held_out(self) -> Images | None:
        if self._config.data is not None:
            return self._share_of(self._given[0])
        if self.store is None:
            return None
        description = f"validation images of {self.store.folder}"
        if fraction := self._fraction():
            outside = index(self.located.unknown, self._loader, refuse_dark=False).samples
            samples = Samples.join([outside, self.located.samples.take(self.present())])
            images = Images(samples, self.located.roots, description)
            if all(model.notes.get("holds_out") == "any" for model in self._models):  # they had too few labels
                images = images.without_labels()
            held = self._share(images, fraction)
            return replace(images, samples=images.samples.take(held)) if held.any() else None
        folder, local = self.store.folder, Local.read(self.store.folder)
        settings = cache_data.settings_for(folder, local, self.store.manifest, self._config)
        data = open_cache.data_paths(self.store, None, ())[0]
        found = cache_data.validation(self.store.manifest, None, data, self._loader, settings)
        return Images(*found, description) if found else None

    def present(self) -> np.ndarray:
        """Returns a mask of the cache's images that have not changed or gone."""
        return ~np.isin(np.arange(len(self.located.samples)), self.located.lost)

    def _fraction(self) -> float:
        """The share that none of the models was trained on. A smaller share lies within a larger one."""
        assert self.store
        stated = [share for share in map(_share_held_out, self._models) if share is not None]
        return self._config.val_fraction or max(self.store.manifest.val_fraction, min(stated, default=0))

    @cached_property
    def _given(self) -> tuple[Images, bool]:
        """The images of `--data` that `eval` would read, and whether they are the validation part of split data."""
        config = self._config
        tags = [name for model in self._models if model.output.multi_label for name in model.classes or ()]
        found = discovery.find(
            config.data, for_tags(config, tags) if tags else config, validation=not config.val_fraction
        )
        discovery.warn_of_unused(config, found.listings, [config.data])
        return self._listed(found.listings), found.has_validation and not config.val_fraction

    def _listed(self, listings: Sequence[Listing]) -> Images:
        name = discovery.name_of(self._config.data)
        discovery.require_images(listings, self._config.data)
        listings = discovery.with_pixel_range(listings, self._pixel_range())
        samples = index(listings, self._loader).samples
        if not len(samples):
            raise ConfigError(f"No image in {name} can be decoded.")
        return Images(samples, discovery.roots_of(listings), f"images of {name}", listings)

    def _share_of(self, images: Images) -> Images:
        if not (fraction := self._config.val_fraction):
            return images
        held = self._share(images, fraction)
        if not held.any():
            raise ConfigError(f"val_fraction={fraction} holds out none of the {len(images):,} {images.description}.")
        return replace(images, samples=images.samples.take(held), description=f"held-out {images.description}")

    def _share(self, images: Images, fraction: float) -> np.ndarray:
        return shares.held_out_from([model.notes for model in self._models], images.samples, images.roots, fraction)

    def _pixel_range(self) -> PixelRange | None:
        stated = [own for model in self._models if (own := model.notes.get("pixel_range"))]
        if not self._config.pixel_range and len(ranges := {tuple(each) for each in stated}) > 1:
            raise ConfigError(
                f"The models state different values of pixel_range: {some([str(list(r)) for r in sorted(ranges)])}. "
                "Give each to a command of its own, or set pixel_range to score all with one."
            )
        return self._config.pixel_range or next(iter(stated), None)


def _share_held_out(model: Model) -> float | None:
    is_file = isinstance(model.module, exported.Network)
    return (exported.runtime_of(model).metadata if is_file else model.notes).get("val_fraction")


def _cache_of(spec: Any) -> Path | None:
    """Returns the cache that a model's run was last started with."""
    folder = loading.split_path(str(spec))[1] if isinstance(spec, str | Path) else None
    if folder is None or not folder.is_dir() or not (folder.parent / RUN_SETTINGS).is_file():
        return None
    sections = read_yaml(folder.parent / RUN_SETTINGS)
    cache = sections.get("distill", {}).get("cache") if isinstance(sections, dict) else None
    if not cache:
        return None
    if (Path(cache) / manifest.NAME).is_file():
        return Path(cache)
    # The path is relative to where the run was started, which is usually a folder above it.
    return next((above / cache for above in folder.absolute().parents if (above / cache).is_dir()), None)
