"""A timm network's forward pass for training on the CPU: the same function, by operators that are faster there.

Layers get another `forward` for the length of one pass only, so nothing that copies, saves or traces them sees it.
Every choice follows from types and shapes, and none from a timing, so a resumed run rounds as a whole one does.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from timm.layers import BatchNormAct2d, ConvNormAct
from timm.models import _efficientnet_blocks as blocks
from timm.models.efficientnet import EfficientNet
from timm.models.mobilenetv3 import MobileNetV3
from torch import Tensor, nn
from torch.nn import functional

from logitcache.models.model import Normalize
from logitcache.training.step import batch_norm, convolutions

Forward = Callable[[Tensor], Tensor]

# In each kind of block, the convolutions whose output goes to one BatchNorm and nowhere else.
_NORMS: dict[type, dict[str, str]] = {
    blocks.InvertedResidual: {"conv_pw": "bn1", "conv_dw": "bn2", "conv_pwl": "bn3"},
    blocks.DepthwiseSeparableConv: {"conv_dw": "bn1", "conv_pw": "bn2"},
    blocks.EdgeResidual: {"conv_exp": "bn1", "conv_pwl": "bn2"},
    blocks.ConvBnAct: {"conv": "bn1"},
    ConvNormAct: {"conv": "bn"},
    MobileNetV3: {"conv_stem": "bn1"},
    EfficientNet: {"conv_stem": "bn1", "conv_head": "bn2"},
}
# In place, these first copy their input for the backward pass.
_OUT_OF_PLACE: dict[type, Forward] = {nn.Hardswish: functional.hardswish, nn.SiLU: functional.silu}


def forward(network: nn.Module, images: Tensor) -> Any:
    """`network(images)`"""
    forwards = _forwards(network) if _suits(images) else {}
    try:
        for layer, faster in forwards.items():
            vars(layer)["forward"] = faster
        return network(images)
    finally:
        for layer in forwards:
            vars(layer).pop("forward", None)


def of(network: nn.Module, architecture: str | None) -> Callable[[Tensor], Any]:
    """How training calls a network. One that is not timm's may do anything with its layers, so it is left alone."""
    return partial(forward, network) if architecture else network.__call__


def normalized(front: nn.Module, views: Tensor) -> Tensor:
    """`front(views)`, to the bit. For colour images in channels-last memory, torch would loop over three values."""
    if not (type(front) is Normalize and views.is_cpu and views.ndim == 4 and front.scale.numel() == 3):
        return front(views)
    scale, shift = (
        each.expand(1, 3, 1, views.shape[3]).contiguous(memory_format=torch.channels_last)
        for each in (front.scale, front.shift)
    )
    return views.to(torch.float32, copy=True).mul_(scale).add_(shift)


def _suits(images: Tensor) -> bool:
    is_plain = images.is_cpu and images.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_plain and bool(torch.cpu.get_capabilities().get("avx2")) and torch.backends.mkldnn.is_available()


def _forwards(network: nn.Module) -> dict[nn.Module, Forward]:
    layers = list(network.modules())
    # Checkpointed layers run again in the backward pass, and must then do the same.
    if any(vars(layer).get("grad_checkpointing") for layer in layers):
        return {}
    forwards: dict[nn.Module, Forward] = {}
    for layer in layers:
        for conv, norm in _pairs(layer):
            forwards[conv] = partial(batch_norm.normalized, conv, norm)
            forwards[norm] = partial(_activated, norm)
        if layer not in forwards and (faster := _alone(layer)):
            forwards[layer] = faster
    return forwards


def _pairs(block: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Those that may run as one. A hook on either would miss what passes between them."""
    for names in _NORMS.get(type(block), {}).items():
        conv, norm = (getattr(block, name, None) for name in names)
        if not (conv and norm and _is_conv(conv) and _is(norm, BatchNormAct2d)):
            continue
        if conv.bias is None and norm.affine and norm.track_running_stats and not (_hooked(conv) or _hooked(norm)):
            yield conv, norm


def _alone(layer: Any) -> Forward | None:
    if _is_conv(layer):
        return lambda inputs: convolutions.convolve(layer, inputs, layer.weight, layer.bias)
    if _is(layer, blocks.SqueezeExcite):
        return lambda inputs: inputs * layer.gate(layer.conv_expand(layer.act1(layer.conv_reduce(_pooled(inputs)))))
    if _is(layer, nn.AdaptiveAvgPool2d) and layer.output_size in (1, (1, 1)):
        return _pooled
    return None


def _activated(norm: Any, inputs: Tensor) -> Tensor:
    act = norm.act if _hooked(norm.act) or _hooked(norm.drop) else _OUT_OF_PLACE.get(type(norm.act), norm.act)
    return act(norm.drop(inputs))


def _pooled(maps: Tensor) -> Tensor:
    """A mean's gradient is written out channels first, which slows every operator that it meets. A sum's is a view."""
    return maps.sum((-2, -1), keepdim=True) / (maps.shape[-2] * maps.shape[-1])


def _is(layer: nn.Module, kind: type) -> bool:
    return type(layer) is kind and "forward" not in vars(layer)


def _is_conv(layer: nn.Module) -> bool:
    return _is(layer, nn.Conv2d) and layer.padding_mode == "zeros"


def _hooked(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)
