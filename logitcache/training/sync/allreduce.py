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

    def after_backward(self) -> None:
        """Between the last backward pass of a step and the optimiser."""

    def after_step(self, step: int) -> None: ...

    def equalize(self, others: Sequence[nn.Module]) -> None:
        """Makes the model, and `others`, the same on all ranks: before validating or saving."""


class AllReduce:
    """torch's DistributedDataParallel, which averages gradients during the backward pass."""

    def __init__(self, module: nn.Module, world: World, some_unused: bool) -> None:
        self._plain, self._world = module, world
        self.module = module
        if world.size > 1:
            # Buffers are averaged in `equalize`, not sent at every step. torch has renamed the argument for that.
            renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
            self.module = DistributedDataParallel(module, find_unused_parameters=some_unused, **options)

    def accumulating(self) -> Any:
        return self.module.no_sync() if isinstance(self.module, DistributedDataParallel) else contextlib.nullcontext()

    def after_backward(self) -> None:
        pass

    def after_step(self, step: int) -> None:
        pass

    def equalize(self, others: Sequence[nn.Module]) -> None:
        average([buffer for module in (self._plain, *others) for buffer in module.buffers()], self._world)


class GradientBuffer:
    """All gradients at fixed addresses in one tensor, where a graph of the optimiser's step finds them."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes))
        self._views = {
            parameter: part.as_strided(parameter.shape, parameter.stride())
            for parameter, part in zip(parameters, self.flat.split(sizes))
        }

    @torch.no_grad()
    def collect(self, zeros_for_unused: bool) -> None:
        """Moves the gradients of a backward pass here. `zeros_for_unused` makes all ranks update the same ones."""
        used = [parameter for parameter in self._views if parameter.grad is not None]
        unused = [p for p in self._views if p.grad is None and p.requires_grad and zeros_for_unused]
        torch._foreach_copy_([self._views[parameter] for parameter in used], [parameter.grad for parameter in used])  # type: ignore[misc]
        if unused:
            torch._foreach_zero_([self._views[parameter] for parameter in unused])
        for parameter in (*used, *unused):
            parameter.grad = self._views[parameter]


class BufferAllReduce(AllReduce):
    """Averages the gradient buffer in one message, between a step's two graphs.

    No graph holds a collective, so a rank that falls back to eager execution still sends what the others expect.
    """

    def __init__(self, module: nn.Module, world: World, gradients: GradientBuffer) -> None:
        self.module = self._plain = module
        self._world = world
        self._gradients = gradients
        tensors = [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
        dist.broadcast(flat := flatten(tensors), 0)
        unflatten(flat, tensors)

    def after_backward(self) -> None:
        dist.all_reduce(self._gradients.flat.div_(self._world.size))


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
