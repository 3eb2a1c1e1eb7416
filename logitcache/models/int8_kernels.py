"""Frozen layers on oneDNN's int8 kernels. They need no calibration, so they are the same for any data.

In a linear layer, each token and each output channel has its own step. Transformers have a few huge channels, which
would take all of a token's levels. So inputs and weights are first turned by the same orthogonal matrix, which spreads
those channels out and leaves the product as it was (Ashkboos et al., 2024).

A convolution qualifies if it follows a ReLU, since its inputs can then have all 255 levels. As they have one sign, the
weights' rounding errors add up. So the bias makes up for them at each picture's mean input (after Nagel et al., 2019).
"""

import contextlib
import functools
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from logitcache.models.int8_layers import LEVELS, PAIRED_LEVELS, weight_steps
from logitcache.models.model import Model
from logitcache.runtime.devices import int8_sums_saturate

BLOCK = 32  # channels that are turned together
FEWEST_FEATURES = 128  # narrower layers gain little, and suffer most
ZERO = 128


def suited(model: Model) -> set[nn.Module]:
    """The layers that have a kernel here."""
    layers = [each for each in model.module.modules() if not (each._forward_hooks or each._forward_pre_hooks)]
    lowest = defaultdict(set)
    if convolutions := list(filter(_is_wide_convolution, layers)):
        with contextlib.ExitStack() as handles:
            for each in convolutions:
                handles.enter_context(each.register_forward_pre_hook(lambda m, x: lowest[m].add(float(x[0].min()))))
            model.try_on(model.example())
    return {*filter(_is_wide_linear, layers), *(each for each in convolutions if lowest[each] == {0})}


def _is_wide_linear(layer: Any) -> bool:
    return type(layer) is nn.Linear and min(layer.weight.shape) >= FEWEST_FEATURES and layer.in_features % BLOCK == 0


def _is_wide_convolution(layer: Any) -> bool:
    if type(layer) is not nn.Conv2d or isinstance(layer.padding, str):
        return False
    return (layer.groups, layer.padding_mode) == (1, "zeros") and min(layer.weight.shape[:2]) >= FEWEST_FEATURES


def _weight_levels() -> int:
    return PAIRED_LEVELS if int8_sums_saturate() else LEVELS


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


class _StandIn(nn.Module):
    """It has the layer's settings and weights, for code that reads them. That goes on in float."""

    bias: Tensor | None

    def __init__(self, layer: Any) -> None:
        super().__init__()
        for name in ("weight", "bias", *layer.__constants__):
            setattr(self, name, getattr(layer, name))


class Int8Linear(_StandIn):
    @torch.no_grad()
    def __init__(self, layer: Any, rounder: Rounder) -> None:
        super().__init__(layer)
        self._rounder = rounder
        weight = _turned(layer.weight)
        steps = weight_steps(weight, _weight_levels())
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


class Int8Conv(_StandIn):
    """For inputs that are never negative. Each pixel has its own step if the kernel is 1×1, and else each picture."""

    stride: tuple[int, int]

    @torch.no_grad()
    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._by_pixel = (layer.kernel_size, layer.padding) == ((1, 1), (0, 0))
        self._geometry = (1, 1) if self._by_pixel else layer.stride, layer.padding, layer.dilation, 1
        steps = weight_steps(layer.weight, _weight_levels())
        weight = (layer.weight / steps).round_().to(torch.int8).contiguous()
        self._lost = (layer.weight.contiguous() - weight * steps).sum((2, 3))
        packed = torch.ops.onednn.qconv_prepack(weight, steps.flatten(), 1.0, 0, *self._geometry, None)
        self._weights = packed, steps.flatten(), torch.zeros(len(steps), dtype=torch.int64)

    @torch.no_grad()
    def forward(self, inputs: Tensor) -> Tensor:
        pixels = inputs.permute(0, 2, 3, 1)
        pixels = (pixels[:, :: self.stride[0], :: self.stride[1]] if self._by_pixel else pixels).contiguous()
        steps = pixels.amax(3 if self._by_pixel else (1, 2, 3), keepdim=True).clamp_(min=1e-20) / 255
        rounded = torch.addcmul(torch.tensor(0.5), pixels, 1 / steps).to(torch.uint8).permute(0, 3, 1, 2)
        sums = torch.ops.onednn.qconv_pointwise(
            rounded, 1.0, 0, *self._weights, None, *self._geometry, 1.0, 0, torch.float32, "none", [], ""
        )
        bias = nn.functional.linear(pixels.mean((1, 2)), self._lost, self.bias)[..., None, None]
        return torch.addcmul(bias, sums, steps.permute(0, 3, 1, 2), out=sums)
