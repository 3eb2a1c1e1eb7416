"""What is reviewed: a cache's photos and embeddings, and the files in which the answers are kept."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from logitcache import console
from logitcache.cache.local import Local
from logitcache.config.prompts import Prompts, prompts_of
from logitcache.config.review import ReviewConfig
from logitcache.config.teacher import PromptConfig
from logitcache.data.media import decode, images
from logitcache.data.tables.label_file import LabelFile, resolved
from logitcache.errors import ConfigError
from logitcache.models import loading
from logitcache.models.teachers.cache_teachers import remembered
from logitcache.replay import draws, open_cache
from logitcache.replay.view_loader import ViewLoader
from logitcache.stages.build import project
from logitcache.stages.build.photos import FROM_THE_LIST
from logitcache.targets.embeddings import Embeddings
from logitcache.targets.store import TargetStore

MOST_PHOTOS, MOST_EPOCHS = 500_000, 4


class Subject:
    """Photos are numbered in a fixed random order. Copies of one file count as one photo."""

    def __init__(self, config: ReviewConfig) -> None:
        self.project = config.project
        built = _built(config.project) if config.project else {}
        self.settings: dict[str, Any] = built.get("settings", {})  # of the project's last `build`
        self.cache = config.project / built["cache"] if config.project else config.cache
        self.store = store = TargetStore(self.cache)
        _require_reviewable(store)
        beside = config.project / project.LABELS if config.project else Path(f"{self.cache}-labels.csv")
        self.labels = config.labels or Path(self.settings.get("labels") or beside)
        self.names = config.project / project.NAMES if config.project else self.labels.with_suffix(".names.json")
        self.teacher = remembered(store.folder, Local.read(store.folder))[0]
        self.other: str | None = self.settings.get("other") or store.manifest.other
        first = built.get("names") and PromptConfig(class_names=self.cache.with_name(built["names"]), other=self.other)
        self.prompts = prompts_of(first) if first else self._teachers_prompts()

        given = (config.data, config.unlabelled) if config.data or config.unlabelled else self._last_built(built)
        self.sources = open_cache.data_paths(store, *given)
        located = open_cache.find_images(store, *given)
        everything, self._roots = located.samples, located.roots
        loader, hashes = open_cache.view_loader(store, located), everything.rows["hash"]
        embeddings, usable = _embeddings(store, loader)
        usable[located.lost] = False
        if len(located.lost):
            console.warn(f"{len(located.lost):,} of the cache's photos have changed or gone, and are left out.")
        if not usable.any():
            raise ConfigError(f"None of the photos of {self.cache} is there. Pass --data if they have moved.")
        firsts = np.flatnonzero(usable)[np.unique(hashes[usable], return_index=True)[1]]
        chosen = firsts[np.argsort(draws.hashed(hashes[firsts]))]
        self.samples, self.embeddings = everything.take(chosen), embeddings[chosen]
        self.ids = [f"{own:016x}" for own in hashes[chosen].tolist()]
        self.place_of = {own: n for n, own in enumerate(self.ids)}
        self.files: list[list[str]] = [[] for _ in self.ids]
        self.own_labels: dict[int, str] = {}  # those that the data has beside the list
        is_the_list = isinstance(self.sources[0], Path) and resolved(str(self.sources[0])) == resolved(str(self.labels))
        joined = LabelFile(self.cache.with_name(built["list"])).read() if built.get("list") else {}
        copied = {file for file, mark in joined.items() if mark.note == FROM_THE_LIST}
        for file, own, label, is_usable in zip(
            self._files(everything), hashes.tolist(), everything.label_names(), usable
        ):
            if is_usable:
                self.files[photo := self.place_of[f"{own:016x}"]].append(file)
                if label is not None and not is_the_list and file not in copied:
                    self.own_labels[photo] = str(label)

    def _last_built(self, built: dict[str, Any]) -> tuple[Any, Sequence[Any]]:
        """The data and the unlabelled photos. A project's cache may remember older places and labels."""
        data = ReviewConfig(data=self.settings.get("data")).data
        if built.get("list"):
            return self.cache.with_name(built["list"]), [data]
        return (data, []) if built.get("has_labels") else (None, [data] if data else [])

    def _teachers_prompts(self) -> Prompts | None:
        folder = loading.split_path(self.teacher)[1]
        of_probe = folder and loading.read_notes(folder).get("identity", {}).get("prompts")
        return Prompts(**of_probe) if of_probe else self.store.manifest.teachers[0].prompts

    def _files(self, samples: Any) -> list[str]:
        files, keys = [""] * len(samples), list(samples.keys)
        for origin, root in enumerate(self._roots):
            own = np.flatnonzero(samples.rows["origin"] == origin).tolist()
            if own and not os.path.isdir(root.name):
                raise ConfigError(
                    f"A list of labels names files on this machine, and these photos are in {root.name}. Unpack or "
                    "download them, and give that folder with --data or --unlabelled."
                )
            for n, file in zip(own, root.addresses(keys[n] for n in own)):
                files[n] = resolved(file)
        return files

    def picture(self, photo: int, side: int) -> bytes:
        """A JPEG no longer than `side`, from bytes that are proved to be the cache's."""
        row = self.samples.rows[photo]
        height, width = decode.decoded_shape(row["height"][None], row["width"][None], side)
        image = Image.fromarray(images.decoded(self._roots, self.samples.keys[photo], row, (height[0], width[0])))
        image.thumbnail((side, side))
        image.save(data := io.BytesIO(), "JPEG", quality=88)
        return data.getvalue()


def _built(folder: Path) -> dict[str, Any]:
    state = project.read_state(folder) if (folder / project.STATE).is_file() else {}
    if not state.get(project.FOR_REVIEW, {}).get("value", {}).get("cache"):
        raise ConfigError(f"No teacher has seen the photos of {folder}. Run `logitcache build` with that --project.")
    return state[project.FOR_REVIEW]["value"]


def _require_reviewable(store: TargetStore) -> None:
    manifest = store.manifest
    if manifest.multi_label or manifest.recipe.modality != "image":
        raise ConfigError(f"`review` gives each photo one class, and {store.folder} holds tags or clips.")
    if not manifest.embeddings or not store.complete_epochs():
        raise ConfigError(
            f"`review` fits a head on stored embeddings, and {store.folder} has no complete epoch of them. "
            "Save a cache with -c embeddings --set augment=plain."
        )
    if sum(store.sizes) > MOST_PHOTOS:
        raise ConfigError(f"{sum(store.sizes):,} photos are over the limit of {MOST_PHOTOS:,}. Review a part of them.")


def _embeddings(store: TargetStore, loader: ViewLoader) -> tuple[Tensor, np.ndarray]:
    """Each sample's, and whether it has any. Of augmented views it is a mean, in which mixed ones count little."""
    kind, count = store.layout.find(Embeddings), len(loader.samples)
    assert kind
    sums, weights = torch.zeros(count, kind.size), torch.zeros(count, 1)
    for epoch in store.complete_epochs()[:MOST_EPOCHS]:
        views = loader.pairing.views_of(epoch, np.arange(count))
        columns = store.read_with_gaps(views.epochs, views.rows, loader.pairing.draw(views).seeds)
        weight = torch.from_numpy(loader.stored(views) * (loader.mixed(views).mixes.ratio ** 8 + 1e-6)).float()[:, None]
        sums += weight * kind.values({name: torch.from_numpy(values) for name, values in columns.items()})
        weights += weight
    return sums / weights.clamp(min=1e-12), weights[:, 0].numpy() > 0
