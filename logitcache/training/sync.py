"""The seam through which ranks share what they learn, and its usual filling: all-reduce."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from logitcache.runtime.ranks import World


class Sync(Protocol):
    module: nn.Module  # what the loop calls

    def accumulating(self) -> Any:
        """A context for each backward pass of a step but the last."""

    def after_step(self, step: int) -> None: ...

    def settle(self, others: Sequence[nn.Module]) -> None:
        """Makes the model, and `others`, the same on all ranks: before validating or saving."""


class AllReduce:
    def __init__(self, module: nn.Module, world: World, some_unused: bool) -> None:
        self._plain, self._world = module, world
        self.module = module
        if world.size > 1:
            # Buffers are averaged in `settle`, not sent at every step. torch has renamed the argument for that.
            renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
            self.module = DistributedDataParallel(module, find_unused_parameters=some_unused, **options)

    def accumulating(self) -> Any:
        return self.module.no_sync() if isinstance(self.module, DistributedDataParallel) else contextlib.nullcontext()

    def after_step(self, step: int) -> None:
        pass

    def settle(self, others: Sequence[nn.Module]) -> None:
        average([buffer for module in (self._plain, *others) for buffer in module.buffers()], self._world)


@torch.no_grad()
def average(tensors: Sequence[Tensor], world: World) -> None:
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    if world.size > 1 and floats:
        flat = flatten(floats).double()
        dist.all_reduce(flat)
        unflatten(flat / world.size, floats)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


@torch.no_grad()
def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    parts = flat.split([tensor.numel() for tensor in tensors])
    torch._foreach_copy_(list(tensors), [part.view(tensor.shape) for part, tensor in zip(parts, tensors)])
