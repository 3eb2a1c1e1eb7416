"""What a network computes for one image or clip, in multiply-accumulates (MACs)."""

import copy

from torch.utils.flop_counter import FlopCounterMode

from logitcache.models.model import Model


def count(model: Model) -> int:
    """Counts the convolutions, matrix products and attention of a torch module at the model's size."""
    module = copy.deepcopy(model.module).cpu().eval()
    for layer in module.modules():
        if getattr(layer, "fused_attn", False):  # the counter cannot see inside the CPU's fused attention
            layer.fused_attn = False  # type: ignore[assignment]
    inputs = model.front()(model.blank())
    with FlopCounterMode(display=False) as counter:
        module(inputs)
    return counter.get_total_flops() // 2
