"""A store that keeps the first part of a cut upload must not make `save` take that for a finished shard."""

import contextlib
from collections.abc import Sequence

from logitcache import console
from logitcache.cache import inventory
from logitcache.cache.grid import Grid
from logitcache.cache.local import Local
from logitcache.cache.remote_shards import RemoteShard, verified_bytes
from logitcache.cache.shards import Cell, DamagedShard
from logitcache.remote.url import Url


def drop_broken(store: Grid, local: Local, cells: Sequence[Cell]) -> None:
    """Hashes the shards of these cells, except those that a finished `save` has noted with their present size."""
    if not isinstance(store.folder, Url):
        return
    noted: dict[str, int] = {}
    with contextlib.suppress(FileNotFoundError, ValueError):
        noted = inventory.read(store.folder)
    for cell in cells:
        was_finished = cell.epoch < local.finished or cell.segment < len(store.sizes) - 1
        for shard in list(store.shards.get(cell, ())):
            assert isinstance(shard, RemoteShard)
            if was_finished and noted.get(f"shards/{shard.path.name}") == shard.size:
                continue
            try:
                verified_bytes(shard.path)
            except DamagedShard:
                console.warn(f"{shard.path} is cut short or damaged, so it is made again.", any_rank=True)
                shard.path.unlink()
                store.shards[cell].remove(shard)
        if not store.shards.get(cell):
            store.shards.pop(cell, None)
