"""Makes each item of somebody else's data set a function of the seed, the epoch and its index."""

import contextlib
import functools
import random
import struct
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash

MOST_ITEMS = 256  # a longer list or dict holds samples, not transforms
MOST_DEPTH = 24
_SKIPPED = (str, bytes, int, float, type, types.ModuleType, np.ndarray, torch.Tensor)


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
        with self.kept():
            return self.drawn(*key)

    def kept(self) -> contextlib.AbstractContextManager[Any]:
        return kept(self._generators)

    def drawn(self, epoch: int, index: int) -> Any:
        """It leaves the generators changed, so it belongs within `kept`."""
        reseed(self._generators, self.seed, epoch, index)
        return self.dataset[index]


@contextlib.contextmanager
def kept(generators: list[Any]) -> Iterator[None]:
    """Afterwards each generator is as it was."""
    with contextlib.ExitStack() as undo:
        for each in generators:
            if isinstance(each, torch.Generator):
                undo.callback(each.set_state, each.get_state())
            elif isinstance(each, np.random.Generator):
                undo.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
            elif each is np.random or isinstance(each, np.random.RandomState):
                undo.callback(each.set_state, each.get_state(legacy=False))
            else:
                undo.callback(each.setstate, each.getstate())
        yield


def reseed(generators: list[Any], *coordinates: int) -> None:
    """Each generator gets a seed of its own. Caches depend on these exact seeds."""
    place = struct.pack(f"<{len(coordinates)}Q", *coordinates)
    for number, each in enumerate(generators):
        seed = xxhash.xxh3_64_intdigest(place, number)
        if isinstance(each, torch.Generator):
            each.manual_seed(seed)
        elif isinstance(each, np.random.Generator):
            each.bit_generator.state = type(each.bit_generator)(seed).state
        else:
            each.seed(seed >> 32 if each is np.random or isinstance(each, np.random.RandomState) else seed)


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
