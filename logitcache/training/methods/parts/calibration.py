"""Averages BatchNorm's statistics anew."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from logitcache.models.model import BatchNorm
from logitcache.runtime.ranks import World
from logitcache.training.sync import allreduce


@contextlib.contextmanager
def calibrating(module: nn.Module, world: World) -> Iterator[None]:
    """The module's statistics become the mean over the forward passes within, on all ranks. It is left in eval mode."""
    momenta = {layer: layer.momentum for layer in module.eval().modules() if isinstance(layer, BatchNorm)}
    for layer in momenta:
        layer.train().reset_running_stats()
        layer.momentum = None
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, momentum in momenta.items():
            layer.eval().momentum = momentum
    allreduce.average(list(module.buffers()), world)
