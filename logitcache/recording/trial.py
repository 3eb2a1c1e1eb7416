"""Tries the data set and the teacher on a few items, before anything is written."""

import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logitcache.cache.codec import MAX_CHUNK_BYTES, Columns, record_bytes
from logitcache.cache.recorded import STORES, Output, RecordedManifest, Recording, columns_of
from logitcache.errors import CacheError, ConfigError, some
from logitcache.recording import fingerprints
from logitcache.recording.dataset import changed_item
from logitcache.recording.seeding import Seeded, seeded

TRIED_ITEMS, TAUGHT_ITEMS = 32, 3
RESPONSE = 512  # numbers of each output
MOST_MOVED = 0.05  # of their spread. bf16 moves them by about 0.01

Key = tuple[int, int]  # an epoch and an index
Teach = Callable[[Any], Any]


@dataclass(frozen=True)
class Batches:
    """Loads lists of keys. Each comes back with its items as the teacher takes them, and their fingerprints."""

    items: Seeded
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, keys: list[Key]) -> tuple[list[Key], Any, Columns]:
        items = [self.items[key] for key in keys]
        prints = [fingerprints.of(item) for item in items]
        return keys, self.collate(items), {name: np.concatenate([each[name] for each in prints]) for name in prints[0]}

    def load(self, keys: Iterable[list[Key]], workers: int) -> Iterator[tuple[list[Key], Any, Columns]]:
        whole: Any = self
        return iter(torch.utils.data.DataLoader(whole, None, sampler=keys, num_workers=workers, collate_fn=_as_it_is))


def _as_it_is(batch: Any) -> Any:
    return batch


def _keys(count: int) -> list[Key]:
    """Spread over the data set. A small one is tried in several epochs."""
    spread = min(count, TRIED_ITEMS)
    return [(turn // spread, turn % spread * count // spread) for turn in range(TRIED_ITEMS)]


def require_seeded(batches: Batches, workers: int) -> list[bytes]:
    """Loads some items twice, in two orders and processes. Returns their fingerprints."""
    keys = _keys(len(batches.items.dataset))
    prints = {key: found for (key,), _, found in batches.load(([key] for key in reversed(keys)), min(workers, 2))}
    for key in keys:
        if not fingerprints.matches(batches.items[key], prints[key]):
            raise ConfigError(
                f"Item {key[1]} of the data set differs from one call to the next although its generators are seeded, "
                "so it could not be replayed. Draw only from `random`, `np.random` and `torch`, or from generators "
                "that are attributes of the data set or its transforms. Make none in `__getitem__`, as "
                "`np.random.default_rng()` does, and let no item depend on the time, the worker or earlier calls."
            )
    return [fingerprints.to_bytes(prints[key]) for key in keys]


def outputs_of(teacher: Teach, batch: Any, count: int) -> dict[str, Tensor]:
    said = teacher(batch)
    if not isinstance(said, Mapping) or not said:
        raise ConfigError(f"The teacher must return a dict of tensors by name, not a {type(said).__name__}.")
    for name, values in said.items():
        if not isinstance(name, str) or not isinstance(values, Tensor) or values.shape[:1] != (count,):
            found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ConfigError(f"The teacher's '{name}' must be a tensor with the batch of {count} first, not {found}.")
    return dict(said)


def ask(teacher: Teach, batches: Batches) -> dict[str, Tensor]:
    """Its outputs for the first few items. It must give them twice."""
    keys, answers = _keys(len(batches.items.dataset))[:TAUGHT_ITEMS], []
    for turn in range(2):
        with seeded([random, np.random, torch.default_generator], turn):
            answers.append(outputs_of(teacher, batches[keys][1], len(keys)))
    for name, values in answers[0].items():
        if _differ(_response(values), _response(answers[1][name])):
            raise ConfigError(f"The teacher gives another '{name}' each time for the same items. Call its .eval().")
    return answers[0]


def new_manifest(
    items: Seeded, prints: list[bytes], said: dict[str, Tensor], store: Mapping[str, str]
) -> RecordedManifest:
    if strangers := [name for name in store if name not in said]:
        raise ConfigError(f"`store` names {some(strangers)}, and the teacher's outputs are {some(list(said), 10)}.")
    for name, values in said.items():
        if not re.fullmatch(STORES, way := store.get(name, "fp16")):
            raise ConfigError(f"'{name}' cannot be stored as '{way}'. Use fp16, int8, or topK as in top2.")
        if not values.numel() or (way.startswith("top") and (values.ndim < 2 or values.shape[1] < 2)):
            raise ConfigError(f"'{name}' of shape {list(values.shape)} cannot be {way}. Classes lie along dimension 1.")
    try:
        outputs = [
            Output(name=name, shape=said[name].shape[1:], store=store.get(name, "fp16")) for name in sorted(said)
        ]
        fits = record_bytes(columns_of(outputs)) <= MAX_CHUNK_BYTES
    except ValueError:
        fits = False
    if not fits:
        raise ConfigError(
            f"An item's outputs are over the limit of {MAX_CHUNK_BYTES:,} bytes. Store fewer, or smaller."
        )
    response = [_response(said[each.name]) for each in outputs]
    return RecordedManifest.new(
        items=len(items.dataset), seed=items.seed, outputs=outputs, fingerprints=prints, response=response
    )


def require_same(store: Recording, items: Seeded, now: RecordedManifest) -> None:
    """Holds a call to the cache that has begun."""
    saved = store.manifest
    for key, stored in zip(_keys(saved.items), saved.fingerprints):
        if not fingerprints.matches(items[key], fingerprints.from_bytes(stored)):
            raise changed_item(store, *key)
    if saved.outputs != now.outputs:
        old, new = (", ".join(f"{o.name} {list(o.shape)} as {o.store}" for o in each.outputs) for each in (saved, now))
        raise CacheError(f"{store.folder} holds {old}, and this call would store {new}. Record into another folder.")
    for output, then, own in zip(saved.outputs, saved.response, now.response):
        if _differ(then, own):
            raise CacheError(
                f"{store.folder} was recorded with a different teacher: this one gives another '{output.name}' for the "
                "same items. Use that teacher, or record into another folder.",
                "different_teacher",
            )


def _response(values: Tensor) -> list[float]:
    """A step with no factor in common with the size reaches every channel and place."""
    flat = values.flatten()
    step = next(n for n in range(max(1, len(flat) // RESPONSE), 2 * len(flat) + 2) if math.gcd(n, len(flat)) == 1)
    return flat[::step].float().nan_to_num(0, 0, 0).tolist()


def _differ(first: list[float], second: list[float]) -> bool:
    a, b = np.array(first), np.array(second)
    return a.shape != b.shape or bool(np.sqrt(np.mean((a - b) ** 2)) > MOST_MOVED * max(a.std(), 0.2 * abs(a.mean())))
