"""The parts that contrastive objectives share."""

from typing import Annotated, Any

import torch
import torch.distributed as dist
from pydantic import Field
from torch import Tensor, nn

from logitcache.runtime.ranks import World

Temperature = Annotated[float, Field(ge=1e-3)]


def projector(features: int, outputs: int) -> nn.Module:
    hidden = max(features, 512)
    return nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def unit(vectors: Tensor) -> Tensor:
    return nn.functional.normalize(vectors.float(), dim=-1)


def similarities(queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    with torch.autocast(queries.device.type, enabled=False):
        return queries @ keys.T / temperature


class _Summed(torch.autograd.Function):
    """The sum over ranks. Every rank's loss depends on it, so its gradient is summed too."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _Summed.forward(context, gradient)


def gathered(rows: Tensor, world: World) -> tuple[Tensor, Tensor]:
    """The rows of all ranks, which may have different numbers of them; and the indices of this rank's."""
    if world.size == 1:
        return rows, torch.arange(len(rows), device=rows.device)
    counts = world.gather(len(rows))
    before, after = sum(counts[: world.rank]), sum(counts[world.rank + 1 :])
    own = torch.arange(before, before + len(rows), device=rows.device)
    return _Summed.apply(nn.functional.pad(rows, (0, 0, before, after))), own


def graph_obstacle(world: World) -> str | None:
    return "its negatives are gathered from all ranks within the step" if world.size > 1 else None


class Queue(nn.Module):
    """The newest keys. It starts with random ones."""

    keys: Tensor

    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", unit(torch.randn(length, width)))

    @torch.no_grad()
    def push(self, keys: Tensor) -> None:
        # A step that is not finite is skipped, and must not spoil the ones after it.
        self.keys.copy_(torch.cat([keys.nan_to_num(0), self.keys])[: len(self.keys)])
