"""An open cache of a classifier: its sample lists, and the records of their views."""

from typing import Any

import numpy as np

from logitcache import files
from logitcache.cache import codec, segments
from logitcache.cache.codec import Columns
from logitcache.cache.grid import GAPS, Grid
from logitcache.cache.manifest import Manifest
from logitcache.cache.shards import Cell
from logitcache.data.class_names import canonical
from logitcache.data.samples import Samples
from logitcache.errors import CacheError
from logitcache.remote.url import Location

HEAD = "head.bin"


class Store(Grid):
    """Rows count through all segments in turn, each in the replay order of the epoch."""

    manifest: Manifest

    def __init__(self, folder: Location) -> None:
        manifest = Manifest.read(folder)
        self.segments = segments.read_all(folder, manifest.samples)
        super().__init__(folder, manifest, [len(segment.samples) for segment in self.segments])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"segments": None}

    def forget_last_segment(self) -> None:
        del self.segments[-1], self.sizes[-1]
        self.starts = self.starts[:-1]
        self.shards = {cell: shards for cell, shards in self.shards.items() if cell.segment < len(self.sizes)}

    def place(self, cell: Cell) -> str:
        return f"{self.manifest.id}/{self.segments[cell.segment].digest}/{cell}"

    def read(self, epochs: np.ndarray, rows: np.ndarray, seeds: np.ndarray) -> Columns:
        """`seeds` are those of the views that the caller renders. The records must have been made with the same."""
        columns = self._records(epochs, rows)
        if not len(wrong := np.flatnonzero(columns["seed"][:, 0] != seeds)):
            return columns
        first = wrong[0]
        if columns["seed"][first, 0] == gap_seeds(seeds[first]):
            raise CacheError(
                f"A view in epoch {epochs[first]} of {self.folder} has no target, since `save --skip-changed` left it "
                f"out. `distill` and `Cache.loader` pass over such views if the file shards/{GAPS} is there.",
                "missing_image",
            )
        raise CacheError(
            f"Epoch {epochs[first]} of {self.folder} holds records of other views than this installation draws. "
            "Run `logitcache check`.",
            "damaged_shard",
        )

    def stored(self, epochs: np.ndarray, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Which of these records are no gaps."""
        return self._records(epochs, rows)["seed"][:, 0] != gap_seeds(seeds)

    def read_with_gaps(self, epochs: np.ndarray, rows: np.ndarray, seeds: np.ndarray) -> Columns:
        """As `read`, but a gap is a record of zeros."""
        columns = self.read(epochs, rows, np.where(self.stored(epochs, rows, seeds), seeds, gap_seeds(seeds)))
        return {**columns, "seed": seeds[:, None]}

    def _records(self, epochs: np.ndarray, rows: np.ndarray) -> Columns:
        step = self.manifest.chunk_rows
        within = (rows - self.starts[np.searchsorted(self.starts, rows, "right") - 1]) % step
        chunks = epochs.astype(np.int64) << 40 | rows - within
        order = np.argsort(chunks, kind="stable")
        columns = codec.empty(self.manifest.columns, len(rows))
        for chosen in np.split(order, np.flatnonzero(np.diff(chunks[order])) + 1) if len(rows) else ():
            chunk = self.chunk(*divmod(int(chunks[chosen[0]]), 1 << 40))
            to, source = _sliced(chosen), _sliced(within[chosen])
            for name, values in columns.items():
                codec.as_items(values)[to] = codec.as_items(chunk[name])[source]
        return columns

    def head(self) -> np.ndarray | None:
        """The teacher's classifier as fp16 [classes, features], where the cache has one."""
        if self.manifest.head is None:
            return None
        path = self.folder / HEAD
        data = path.read_bytes() if path.is_file() else b""
        if (
            files.checksum(data) != self.manifest.head
            or not data
            or not self.manifest.topk
            or len(data) % (2 * len(self.manifest.classes))
        ):
            raise CacheError(f"{path} is missing or damaged. `logitcache save` writes it again.", "head")
        return np.frombuffer(data, "<f2").reshape(len(self.manifest.classes), -1)


def gap_seeds(seeds: np.ndarray) -> np.ndarray:
    """What a gap holds instead of its view's seed. A reader that knows no gaps refuses it, as another view's."""
    return ~seeds


def _sliced(indices: np.ndarray) -> Any:
    """A run of neighbours as a slice, which is copied in one go."""
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices


def stored_samples(store: Store) -> Samples:
    return Samples.join([segment.samples for segment in store.segments])


def label_index(manifest: Manifest) -> dict[str, int]:
    own = {canonical(name): number for number, name in enumerate(manifest.classes)}
    return own | manifest.aliases
