"""Data sets and teachers as users write them. Workers that are spawned import them from here."""

import random

import numpy as np
import torch
from PIL import Image


def picture(index):
    coarse = np.random.default_rng(index).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((40, 40), Image.Resampling.BICUBIC)


class Pictures(torch.utils.data.Dataset):
    def __init__(self, transform, count=10):
        self.transform, self.count = transform, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.transform(picture(index)), index


class HomeMade:
    """Draws from all three global generators, and from three of its own."""

    def __init__(self):
        self.numpy, self.more = np.random.default_rng(), {"python": random.Random(), "torch": [torch.Generator()]}

    def __call__(self, image):
        top, left = (
            random.randrange(8) + self.more["python"].randrange(8),
            np.random.randint(8) + self.numpy.integers(8),
        )
        pixels = torch.tensor(np.array(image)[top : top + 24, left : left + 24]).permute(2, 0, 1) / 255
        return pixels * (0.5 + torch.rand(1)) + torch.rand(1, generator=self.more["torch"][0])


class WithAlbumentations:
    def __init__(self):
        import albumentations as a

        self.compose = a.Compose([a.RandomCrop(24, 24), a.OneOf([a.GaussNoise(), a.RandomBrightnessContrast()], p=1)])

    def __call__(self, image):
        return torch.tensor(self.compose(image=np.array(image))["image"]).permute(2, 0, 1) / 255


def teacher(batch, gain=1.0):
    images = batch[0] * gain
    return {
        "masks": 9 * torch.cat([images, 1 - images], 1)[..., ::2, ::2],
        "tokens": images.flatten(2) * torch.tensor([1, 100, 0.01])[:, None],
        "mean": images.mean((1, 2, 3)),
    }


STORE = {"masks": "top2", "tokens": "int8"}
