"""Pictures that show any of four colours, and a hand-made teacher that sees each."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from logitcache import Teacher

COLOURS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0), "white": (255, 255, 255)}
TAGS = list(COLOURS)


def make_tagged(folder, count, seed=0):
    """Writes the pictures and labels.csv, and returns the several-hot tags by file name. Each tag fills a quarter."""
    generator = np.random.default_rng(seed)
    Path(folder).mkdir(parents=True)
    truth = {}
    for n in range(count):
        hot = [(n >> place) % 2 for place in range(len(TAGS))]
        quarters = np.array([np.multiply(colour, 0.8 * shown) for colour, shown in zip(COLOURS.values(), hot)])
        pixels = generator.permutation(quarters).reshape(2, 2, 3).repeat(16, 0).repeat(16, 1)
        Image.fromarray((pixels + generator.integers(0, 40, 3)).astype(np.uint8)).save(f"{folder}/{seed}-{n}.png")
        truth[f"{seed}-{n}.png"] = hot
    rows = [f"{name},{'|'.join(np.compress(hot, TAGS)) or '[]'}" for name, hot in truth.items()]
    Path(folder, "labels.csv").write_text("\n".join(["path,tags", *rows]))
    return truth


class Colours(nn.Module):
    """Its logit for a colour grows with the share of the picture that has it."""

    def __init__(self, rows=(0, 1, 2, 3), gain=40.0, sigmoid=False):
        super().__init__()
        self.register_buffer("colours", torch.tensor(list(COLOURS.values())) / 255)
        self.head = nn.Linear(len(TAGS), len(rows))
        self.head.weight.data = gain * torch.eye(len(TAGS))[list(rows)]
        self.head.bias.data.fill_(-4)
        self._sigmoid = sigmoid

    def forward(self, images):
        distances = (images[:, None] - self.colours[None, :, :, None, None]).square().sum(2)
        logits = self.head(((0.3 - distances) * 20).sigmoid().mean((2, 3)))
        return logits.sigmoid() if self._sigmoid else logits


def tag_teacher(rows=(0, 1, 2, 3), named=True, **options):
    return Teacher(Colours(rows, **options), 32, (0, 0, 0), (1, 1, 1), [TAGS[row] for row in rows] if named else None)
