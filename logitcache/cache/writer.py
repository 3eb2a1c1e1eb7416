"""Fills one shard. Records go to an append-only journal first, from which any later writer can carry on."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from logitcache import files
from logitcache.cache import codec, shards
from logitcache.cache.codec import Columns
from logitcache.cache.grid import GAPS, Grid
from logitcache.cache.shards import Cell
from logitcache.cache.store import gap_seeds
from logitcache.remote import spool
from logitcache.remote.url import Url

SYNC_SECONDS = 10


class ShardWriter:
    """`about` (precision, device, library versions) is kept in the shard for each writer that had a part in it."""

    def __init__(self, store: Grid, cell: Cell, about: dict[str, str]) -> None:
        self.store, self.cell, self.about = store, cell, about
        self._layout, self._place = store.manifest.columns, store.place(cell)
        self._columns = codec.empty(self._layout, cell.end - cell.start)
        self._filled = np.zeros(cell.end - cell.start, bool)
        self._writers: list[dict[str, str]] = []
        self._journal: BinaryIO | None = None
        self._synced = time.monotonic()
        for path in journals(store, cell):
            for entry in _entries(path):
                with contextlib.suppress(ValueError, KeyError, TypeError, IndexError):  # that batch is done again
                    rows = np.frombuffer(entry["rows"], "<u4")
                    self._keep(rows, codec.decode(self._layout, entry["records"], len(rows), self._place), entry["by"])

    def missing(self) -> np.ndarray:
        """Rows, counted from the shard's first."""
        return np.flatnonzero(~self._filled)

    def add(self, rows: np.ndarray, columns: Columns) -> None:
        self._keep(rows, columns, self.about)
        if self._journal is None:
            path = _journal_folder(self.store) / f"{self.cell}-{uuid.uuid4().hex}.log"
            path.parent.mkdir(parents=True, exist_ok=True)
            self._journal = open(path, "xb")  # noqa: SIM115
        records = codec.encode(self._layout, columns, self._place)
        entry = files.seal({"rows": rows.astype("<u4").tobytes(), "records": records, "by": self.about})
        self._journal.write(len(entry).to_bytes(4, "little") + entry)
        self._journal.flush()
        if time.monotonic() - self._synced > SYNC_SECONDS:
            os.fsync(self._journal.fileno())
            self._synced = time.monotonic()

    def add_gaps(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        """Fills rows whose views cannot be rendered with records that say so. They are not journalled."""
        files.write_atomic(self.store.folder / "shards" / GAPS, overwrite=False)
        columns = {name: np.zeros_like(values) for name, values in codec.empty(self._layout, len(rows)).items()}
        self._keep(rows, columns | {"seed": gap_seeds(seeds)[:, None]}, self.about)

    def finish(self) -> None:
        assert self._filled.all()
        step, folder = self.store.manifest.chunk_rows, self.store.folder / "shards"
        chunks = [
            codec.encode(
                self._layout, {n: c[start : start + step] for n, c in self._columns.items()}, f"{self._place}/{i}"
            )
            for i, start in enumerate(range(0, len(self._filled), step))
        ]
        shards.write(folder, self.cell, {"place": self._place, "writers": self._writers}, chunks, packed=step == 1)
        self.close()
        drop_journals(self.store, self.cell)

    def close(self) -> None:
        if self._journal:
            with contextlib.suppress(OSError):  # a full disk has been reported by `add`
                self._journal.close()
            self._journal = None

    def _keep(self, rows: np.ndarray, columns: Columns, about: dict[str, str]) -> None:
        for name, values in self._columns.items():
            values[rows] = columns[name]
        self._filled[rows] = True
        if about not in self._writers:
            self._writers.append(about)


def _journal_folder(store: Grid) -> Path:
    """An object in a bucket cannot be appended to, so those journals stay on this machine."""
    return (spool.work_folder(store.folder) if isinstance(store.folder, Url) else store.folder) / "journals"


def journals(store: Grid, cell: Cell) -> list[Path]:
    return sorted(_journal_folder(store).glob(f"{cell}-*.log"))


def journalled(store: Grid) -> set[Cell]:
    names = (f"{path.name.rpartition('-')[0]}-{'0' * 16}.mdb" for path in _journal_folder(store).glob("*.log"))
    return {cell for cell in map(shards.cell_of, names) if cell}


def drop_journals(store: Grid, cell: Cell) -> None:
    for path in journals(store, cell):
        with contextlib.suppress(OSError):  # Windows keeps another writer's open file
            path.unlink()


def _entries(path: Path) -> Iterator[dict[str, Any]]:
    """The whole entries of a journal, whose end may be torn."""
    try:
        data = memoryview(path.read_bytes())
    except FileNotFoundError:
        return
    while length := int.from_bytes(data[:4], "little"):
        with contextlib.suppress(ValueError):
            yield files.unseal(data[4 : 4 + length])
        data = data[4 + length :]
