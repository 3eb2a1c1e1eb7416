"""The public face of a cache."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from logitcache import console
from logitcache.cache import codec
from logitcache.config.commands import CheckConfig
from logitcache.config.fields import parse_size
from logitcache.config.runtime import LoaderConfig
from logitcache.errors import CacheError, ConfigError, some
from logitcache.remote.url import is_location
from logitcache.replay import open_cache, probes
from logitcache.replay.loader import Dataset, Loader
from logitcache.replay.pairing import Views
from logitcache.replay.plan import ViewSpec
from logitcache.replay.stream import ViewStream
from logitcache.replay.train_data import TrainData
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime.devices import pick_device
from logitcache.runtime.processes import WorkerOptions
from logitcache.runtime.ranks import World
from logitcache.targets.store import TargetStore

_STEP = 1 << 15


@dataclass(frozen=True)
class Records:
    """One epoch's records, in the order of `Cache.keys`."""

    seeds: np.ndarray
    """int32 [N]."""
    indices: np.ndarray
    """int16 [N, k], likeliest first; int32 above 32,768 classes."""
    probs: np.ndarray
    """float16 [N, k]."""
    log_tail: np.ndarray
    """float16 [N]: the log of the mass that `probs` leaves out. Of sigmoids, that mass is their sum."""
    embeddings: np.ndarray
    """float32 [N, D]; D is 0 if the cache holds none."""


