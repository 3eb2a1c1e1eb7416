"""An open cache folder: which records it holds, and reading them."""

from collections import OrderedDict
from typing import Any

import numpy as np

from logitcache import files
from logitcache.cache import codec, inventory, segments
from logitcache.cache.codec import Columns
from logitcache.cache.manifest import Manifest
from logitcache.cache.remote_shards import Prefetcher, RemoteShard
from logitcache.cache.shards import Cell, DamagedShard, Shard, cell_of
from logitcache.data.class_names import canonical
from logitcache.data.samples import Samples
from logitcache.errors import CacheError
from logitcache.remote.url import Location, Url

HEAD = "head.bin"
GAPS = "gaps"  # an empty file among the shards, if some records are gaps
KEPT_CHUNKS = 40  # training shuffles 8 chunks of each of 4 epochs at a time

AnyShard = Shard | RemoteShard


class Store:
    """Rows count through all segments in turn, each in the replay order of the epoch."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self.segments = segments.read_all(folder, self.manifest.samples)
        self.sizes = [len(segment.samples) for segment in self.segments]
        self.starts = np.cumsum([0, *self.sizes])
        self.kept_chunks = KEPT_CHUNKS
        self._chunks: OrderedDict[tuple[int, int], Columns] = OrderedDict()
        self._prefetcher = Prefetcher() if isinstance(folder, Url) else None
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process reads these very shards. Opening the folder again might find another cache."""
        return {**vars(self), "_chunks": OrderedDict(), "segments": None}

    def refresh(self) -> None:
        """Looks for shards again. Two writers may each have left a good one for a cell."""
        self.shards: dict[Cell, list[AnyShard]] = {}
        self.strays: list[Location] = []  # shards that have no place in this cache's grid
        paths = inventory.below(self.folder, "shards")
        self.has_gaps = any(path.name == GAPS for path in paths)
        for path in paths:
            if not (cell := cell_of(path.name)):
                continue
            if cell.segment < len(self.sizes) and cell == self.cell(cell.segment, cell.epoch, cell.start):
                self.shards.setdefault(cell, []).append(open_shard(path, self.place(cell)))
            else:
                self.strays.append(path)

    def forget_last_segment(self) -> None:
        del self.segments[-1], self.sizes[-1]
        self.starts = self.starts[:-1]
        self.shards = {cell: shards for cell, shards in self.shards.items() if cell.segment < len(self.sizes)}

    def cell(self, segment: int, epoch: int, row: int) -> Cell:
        step, size = self.manifest.shard_rows, self.sizes[segment]
        start = min(row, size - 1) // step * step
        return Cell(segment, epoch, start, min(start + step, size))

    def cells(self, epoch: int) -> list[Cell]:
        step = self.manifest.shard_rows
        return [self.cell(n, epoch, row) for n, size in enumerate(self.sizes) for row in range(0, size, step)]

    def place(self, cell: Cell) -> str:
        return f"{self.manifest.id}/{self.segments[cell.segment].digest}/{cell}"

    def lacking(self, epoch: int) -> list[Cell]:
        return [cell for cell in self.cells(epoch) if cell not in self.shards]

    def started_epochs(self) -> list[int]:
        return sorted({cell.epoch for cell in self.shards})

    def complete_epochs(self) -> list[int]:
        return [epoch for epoch in self.started_epochs() if not self.lacking(epoch)]

    def record_count(self) -> int:
        return sum(cell.end - cell.start for cell in self.shards)

    def disk_bytes(self) -> int:
        if isinstance(self.folder, Url):
            return sum(inventory.sizes(self.folder).values())
        total = 0
        for path in self.folder.rglob("*"):
            try:
                total += path.stat().st_size if path.is_file() else 0
            except FileNotFoundError:  # another writer's scratch file
                continue
        return total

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
            chunk = self._chunk(*divmod(int(chunks[chosen[0]]), 1 << 40))
            to, source = _sliced(chosen), _sliced(within[chosen])
            for name, values in columns.items():
                codec.as_items(values)[to] = codec.as_items(chunk[name])[source]
        return columns

    def _chunk(self, epoch: int, row: int) -> Columns:
        # Popping and putting back keeps the order of use, and is safe between threads.
        chunk = self._chunks.pop((epoch, row), None)
        if chunk is None:
            segment = int(np.searchsorted(self.starts, row, "right")) - 1
            start = row - int(self.starts[segment])
            cell = self.cell(segment, epoch, start)
            if cell not in self.shards:
                raise CacheError(f"The shard {cell} is missing. `logitcache save` makes it.", "missing_shard")
            if self._prefetcher:
                self._prefetcher.reading(epoch, self.shards)
            chunk = self.decode(self.shards[cell][0], cell, start)
        self._chunks[epoch, row] = chunk
        while len(self._chunks) > self.kept_chunks:
            self._chunks.popitem(last=False)
        return chunk

    def decode(self, shard: AnyShard, cell: Cell, start: int) -> Columns:
        manifest = self.manifest
        number, count = (start - cell.start) // manifest.chunk_rows, min(manifest.chunk_rows, cell.end - start)
        try:
            columns = codec.decode(manifest.columns, shard.chunk(number), count, f"{shard.place}/{number}")
            self.validate(columns)
        except ValueError as error:
            raise DamagedShard(shard.path, error) from error
        return columns

    def validate(self, columns: Columns) -> None:
        """Raises ValueError for records that make no sense. What they mean is known in `targets`."""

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


def open_shard(path: Location, place: str) -> AnyShard:
    return RemoteShard(path, place) if isinstance(path, Url) else Shard(path, place)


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
