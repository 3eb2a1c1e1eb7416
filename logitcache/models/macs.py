"""What a network computes for one image, in multiply-accumulates (MACs)."""

import copy

import torch
from torch.utils.flop_counter import FlopCounterMode

from logitcache.models.model import Model


def count(model: Model) -> int:
    """Counts the convolutions, matrix products and attention of a torch module at the model's size."""
    module = copy.deepcopy(model.module).cpu().eval()
    for layer in module.modules():
        if getattr(layer, "fused_attn", False):  # the counter cannot see inside the CPU's fused attention
            layer.fused_attn = False  # type: ignore[assignment]
    with FlopCounterMode(display=False) as counter:
        module(torch.zeros(1, len(model.mean), *model.size))
    return counter.get_total_flops() // 2
