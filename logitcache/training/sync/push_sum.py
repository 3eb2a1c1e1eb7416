"""Push-sum gossip (Assran et al., 2019): after each step, a rank gives half of what it holds to one peer.

Rank i holds x and a weight w, and its model is x / w. Every rank sends and receives one share per step.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from logitcache.runtime.ranks import World
from logitcache.training.sync import allreduce


class Gossip:
    def __init__(self, module: nn.Module, world: World, overlap: bool) -> None:
        """With `overlap`, a share travels during the next step and is added after it."""
        self.module, self._world, self._overlap = module, world, overlap
        self._parameters = list(module.parameters())
        self._distances = [1 << power for power in range((world.size - 1).bit_length())]
        self._travelling: tuple[Tensor, Tensor, list[Any]] | None = None
        allreduce.average(self._parameters, world)
        self.weight = self._parameters[0].new_ones(1)
        self._before_step = allreduce.flatten(self._parameters)

    def accumulating(self) -> Any:
        return contextlib.nullcontext()

    def after_backward(self) -> None:
        pass

    def after_step(self, step: int) -> None:
        half = (self._held() + self._arrived()) / 2
        rank, size, distance = self._world.rank, self._world.size, self._distances[step % len(self._distances)]
        incoming = torch.empty_like(half)
        exchange = [
            dist.P2POp(dist.isend, half, (rank + distance) % size),
            dist.P2POp(dist.irecv, incoming, (rank - distance) % size),
        ]
        self._travelling = half, incoming, dist.batch_isend_irecv(exchange)
        self._hold(half if self._overlap else half + self._arrived())

    def equalize(self, others: Sequence[nn.Module]) -> None:
        total = (self._held() + self._arrived()).double()
        dist.all_reduce(total)
        self._hold((total / self._world.size).float())
        allreduce.average(
            [*self.module.buffers(), *(t for other in others for t in other.state_dict().values())], self._world
        )

    def _held(self) -> Tensor:
        """x, with w as its last element. The optimiser's step counts in full, even while half of w is travelling."""
        return torch.cat([allreduce.flatten(self._parameters) + (self.weight - 1) * self._before_step, self.weight])

    def _hold(self, held: Tensor) -> None:
        self.weight = held[-1:].clone()
        self._before_step = held[:-1] / self.weight
        allreduce.unflatten(self._before_step, self._parameters)

    def _arrived(self) -> Tensor | float:
        if self._travelling is None:
            return 0.0
        (_, incoming, requests), self._travelling = self._travelling, None
        for request in requests:
            request.wait()
        return incoming
