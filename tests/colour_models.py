"""Pictures whose colour is their class, and networks that tell the colours apart without training."""

import itertools
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import logitcache

PALETTE = np.array(list(itertools.product((40, 130, 220), (40, 220), (40, 220))))
NUMBERS = [str(number) for number in range(12)]


def paint(colour, seed=0):
    noise = np.random.default_rng([colour, seed]).integers(-9, 10, (8, 8, 3))
    return Image.fromarray((PALETTE[colour] + noise).astype(np.uint8))


def make_folders(root, names, each):
    """Class n has colour n."""
    for (colour, name), seed in itertools.product(enumerate(names), range(each)):
        Path(root, name).mkdir(parents=True, exist_ok=True)
        paint(colour, seed).save(Path(root, name, f"{seed}.png"))


def network(colours=range(12), num_classes=None):
    """Output n is largest for `colours[n]`, given pixels with ImageNet's mean and std."""
    centres = torch.tensor((PALETTE[list(colours)[:num_classes]] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))
    head = nn.Linear(3, len(centres))
    head.load_state_dict({"weight": 2 * centres, "bias": -centres.square().sum(1)})
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def teacher(colours=range(12), *last_layers):
    return logitcache.Teacher(nn.Sequential(*network(colours), *last_layers), size=8)


def in_torchvisions_order():
    return teacher(map(int, sorted(NUMBERS)))


def with_softmax():
    return teacher(range(12), nn.Softmax(1))


def with_sigmoid():
    return teacher(range(12), nn.Sigmoid())
