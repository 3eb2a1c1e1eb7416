"""Random numbers as pure functions of their coordinates. Every cache depends on these exact values."""

import enum
import functools
import math
from typing import Any

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Stream(enum.IntEnum):
    """What a draw is for. Each purpose has its own numbers, so switching one part off leaves the others alone."""

    SEED = 1
    GROUPS = 2
    PARTNER = 3
    CROP = 4
    PLACE = 5
    JITTER = 6
    OPERATIONS = 7
    ERASE = 8
    MIX = 9
    NOISE = 10
    ORDER = 11
    TORCH = 12
    GREY = 13
    TWIN = 14
    WIDTH = 15
    START = 32
    SOUND = 33


def scramble(words: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64 (Steele, Lea and Flood, 2014)."""
    words = words ^ words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def hashed(*coordinates: Any) -> np.ndarray:
    """uint64, broadcast over the coordinates, with at least one dimension."""
    state = np.zeros(1, np.uint64)
    for coordinate in coordinates:
        state = scramble(state + _GOLDEN + np.asarray(coordinate).astype(np.uint64))
    return state


def words(stream: Stream, seeds: np.ndarray, count: int) -> np.ndarray:
    """uint64 [count, len(seeds)]"""
    steps = np.arange(1, count + 1, dtype=np.uint64)[:, None] * _GOLDEN
    return scramble(hashed(stream, seeds.view(np.uint32)) + steps)


def uniform(bits: np.ndarray, low: float = 0.0, high: float = 1.0) -> np.ndarray:
    return (bits >> np.uint64(40)).astype(np.int32) * ((high - low) / 2**24) + low


def below(bits: np.ndarray, limit: Any) -> np.ndarray:
    """Integers from 0 to limit - 1."""
    return ((bits >> np.uint64(32)) * np.asarray(limit).astype(np.uint64) >> np.uint64(32)).astype(np.int64)


def log_uniform(bits: np.ndarray, low: float, high: float) -> np.ndarray:
    """Rounded to 20 binary places, beyond which maths libraries may disagree."""
    return np.rint(np.exp(uniform(bits, np.log(low), np.log(high))) * 2**20) / 2**20


def normal(bits: np.ndarray) -> np.ndarray:
    """Close to a standard normal: the sum of a word's eight bytes, centred and scaled."""
    total = np.ascontiguousarray(bits)[..., None].view(np.uint8).sum(-1, dtype=np.int64)
    return (total - 1020) / 43690**0.5


def beta(bits: np.ndarray, alpha: float) -> np.ndarray:
    """Beta(alpha, alpha), rounded to 256ths so that mixing in uint8 is exact."""
    return np.searchsorted(_beta_steps(alpha), (bits >> np.uint64(40)).astype(np.int64), "right") / 256


@functools.cache
def _beta_steps(alpha: float) -> np.ndarray:
    """The distribution function at the 256 rounding boundaries, in units of 2^-24, from its power series."""
    x = np.append((np.arange(128) + 0.5) / 256, 0.5)
    term, total = np.ones_like(x), np.ones_like(x)
    for n in range(400):
        term = term * x * (2 * alpha + n) / (alpha + 1 + n)
        total += term
    area = (4 * x * (1 - x)) ** alpha * total
    lower = np.rint(area[:-1] / area[-1] * 2**23).astype(np.int64)
    return np.concatenate([lower, 2**24 - lower[::-1]])


def permute(values: np.ndarray, size: int, keys: np.ndarray, *, inverse: bool = False) -> np.ndarray:
    """A keyed permutation of range(size), with one key or a key per value: a Feistel network."""
    side, result = math.isqrt(size - 1) + 1, values.astype(np.int64)

    def steps(key: np.ndarray, halves: np.ndarray, turn: int) -> np.ndarray:
        if len(key) == 1 and len(halves) > side:  # one key has only `side` different steps
            return steps(key, np.arange(side), turn)[halves]
        return below(scramble(key + (halves * 8 + turn).astype(np.uint64)), side)

    pending: Any = slice(None)
    while True:
        halves, key = list(np.divmod(result[pending], side)), keys if len(keys) == 1 else keys[pending]
        for turn in range(5, -1, -1) if inverse else range(6):
            step = steps(key, halves[1 - turn % 2], turn)
            moved = halves[turn % 2] + (side - step if inverse else step)
            halves[turn % 2] = moved - side * (moved >= side)
        result[pending] = halves[0] * side + halves[1]
        pending = np.flatnonzero(result >= size)  # the square is a little too large: walk on until inside
        if not len(pending):
            return result
