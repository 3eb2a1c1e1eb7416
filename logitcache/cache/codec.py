"""A chunk of records as bytes: columns split into byte planes, compressed, and checksummed with their place."""

import zlib
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
import xxhash
from pydantic import BaseModel, ConfigDict, Field

MAX_CHUNK_BYTES = 1 << 26
Columns = dict[str, np.ndarray]  # name: [records, width]


class Column(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    dtype: Literal["int8", "int16", "int32", "float16", "float32"]
    width: Annotated[int, Field(ge=1, le=MAX_CHUNK_BYTES)]
    descending: bool = False  # rows are sorted, so the steps between neighbours compress better than the values

    @property
    def stored(self) -> np.dtype:
        return np.dtype(self.dtype).newbyteorder("<")


def record_bytes(layout: Sequence[Column]) -> int:
    return sum(column.width * column.stored.itemsize for column in layout)


def empty(layout: Sequence[Column], count: int) -> Columns:
    return {column.name: np.empty((count, column.width), column.stored) for column in layout}


def as_items(values: np.ndarray) -> np.ndarray:
    """[records, width] as one opaque item per record, which numpy gathers and scatters much faster."""
    return values.view(np.dtype((np.void, values.shape[1] * values.itemsize)))[:, 0]


def tag(place: str, payload: bytes | memoryview) -> bytes:
    return xxhash.xxh3_64_digest(payload, xxhash.xxh3_64_intdigest(place.encode()))


def encode(layout: Sequence[Column], columns: Columns, place: str) -> bytes:
    """`place` says where the chunk belongs. It is not stored, but decoding under another place fails."""
    packer, parts = zlib.compressobj(6, strategy=zlib.Z_RLE), []
    for column in layout:
        size = column.stored.itemsize
        bits = np.ascontiguousarray(columns[column.name].T, column.stored).view(f"<u{size}")  # [width, records]
        if column.descending:
            bits = np.diff(-bits, axis=0, prepend=np.zeros_like(bits[:1])).astype(f"<u{size}", order="C")
        for plane in bits.reshape(-1, 1).view(np.uint8).T:
            # A block per plane gives each its own Huffman code.
            parts += [packer.compress(plane.tobytes()), packer.flush(zlib.Z_BLOCK)]
    payload = b"".join([*parts, packer.flush()])
    return tag(place, payload) + payload


def decode(layout: Sequence[Column], data: bytes, count: int, place: str) -> Columns:
    """Raises ValueError unless `data` is exactly what `encode` gave for `count` records at this place."""
    payload, expected = memoryview(data)[8:], count * record_bytes(layout)
    if data[:8] != tag(place, payload):
        raise ValueError("a chunk's checksum is wrong")
    if expected > MAX_CHUNK_BYTES:
        raise ValueError(f"a chunk is larger than the limit of {MAX_CHUNK_BYTES:,} bytes")
    try:
        raw = np.frombuffer(zlib.decompressobj().decompress(payload, expected + 1), np.uint8)
    except zlib.error as error:
        raise ValueError("a chunk does not decompress") from error
    if len(raw) != expected:
        raise ValueError("a chunk has the wrong size")
    columns, start = {}, 0
    for column in layout:
        size, values = column.stored.itemsize, count * column.width
        octets = np.empty((values, size), np.uint8)
        for plane in range(size):
            octets[:, plane] = raw[start : start + values]
            start += values
        bits = octets.view(f"<u{size}").reshape(column.width, count)
        if column.descending:
            bits[0] = -bits[0]
            for row in range(1, column.width):
                np.subtract(bits[row - 1], bits[row], out=bits[row])
        columns[column.name] = np.ascontiguousarray(bits.view(column.stored).T)
    return columns
