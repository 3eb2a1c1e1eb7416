"""The loaders that logitcache is compared with, each given the same recipe as far as it has the operations."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import timm
import torch
from PIL import Image
from torchvision.transforms import v2

BATCH = 32


class Pictures(torch.utils.data.Dataset):
    def __init__(self, paths: Sequence[Path], load: Callable[[Path], Any]) -> None:
        self.paths, self.load = paths, load

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.load(self.paths[index]), index % 1000


def _forever(paths: Sequence[Path], load: Callable[[Path], Any], batch: int = BATCH) -> Iterator[Any]:
    loader = torch.utils.data.DataLoader(Pictures(paths, load), batch, shuffle=True, drop_last=True)
    return itertools.chain.from_iterable(itertools.repeat(loader))


def timm_stock(paths: Sequence[Path], size: int, batch: int = BATCH) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    transform = timm.data.create_transform(
        size, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25, re_mode="pixel"
    )
    mixup = timm.data.Mixup(0.8, 1.0, num_classes=1000)
    for images, labels in _forever(paths, lambda path: transform(Image.open(path).convert("RGB")), batch):
        yield mixup(images, labels)


def torchvision_v2(paths: Sequence[Path], size: int) -> Iterator[Any]:
    """On uint8, with no mixing and no normalisation. One operation per view, which is timm's mean."""
    steps = [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), v2.RandAugment(1, 27), v2.RandomErasing(0.25)]
    transform = v2.Compose([v2.PILToTensor(), *steps])
    return _forever(paths, lambda path: transform(Image.open(path).convert("RGB")))


def albumentations(paths: Sequence[Path], size: int) -> Iterator[Any]:
    """Decoded by OpenCV, with no mixing and no normalisation. One operation per view."""
    import os

    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A

    operations = [
        A.AutoContrast(p=1), A.Equalize(p=1), A.InvertImg(p=1), A.Rotate(27, p=1), A.Posterize(1, p=1),
        A.Solarize(p=1), A.Solarize(p=1), A.HueSaturationValue(0, 80, 0, p=1), A.Sharpen(p=1),
        A.RandomBrightnessContrast(0, 0.8, p=1), A.RandomBrightnessContrast(0.8, 0, p=1),
        A.Affine(shear={"x": 15, "y": 0}, p=1), A.Affine(shear={"x": 0, "y": 15}, p=1),
        A.Affine(translate_percent={"x": 0.4, "y": 0}, p=1), A.Affine(translate_percent={"x": 0, "y": 0.4}, p=1),
    ]  # fmt: skip
    erase = A.CoarseDropout((1, 1), (0.15, 0.55), (0.15, 0.55), fill="random", p=0.25)
    transform = A.Compose([A.RandomResizedCrop((size, size)), A.HorizontalFlip(), A.OneOf(operations, p=1), erase])
    return _forever(paths, lambda path: transform(image=cv2.imread(str(path), cv2.IMREAD_COLOR_RGB))["image"])


def seed() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
