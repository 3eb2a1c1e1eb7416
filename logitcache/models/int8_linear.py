"""A frozen linear layer on oneDNN's int8 kernels. It needs no calibration, so it is the same for any data.

Each token and each output channel has its own step. Transformers have a few huge channels, which would take all of a
token's levels. So inputs and weights are first turned by the same orthogonal matrix, which spreads those channels out
and leaves the product as it was (Ashkboos et al., 2024).
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from logitcache.models.int8_layers import LEVELS, PAIRED_LEVELS, weight_steps
from logitcache.runtime.devices import int8_sums_saturate

BLOCK = 32  # channels that are turned together
FEWEST_FEATURES = 128
ZERO = 128


def suits(layer: Any) -> bool:
    is_plain = type(layer) is nn.Linear and not (layer._forward_hooks or layer._forward_pre_hooks)
    return is_plain and min(layer.weight.shape) >= FEWEST_FEATURES and layer.weight.shape[1] % BLOCK == 0


@functools.cache
def _rotation() -> Tensor:
    """Hadamard's matrix. Its rows get mixed signs, or inputs that are all positive would pile up in one channel."""
    matrix = torch.ones(1, 1)
    while len(matrix) < BLOCK:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    signs = torch.tensor([1.0 if pow(n + 1, 18, 37) == 1 else -1.0 for n in range(BLOCK)])  # the squares modulo 37
    return signs[:, None] * matrix / BLOCK**0.5


def _turned(rows: Tensor) -> Tensor:
    return (rows.reshape(-1, BLOCK) @ _rotation()).view(-1, rows.shape[-1])


class Rounder:
    """Rounds tokens. A network's layers share one, since queries, keys and values are made from the same tensor."""

    def __init__(self) -> None:
        self._last: tuple[Any, int, tuple[Tensor, Tensor]] | None = None

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 [tokens, features], and the step of each token."""
        if self._last and self._last[0]() is inputs and self._last[1] == inputs._version:
            return self._last[2]
        rows = _turned(inputs)
        steps = rows.amax(1, keepdim=True).maximum(-rows.amin(1, keepdim=True)).clamp_(min=1e-20) / LEVELS
        rounded = torch.addcmul(torch.tensor(ZERO + 0.5), rows, 1 / steps, out=rows).to(torch.uint8), steps
        self._last = weakref.ref(inputs), inputs._version, rounded
        return rounded


class Int8Linear(nn.Module):
    @torch.no_grad()
    def __init__(self, layer: Any, rounder: Rounder) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias  # for code that reads them, and so goes on in float
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self._rounder = rounder
        weight = _turned(layer.weight)
        steps = weight_steps(weight, PAIRED_LEVELS if int8_sums_saturate() else LEVELS)
        packed = torch.ops.onednn.qlinear_prepack(weight.div_(steps).round_().to(torch.int8), None)
        self._weights = packed, steps.flatten(), torch.zeros(len(steps), dtype=torch.int64)

    @torch.no_grad()
    def forward(self, inputs: Tensor) -> Tensor:
        rounded, steps = self._rounder(inputs)
        sums = torch.ops.onednn.qlinear_pointwise(
            rounded, 1.0, ZERO, *self._weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        outputs = sums.mul_(steps) if self.bias is None else torch.addcmul(self.bias, sums, steps, out=sums)
        return outputs.view(*inputs.shape[:-1], -1)
