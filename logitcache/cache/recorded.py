"""A cache from `record`: named outputs for each item of a data set that only its owner can read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from logitcache import files
from logitcache.cache import manifest as manifests
from logitcache.cache.codec import MAX_CHUNK_BYTES, Column, record_bytes
from logitcache.cache.grid import Grid
from logitcache.cache.local import Local
from logitcache.cache.shards import Cell
from logitcache.config.fields import Count, Seed
from logitcache.errors import ConfigError
from logitcache.remote.url import Location

STORES = r"fp16|int8|top[1-9]\d*"
SKETCH = 16  # numbers
FINGERPRINT = [Column(name="hashes", dtype="int32", width=4), Column(name="sketch", dtype="float32", width=SKETCH)]
SMALLEST_SCALED = 32  # values that share a scale in int8
FEWEST_SHARD_ROWS, SHARDS_TO_SHARE = 512, 64

Classifiers = TypeVar("Classifiers")


class Output(BaseModel):
    """What is stored of one of the teacher's tensors."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    shape: tuple[Count, ...]  # of one item
    store: Annotated[str, Field(pattern=f"^({STORES})$")]

    @property
    def topk(self) -> int:
        """0 if it is stored whole."""
        return min(int(self.store[3:]), self.shape[0]) if self.store.startswith("top") else 0

    @property
    def columns(self) -> list[Column]:
        size = math.prod(self.shape)
        parts: dict[str, tuple[Any, int]] = {"values": ("float16", size)}
        if self.topk:
            width, bits = (
                self.topk * size // self.shape[0],
                next(n for n in (8, 16, 32) if self.shape[0] <= 2 ** (n - 1)),
            )
            parts = {"classes": (f"int{bits}", width), "shares": ("int8", width)}
        elif self.store == "int8":
            by_row = self.shape and size >= SMALLEST_SCALED * self.shape[0]
            parts = {"values": ("int8", size), "scales": ("float32", self.shape[0] if by_row else 1)}
        return [Column(name=f"{self.name}.{part}", dtype=dtype, width=width) for part, (dtype, width) in parts.items()]


class RecordedManifest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[4] = 4
    id: str = ""  # a checksum of the rest
    items: Count
    seed: Seed
    outputs: Annotated[list[Output], Field(min_length=1)]
    shard_rows: Annotated[int, Field(ge=1, le=manifests.SHARD_ROWS)]
    fingerprints: list[bytes]  # of a few items
    response: list[list[float]]  # for each output, some of the teacher's numbers for those items

    @property
    def chunk_rows(self) -> int:
        """A shuffled epoch reads one item at a time."""
        return 1

    @cached_property
    def columns(self) -> list[Column]:
        return columns_of(self.outputs)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if any(each.store.startswith("top") and not each.shape for each in self.outputs):
            raise ValueError("an output has no classes to rank")
        if self.shard_rows * record_bytes(self.columns) > MAX_CHUNK_BYTES:
            raise ValueError(f"its shards are larger than the limit of {MAX_CHUNK_BYTES:,} bytes")
        return self

    @classmethod
    def new(cls, **fields: Any) -> Self:
        """Small data gets small shards, which ranks and parts can share out."""
        most = min(manifests.SHARD_ROWS, manifests.SHARD_BYTES // record_bytes(columns_of(fields["outputs"])))
        rows = max(1, min(most, max(FEWEST_SHARD_ROWS, fields["items"] // SHARDS_TO_SHARE)))
        draft = cls(**fields, shard_rows=rows)
        return draft.model_copy(update={"id": files.checksum(files.pack(draft.model_dump()))})

    @classmethod
    def read(cls, folder: Location) -> Self:
        if not manifests.is_recording(fields := manifests.fields_in(folder)):
            raise ConfigError(
                f"{folder} is a cache from `logitcache save`. Read it with `logitcache.Cache`, or give another folder."
            )
        return manifests.validated(cls, fields, folder)

    def write(self, folder: Location) -> None:
        """Does nothing if another writer was first."""
        files.write_atomic(folder / manifests.NAME, files.seal(self.model_dump()), overwrite=False)


def columns_of(outputs: list[Output]) -> list[Column]:
    return [*FINGERPRINT, *(column for output in outputs for column in output.columns)]


@dataclass(frozen=True)
class RecordResult:
    """What `record` returns, and `inspect` for its cache."""

    cache: str
    samples: int
    """The length of the data set."""
    epochs: int
    """Complete ones."""
    incomplete_epochs: list[int]
    records: int
    bytes: int
    seed: int
    outputs: dict[str, dict[str, Any]]
    """By name: the `shape` of one item's, and how it is stored."""
    new_records: int = 0
    """Items that the teacher saw in this call."""


class Recording(Grid):
    """Row n of an epoch is item n."""

    maker = "`logitcache.record`"
    manifest: RecordedManifest

    def __init__(self, folder: Location, manifest: RecordedManifest | None = None) -> None:
        manifest = manifest or RecordedManifest.read(folder)
        super().__init__(folder, manifest, [manifest.items])
        self.kept_chunks = 0

    def place(self, cell: Cell) -> str:
        return f"{self.manifest.id}/{cell}"

    def result(self, new_records: int = 0) -> RecordResult:
        complete, begun = self.complete_epochs(), {*range(Local.read(self.folder).epochs), *self.started_epochs()}
        return RecordResult(
            cache=str(self.folder),
            samples=self.manifest.items,
            epochs=len(complete),
            incomplete_epochs=sorted(begun.difference(complete)),
            records=self.record_count(),
            bytes=self.disk_bytes(),
            seed=self.manifest.seed,
            outputs={each.name: {"shape": list(each.shape), "store": each.store} for each in self.manifest.outputs},
            new_records=new_records,
        )


def open_either(folder: Location, of_save: Callable[[Location], Classifiers]) -> Classifiers | Recording:
    return Recording(folder) if manifests.is_recording(manifests.fields_in(folder)) else of_save(folder)
