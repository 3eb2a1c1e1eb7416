"""Makes each item of somebody else's data set a function of the seed, the epoch and its index."""

import contextlib
import functools
import random
import struct
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

MOST_ITEMS = 256  # a longer list or dict holds samples, not transforms
MOST_DEPTH = 24
_SKIPPED = (str, bytes, int, float, type, types.ModuleType, np.ndarray, torch.Tensor)

Undo = Callable[[], Any]


class Seeded(torch.utils.data.Dataset[Any]):
    """Its keys are (epoch, index)."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self.dataset, self.seed = dataset, seed

    def __getstate__(self) -> dict[str, Any]:
        """A transform may make itself new generators as it is unpickled, so a copy looks for them again."""
        return {"dataset": self.dataset, "seed": self.seed}

    @functools.cached_property
    def _generators(self) -> list[Any]:
        return [random, np.random, torch.default_generator, *generators_in(self.dataset, set(), MOST_DEPTH)]

    def __getitem__(self, key: tuple[int, int]) -> Any:
        with seeded(self._generators, self.seed, *key):
            return self.dataset[key[1]]


@contextlib.contextmanager
def seeded(generators: list[Any], *coordinates: int) -> Iterator[None]:
    """Each generator gets a seed of its own, and afterwards is as it was. Caches depend on these exact seeds."""
    place = struct.pack(f"<{len(coordinates)}Q", *coordinates)
    undo = [_reseed(each, xxhash.xxh3_64_intdigest(place, number)) for number, each in enumerate(generators)]
    try:
        yield
    finally:
        for step in reversed(undo):
            step()


def _reseed(generator: Any, seed: int) -> Undo:
    undo: Undo
    if isinstance(generator, torch.Generator):
        undo = functools.partial(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        undo = functools.partial(setattr, bits, "state", bits.state)
        bits.state = type(bits)(seed).state
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        undo = functools.partial(generator.set_state, generator.get_state(legacy=False))
        generator.seed(seed >> 32)
    else:
        undo = functools.partial(generator.setstate, generator.getstate())
        generator.seed(seed)
    return undo


def generators_in(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    """Those that an object holds, however deep in its attributes, transforms and closures."""
    if isinstance(value, _SKIPPED) or id(value) in seen or not depth:
        return
    seen.add(id(value))
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState | torch.Generator):
        if not isinstance(value, random.SystemRandom):
            yield value
        return
    for part in _parts(value):
        yield from generators_in(part, seen, depth - 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        return [] if len(value) > MOST_ITEMS else list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, types.FunctionType):
        return [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
    return [part for _, part in sorted(getattr(value, "__dict__", {}).items())]
