"""Stochastic depth whose rate lives in a tensor, so that ramping it needs no new graph and no new compilation."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from timm.layers import DropPath
from torch import Tensor, nn


class RampedDropPath(nn.Module):
    def __init__(self, plain: Any, share: Tensor) -> None:
        """It drops at `share` of the plain layer's rate."""
        super().__init__()
        self.full_rate = plain.drop_prob
        self.scale_by_keep = plain.scale_by_keep
        self.share = share

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return inputs
        keep = 1 - self.full_rate * self.share
        kept = torch.rand((len(inputs),) + (1,) * (inputs.ndim - 1), device=inputs.device) < keep
        return inputs * (kept / keep if self.scale_by_keep else kept).to(inputs.dtype)


@contextlib.contextmanager
def ramped(module: nn.Module, share: Tensor) -> Iterator[None]:
    plain = {name: layer for name, layer in module.named_modules() if type(layer) is DropPath}
    for name, layer in plain.items():
        module.set_submodule(name, RampedDropPath(layer, share))
    try:
        yield
    finally:
        for name, layer in plain.items():
            module.set_submodule(name, layer.train(module.training))
