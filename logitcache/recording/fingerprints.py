"""A few bytes by which an item is known again, although another decoder or processor has rounded its numbers."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from logitcache.cache.codec import Columns
from logitcache.cache.recorded import SKETCH
from logitcache.replay import draws

TOLERANCE = 0.03  # of an array's root mean square. Rounding gives under 0.01, and another crop or colour over 0.1
FEW_INTEGERS = 64  # up to so many are labels or indices, which no rounding changes
BLOCK, LANES = 1 << 18, 1024


def of(item: Any) -> Columns:
    """One row of the columns `FINGERPRINT`."""
    leaves = list(_leaves(item))
    return {"hashes": _hashes(leaves)[None], "sketch": _sketch(leaves)[None]}


def matches(item: Any, stored: Columns) -> bool:
    leaves = list(_leaves(item))
    same = _hashes(leaves) == stored["hashes"][0]
    if same.all() or not same[:2].all():
        return bool(same.all())
    return bool(np.linalg.norm(_sketch(leaves) - stored["sketch"][0]) <= TOLERANCE)


def to_bytes(fingerprint: Columns) -> bytes:
    return fingerprint["hashes"].tobytes() + fingerprint["sketch"].tobytes()


def from_bytes(data: bytes) -> Columns:
    return {"hashes": np.frombuffer(data[:16], "<i4")[None], "sketch": np.frombuffer(data[16:], "<f4")[None]}


def _leaves(item: Any) -> Iterator[bytes | np.ndarray]:
    """Bytes for what must stay exactly as it is, and arrays for what may be rounded."""
    if isinstance(item, torch.Tensor):
        item = (item.float() if item.dtype == torch.bfloat16 else item).numpy(force=True)
    elif dataclasses.is_dataclass(item):
        item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if isinstance(item, Mapping):
        item = sorted(item.items(), key=lambda pair: str(pair[0]))
    if isinstance(item, list | tuple):
        for part in item:
            yield from _leaves(part)
    elif isinstance(item, str | bytes):
        yield os.fsencode(item)
    elif isinstance(item, int | float) or hasattr(item, "__array_interface__"):
        array = np.asarray(item)
        yield str(array.shape).encode()
        if array.dtype.kind in "OUS":
            yield from _leaves(array.tolist() if array.ndim else str(array))
        elif array.dtype.kind in "iub" and array.size <= FEW_INTEGERS:
            yield array.astype("<i8").tobytes()
        else:
            yield array


def _hashes(leaves: list[bytes | np.ndarray]) -> np.ndarray:
    """Of the exact parts, and of the arrays. An item whose bits are the same needs no sketch."""
    exact, arrays = xxhash.xxh3_64(), xxhash.xxh3_64()
    for leaf in leaves:
        if isinstance(leaf, bytes):
            exact.update(leaf + b"\0")
        else:  # in the order of its memory, which spares a copy
            arrays.update(str(leaf.strides).encode())
            arrays.update(leaf.ravel("K").view(np.uint8).data)
    return np.frombuffer(exact.digest() + arrays.digest(), "<i4")


def _sketch(leaves: list[bytes | np.ndarray]) -> np.ndarray:
    """A CountSketch (Charikar et al., 2002) of each array at unit length, and of the logarithm of its scale.

    Two sketches lie about as far apart as the arrays do, relative to their length.
    """
    sketch, arrays = np.zeros(SKETCH), [leaf for leaf in leaves if isinstance(leaf, np.ndarray) and leaf.size]
    for number, array in enumerate(arrays):
        values = np.nan_to_num(np.real(array).astype(np.float64).ravel(), posinf=0, neginf=0)
        length, signs = float(np.sqrt(np.einsum("i,i", values, values))) + 1e-12, _signs()[number % LANES :]
        for start in range(0, len(values), BLOCK):
            signed = values[start : start + BLOCK] * signs[start // BLOCK % LANES :][: min(BLOCK, len(values) - start)]
            sketch += np.pad(signed, (0, -len(signed) % SKETCH)).reshape(-1, SKETCH).sum(0) / length
        sketch += np.log(length) * signs[BLOCK : BLOCK + SKETCH] / np.sqrt(SKETCH)
    return sketch.astype("<f4")


@functools.cache
def _signs() -> np.ndarray:
    return 1.0 - 2.0 * (draws.hashed(np.arange(BLOCK + 2 * LANES)) >> np.uint64(63))
