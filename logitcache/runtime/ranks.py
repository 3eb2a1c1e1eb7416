"""The ranks of a job, as torchrun or SLURM started them. A plain run is a world of one."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from logitcache.errors import LogitcacheError
from logitcache.late import torch

# Ranks wait for each other through days of saving. One that dies closes its sockets, which the others notice at once.
PATIENCE = datetime.timedelta(days=20)
# NCCL notices no dead rank. It carries only the exchanges within a step, which are never long.
NCCL_PATIENCE = datetime.timedelta(minutes=30)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    group: Any = None  # on the CPU, so that small agreements do not wait for the device

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, values: Any) -> np.ndarray:
        total = torch.tensor(np.asarray(values, np.float64))
        if self.size > 1:
            torch.distributed.all_reduce(total, group=self.group)
        return total.numpy()

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has set it."""
        return (self.sum(flags) > 0).tolist() if self.size > 1 else list(flags)

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, value: Any) -> Any:
        """Returns rank 0's value on every rank."""
        values = [value]
        if self.size > 1:
            torch.distributed.broadcast_object_list(values, group=self.group, src=0)
        return values[0]

    def wait(self) -> None:
        self.sum([0])

    def fresh_store(self) -> torch.distributed.Store:
        """Returns an empty store that all ranks share. They must ask for it together."""
        return torch.distributed.PrefixStore(self.broadcast(uuid.uuid4().hex), self.group.get_group_store())


@contextlib.contextmanager
def joined(device: torch.device | None = None) -> Iterator[World]:
    """`device` is where the ranks' tensors are, if not on the CPU."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield World()
        return
    ours = not torch.distributed.is_initialized()
    if ours:
        store, rank, size = next(torch.distributed.rendezvous("env://", timeout=PATIENCE))
        store = torch.distributed.PrefixStore(_fresh_prefix(store, rank, size), store)
        backend, timeout = ("nccl", NCCL_PATIENCE) if device and device.type == "cuda" else ("gloo", PATIENCE)
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    try:
        yield World(
            torch.distributed.get_rank(),
            torch.distributed.get_world_size(),
            torch.distributed.new_group(backend="gloo", timeout=PATIENCE),
        )
    except RuntimeError as error:
        again = "Run the same command again to resume."
        if "gloo" in str(error).lower() or isinstance(error, torch.distributed.DistNetworkError):
            raise LogitcacheError(f"Another rank has failed or gone. {again}") from error
        if isinstance(error, torch.distributed.DistError):
            raise LogitcacheError(f"The ranks could not exchange data: {str(error).strip()}\n{again}") from error
        raise
    if ours:
        torch.distributed.destroy_process_group()


def _fresh_prefix(store: torch.distributed.Store, rank: int, size: int) -> str:
    """A name that the living ranks agree on, and that no earlier group has used.

    torchrun's store outlives a restart, and still holds the addresses of dead ranks. Its count of restarts is no such
    name, since each node counts for itself. So each rank announces a new token, and accepts only an answer that has it.
    """
    token = uuid.uuid4().hex
    store.set(f"logitcache/token/{rank}", token)
    while True:
        if rank == 0:
            tokens = store.multi_get([f"logitcache/token/{other}" for other in range(size)])
            store.set("logitcache/tokens", json.dumps([each.decode() for each in tokens]))
            if store.check([f"{token}/accepted/{other}" for other in range(1, size)]):
                return token
        elif (answer := json.loads(store.get("logitcache/tokens")))[rank : rank + 1] == [token]:
            store.set(f"{answer[0]}/accepted/{rank}", "")
            return answer[0]
        time.sleep(0.02)
