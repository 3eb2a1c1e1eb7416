"""The shards of any cache: which ones it has, and their chunks."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from typing import Any, Protocol

import numpy as np

from logitcache.cache import codec, inventory
from logitcache.cache.codec import Column, Columns
from logitcache.cache.remote_shards import Prefetcher, RemoteShard
from logitcache.cache.shards import Cell, DamagedShard, Shard, cell_of
from logitcache.errors import CacheError
from logitcache.remote.url import Location, Url

GAPS = "gaps"  # an empty file among the shards, if some records are gaps
KEPT_CHUNKS = 40  # training shuffles 8 chunks of each of 4 epochs at a time

AnyShard = Shard | RemoteShard


class Layout(Protocol):
    """What every manifest says about its shards."""

    @property
    def columns(self) -> list[Column]: ...
    @property
    def chunk_rows(self) -> int: ...
    @property
    def shard_rows(self) -> int: ...


class Grid(ABC):
    maker = "`logitcache save`"  # what writes its shards

    def __init__(self, folder: Location, manifest: Layout, sizes: list[int]) -> None:
        """`sizes` are those of the segments."""
        self.folder, self.manifest, self.sizes = folder, manifest, sizes
        self.starts = np.cumsum([0, *sizes])
        self.kept_chunks = KEPT_CHUNKS
        self._chunks: OrderedDict[tuple[int, int], Columns] = OrderedDict()
        self._prefetcher = Prefetcher() if isinstance(folder, Url) else None
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process reads these very shards. Opening the folder again might find another cache."""
        return {**vars(self), "_chunks": OrderedDict()}

    @abstractmethod
    def place(self, cell: Cell) -> str:
        """What ties a shard to this cache and this cell."""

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

    def cell(self, segment: int, epoch: int, row: int) -> Cell:
        step, size = self.manifest.shard_rows, self.sizes[segment]
        start = min(row, size - 1) // step * step
        return Cell(segment, epoch, start, min(start + step, size))

    def cells(self, epoch: int) -> list[Cell]:
        step = self.manifest.shard_rows
        return [self.cell(n, epoch, row) for n, size in enumerate(self.sizes) for row in range(0, size, step)]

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

    def chunk(self, epoch: int, row: int) -> Columns:
        """The one that starts at this row."""
        # Popping and putting back keeps the order of use, and is safe between threads.
        chunk = self._chunks.pop((epoch, row), None)
        if chunk is None:
            segment = int(np.searchsorted(self.starts, row, "right")) - 1
            start = row - int(self.starts[segment])
            cell = self.cell(segment, epoch, start)
            if cell not in self.shards:
                raise CacheError(f"The shard {cell} is missing. {self.maker} makes it.", "missing_shard")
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

    def validate(self, columns: Columns) -> None:  # noqa: B027
        """Raises ValueError for records that make no sense. What they mean is known in `targets`."""


def open_shard(path: Location, place: str) -> AnyShard:
    return RemoteShard(path, place) if isinstance(path, Url) else Shard(path, place)
