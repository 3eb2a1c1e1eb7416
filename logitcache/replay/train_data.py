"""The views of a loader that may be served."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from logitcache.replay.pairing import Views
from logitcache.replay.view_loader import ViewLoader


@dataclass(frozen=True)
class TrainData:
    """What a run learns from."""

    loader: ViewLoader
    epochs: Sequence[int]  # those that it cycles through
    chunk_rows: int
    excluded: np.ndarray  # a mask over the samples

    @functools.cached_property
    def count(self) -> int:
        return int(np.count_nonzero(~self.excluded))

    def labels(self) -> np.ndarray:
        """Of the samples that it learns from; -1 where there is none."""
        return self.loader.samples.labels(self.loader.label_index)[~self.excluded]

    @property
    def has_labels(self) -> bool:
        return bool(self.loader.samples.labelled(self.loader.label_index)[~self.excluded].any())

    @property
    def has_gaps(self) -> bool:
        return bool(self.excluded.any()) or self.loader.has_gaps

    def usable(self, views: Views) -> np.ndarray:
        return ~self.loader.showing(views, self.excluded) & self.loader.stored(views)
