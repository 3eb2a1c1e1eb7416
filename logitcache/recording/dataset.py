"""`Replay`: a data set's items exactly as the teacher saw them, with what it said."""

import operator
import os
import warnings
from typing import Any

import torch
from torch import Tensor

from logitcache.cache.recorded import Recording
from logitcache.config.recording import RecordConfig
from logitcache.errors import CacheError
from logitcache.recording import fingerprints, formats
from logitcache.recording.seeding import Seeded


class Replay(torch.utils.data.Dataset[tuple[Any, dict[str, Tensor]]]):
    """Item n is `dataset[n]` in the current epoch, and a dict of the teacher's outputs for it in float32."""

    def __init__(self, dataset: Any, cache: str | os.PathLike[str] = "cache") -> None:
        text: Any = os.fspath(cache)  # a Path would take a slash out of a URL
        self._store = store = Recording(RecordConfig(cache=text).cache.absolute())
        require_length(store, dataset)
        self._stored = store.complete_epochs()
        if not self._stored:
            raise CacheError(f"{cache} has no complete epoch. `logitcache.record` carries on.", "incomplete_epoch")
        self._items = Seeded(dataset, store.manifest.seed)
        self._outputs = [(each, [column.name for column in each.columns]) for each in store.manifest.outputs]
        self._state = torch.tensor([self._stored[0], 0]).share_memory_()  # the epoch and the items served

    @property
    def epochs(self) -> int:
        """How many are stored."""
        return len(self._stored)

    def set_epoch(self, epoch: int) -> None:
        """Reaches persistent workers. Epochs beyond the stored ones cycle through them."""
        self._state.copy_(torch.tensor([self._stored[operator.index(epoch) % self.epochs], 0]))

    def __len__(self) -> int:
        return self._store.manifest.items

    def __getitem__(self, index: int) -> tuple[Any, dict[str, Tensor]]:
        state, index = self._state.numpy(), range(len(self))[index]
        epoch, state[1] = int(state[0]), state[1] + 1
        if state[1] > 1.5 * len(self) + 64 and self.epochs > 1:
            warnings.warn(f"Replay repeats epoch {epoch}. Call set_epoch(epoch) before each one.", stacklevel=2)
        record, item = self._store.chunk(epoch, index), self._items[epoch, index]
        if not fingerprints.matches(item, record):
            raise changed_item(self._store, epoch, index)
        return item, {each.name: formats.decode(each, [record[n] for n in names]) for each, names in self._outputs}


def require_length(store: Recording, dataset: Any) -> None:
    if len(dataset) != store.manifest.items:
        raise CacheError(
            f"{store.folder} was recorded from {store.manifest.items:,} items, and this data set has {len(dataset):,}. "
            "Give that data set, or record into another folder.",
            "samples",
        )


def changed_item(store: Recording, epoch: int, index: int) -> CacheError:
    return CacheError(
        f"Item {index} of epoch {epoch} is not what the teacher of {store.folder} saw. Its file, the items' order "
        "or a transform has changed, or the data set has randomness that cannot be seeded. Restore the data set, or "
        "record into another folder.",
        "changed_image",
    )
