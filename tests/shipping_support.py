"""Tiny networks for the tests of exported files, whose behaviour in int8 is known."""

import torch
from support import CLASSES
from torch import nn

import logitcache

QUICK = ["--set", "timing_seconds=0.02"]


def colour_net(outliers=(), layers=4):
    """Names the prevailing colour. Each layer in `outliers` has a huge fourth channel, which no later one reads."""
    steps = []
    for number in range(layers):
        conv = nn.Conv2d(4 if number else 3, 4, 1)
        conv.weight.data = torch.eye(4)[:, : conv.in_channels, None, None].clone()
        conv.weight.data[3] = 0
        conv.bias.data = torch.tensor([0, 0, 0, 1e5 * (number in outliers)])
        steps += [conv, nn.ReLU()]
    head = nn.Linear(4, 3, bias=False)
    head.weight.data = 20 * torch.eye(4)[[2, 1, 0]]
    return as_teacher(nn.Sequential(*steps, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head))


def drowned_net():
    """Its layer "2" has a huge weight on a channel that is always 0, so the weight beside it rounds to 0."""
    teacher = colour_net()
    teacher.module[2].weight.data[0, 3] = 1e5
    return teacher


def as_teacher(module):
    return logitcache.Teacher(module, 16, mean=(0, 0, 0), std=(1, 1, 1), classes=CLASSES)


def export(model, output="model.onnx", **settings):
    return logitcache.export(logitcache.ExportConfig(model=model, output=output, **settings))
