"""Folds BatchNorm into the convolution before it, which spares inference a pass over every activation."""

import copy
import itertools
from dataclasses import replace

import torch
from torch import nn

from logitcache.errors import ConfigError
from logitcache.late import timm
from logitcache.models.model import Model


def _pairs(module: nn.Module) -> list[tuple[nn.Module, str, str]]:
    return [
        (parent, first, second)
        for parent in module.modules()
        for (first, conv), (second, norm) in itertools.pairwise(parent.named_children())
        if isinstance(norm, nn.BatchNorm2d)  # first, so that a model with none needs no timm
        and type(conv) in (nn.Conv2d, timm.layers.Conv2dSame)
        and type(norm) in (nn.BatchNorm2d, timm.layers.BatchNormAct2d)
        and norm.track_running_stats
        and norm.num_features == conv.out_channels
    ]


def folded(model: Model) -> nn.Module:
    """A faster copy, or the module itself. Neighbours need not feed each other, so the copy must prove itself."""
    if not _pairs(model.module):
        return model.module
    try:
        module = copy.deepcopy(model.module).eval()
        for parent, first, second in _pairs(module):
            norm = getattr(parent, second)
            setattr(parent, first, nn.utils.fuse_conv_bn_eval(getattr(parent, first), norm))
            setattr(parent, second, getattr(norm, "act", nn.Identity()))
        got, expected = replace(model, module=module).try_on(model.example()), model.try_on(model.example())
    except (ConfigError, AttributeError, TypeError, RuntimeError):
        return model.module
    return module if torch.allclose(got, expected, rtol=1e-4, atol=1e-4 * float(expected.std())) else model.module