class Cache:
    """Opens a cache for reading. `data` and `unlabelled` are for images that have moved.

    The images are needed by `loader` and `dataset` only.
    """

    def __init__(self, path: str | os.PathLike[str] = "cache", data: Any = None, *, unlabelled: Any = ()) -> None:
        text: Any = os.fspath(path)  # a Path would take a slash out of a URL
        given = CheckConfig(cache=text, data=data, unlabelled=unlabelled)
        self._store = TargetStore(given.cache.absolute())
        self._data, *self._unlabelled = (s.absolute() if is_location(s) else s for s in (given.data, *given.unlabelled))
        self._streams: dict[tuple[torch.device, float | None], ViewStream] = {}
        self.complete_epochs: list[int] = self._store.complete_epochs()
        """The numbers of the epochs that can be read."""

    @functools.cached_property
    def keys(self) -> Sequence[str]:
        """Each sample's path when it was saved, relative to its data folder."""
        return open_cache.stored_samples(self._store).keys

    @property
    def classes(self) -> list[str]:
        return list(self._store.manifest.classes)

    @property
    def task(self) -> str:
        """`multilabel` if the soft targets are sigmoids and the labels several-hot, else `single`."""
        return self._store.manifest.task

    @property
    def epochs(self) -> int:
        """How many epochs are complete."""
        return len(self.complete_epochs)

    @property
    def topk(self) -> int:
        """0 for a headless teacher."""
        return self._store.manifest.topk

    @property
    def embedding_size(self) -> int:
        """0 if the cache holds no embeddings."""
        return self._store.manifest.embedding_size

    @property
    def img_size(self) -> tuple[int, int]:
        """The height and width at which the teacher saw the views."""
        return self._store.manifest.size

    @property
    def modality(self) -> str:
        """`image`, `audio` or `video`."""
        return self._store.manifest.recipe.modality

    @property
    def sample_rate(self) -> int | None:
        """That of `Batch.audio`. None for images."""
        return self._store.manifest.recipe.decode_rate

    def __repr__(self) -> str:
        return f"<Cache {self._store.folder}: {sum(self._store.sizes):,} samples, {self.epochs} epochs, k={self.topk}>"

    def records(self, epoch: int) -> Records:
        self._require(epoch)
        store, pairing, count = self._store, open_cache.pairing_of(self._store), sum(self._store.sizes)
        columns = codec.empty(store.manifest.columns, count)
        for start in range(0, count, _STEP):
            views = Views.of(epoch, np.arange(start, min(start + _STEP, count)))
            positions, seeds = pairing.draw(views)
            for name, values in (store.read_with_gaps if store.has_gaps else store.read)(
                views.epochs, views.rows, seeds
            ).items():
                codec.as_items(columns[name])[positions] = codec.as_items(values)
        columns = store.layout.summarised(columns)
        none = np.zeros((count, 0), np.float16)
        return Records(
            seeds=columns["seed"][:, 0],
            indices=columns.get("indices", none.astype(np.int16)),
            probs=columns.get("probs", none),
            log_tail=columns["log_tail"][:, 0] if self.topk else np.zeros(count, np.float16),
            embeddings=columns.get("embedding", none) * columns.get("embedding_scale", none.astype(np.float32)),
        )

    def loader(
        self,
        epoch: int = 0,
        batch_size: int = 64,
        img_size: int | tuple[int, int] | None = None,
        workers: int = 0,
        *,
        rank: int = 0,
        world_size: int = 1,
        start_method: str | None = None,
        decoded_mb: float | None = None,
        device: str | torch.device | None = None,
    ) -> Loader:
        """The fast path: this rank's share of an epoch, in shuffled batches of `batch_size`.

        With a `device`, the batches are there, and are rendered there if it can do that.
        """
        self._require(epoch)
        if batch_size < 1 or workers < 0 or not 0 <= rank < world_size:
            raise ConfigError("A loader needs batch_size >= 1, workers >= 0 and 0 <= rank < world_size.")
        views, lost = self._opened
        renderer: ViewLoader | ViewStream = views
        if device is None:
            views.keep_decoded(decoded_mb)
        else:
            renderer = self._stream(pick_device(str(device)), decoded_mb)
        usable = TrainData(views, (), 0, lost).usable if views.has_gaps else None
        options = WorkerOptions(workers, start_method, pinned=torch.cuda.is_initialized())
        specs, world = self._specs(img_size), World(rank, world_size)
        return Loader(views, renderer, self.complete_epochs, epoch, batch_size, specs, options, world, usable)

    def dataset(
        self,
        epoch: int | None = None,
        img_size: int | tuple[int, int] | None = None,
        *,
        temperature: float = 1.0,
        embeddings: bool = False,
    ) -> Dataset:
        """A map-style dataset of (image, soft target), or (image, embedding). It starts at the first complete epoch."""
        epoch = min(self.complete_epochs, default=0) if epoch is None else epoch
        self._require(epoch)
        if self._views.has_gaps:
            raise CacheError(
                f"`save --skip-changed` has left views out of {self._store.folder}, and a dataset needs one for every "
                "key. Use Cache.loader, which passes over them.",
                "missing_image",
            )
        return Dataset(
            self._views, self.complete_epochs, epoch, self._specs(img_size)[0], None if embeddings else temperature
        )

    @functools.cached_property
    def _opened(self) -> tuple[ViewLoader, np.ndarray]:
        """The views, and a mask of the lost samples. Only a cache that has gone on without some may have any."""
        probes.verify(self._store.manifest)
        located = open_cache.find_images(self._store, self._data, self._unlabelled)
        for problem in open_cache.image_problems(located):
            if not self._store.has_gaps or len(located.lost) == len(located.samples):
                raise problem
            console.warn(f"{problem} The loader leaves their views out.")
        open_cache.notices(self._store, located)
        return open_cache.view_loader(self._store, located), np.isin(np.arange(len(located.samples)), located.lost)

    @property
    def _views(self) -> ViewLoader:
        return self._opened[0]

    def _stream(self, device: torch.device, decoded_mb: float | None) -> ViewStream:
        """One for all loaders on a device, so that its resident images last from epoch to epoch."""
        if (device, decoded_mb) not in self._streams:
            config = LoaderConfig(decoded_mb=decoded_mb)
            self._streams[device, decoded_mb] = ViewStream(
                self._views, device, config, repeats=True, interpreted_too=True
            )
        return self._streams[device, decoded_mb]

    def _specs(self, size: int | tuple[int, int] | None) -> tuple[ViewSpec, ...]:
        try:
            return self._views.all_specs(None if size is None else parse_size(size))
        except ValueError as error:
            raise ConfigError(f"Bad img_size: {error}.") from error

    def _require(self, epoch: int) -> None:
        if epoch not in self.complete_epochs:
            raise CacheError(
                f"Epoch {epoch} is not complete in {self._store.folder} "
                f"(complete: {some(self.complete_epochs, 10) or 'none'}). "
                "`logitcache save --epochs N` adds what is missing.",
                "incomplete_epoch",
            )
