"""A network together with what it needs to be fed and understood."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import create_transform
from torch import Tensor, nn

from logitcache.errors import ConfigError
from logitcache.replay import operations, probes

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class WrongSize(ConfigError):
    """A model cannot take inputs of this shape."""


@dataclass(frozen=True)
class Teacher:
    """Any module that maps normalised float images [B, channels, H, W] to logits [B, C].

    Where it is scored on whole images, they are resized to `size` and cropped to its shape.
    """

    module: nn.Module
    size: int | tuple[int, int] = 224
    mean: Sequence[float] = IMAGENET_MEAN
    """For pixels from 0 to 1. One value means a one-channel model."""
    std: Sequence[float] = IMAGENET_STD
    classes: Sequence[str] | None = None
    """A name for each output."""
    headless: bool = False
    """The outputs are embeddings, not logits."""


@dataclass(frozen=True)
class OldFault:
    """Something that version 0.1.0 got wrong about a model, by which the caches that it saved are recognised."""

    description: str
    as_handled: Callable[["Model"], list["Model"]]  # from the model as it is now to what 0.1.0 may have run


@dataclass
class Model:
    module: nn.Module
    name: str
    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    classes: list[str] | None = None
    # How a whole image becomes an input, in timm's terms:
    interpolation: str = "bicubic"
    crop_pct: float = 0.875
    crop_mode: str = "center"
    architecture: str | None = None  # timm's name for it
    arguments: dict[str, Any] = field(default_factory=dict)  # for timm's constructor
    notes: dict[str, Any] = field(default_factory=dict)  # what `train` or `distill` wrote beside the weights
    trained: bool = True
    headless: bool = False  # its outputs are features
    multi_label: bool = False  # each output stands alone, so a softmax over them means nothing
    whole_image: Callable[[Image.Image], np.ndarray] | None = None  # its own resizing and cropping, if it has any
    doubt: str | None = None  # why its mean and std may be wrong
    unnamed_head: bool = False  # it is a student whose classifier was trained on classes in an unknown order
    old_faults: tuple[OldFault, ...] = ()

    def __post_init__(self) -> None:
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean) or min(self.std) <= 0:
            raise ConfigError(f"{self.name} needs a mean and a positive std for each of one or three channels.")

    def image_transform(self) -> Callable[[Image.Image], np.ndarray]:
        """Returns the function that resizes and crops a whole image for this model, to uint8 [3, H, W]."""
        return self.whole_image or create_transform(
            (3, *self.size),
            interpolation=self.interpolation,
            crop_pct=self.crop_pct,
            crop_mode=self.crop_mode,
            use_prefetcher=True,
        )

    def try_on(self, images: Tensor) -> Tensor:
        """Returns the outputs for uint8 images, in eval mode, or raises a clear error."""
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        device = next((tensor.device for tensor in tensors), torch.device("cpu"))
        inputs = Normalize(self.mean, self.std).to(device)(images.to(device))
        try:
            with torch.no_grad():
                outputs = self.module.eval()(inputs)
        except (RuntimeError, AssertionError, ValueError) as error:
            shape = "x".join(map(str, inputs.shape[1:]))
            raise WrongSize(f"{self.name} cannot take {shape} inputs: {error}. Try another --img-size.") from error
        if not isinstance(outputs, Tensor) or outputs.ndim != 2:
            raise ConfigError(f"{self.name} must return one tensor of shape [batch, outputs].")
        return outputs.float().cpu()

    def example(self) -> Tensor:
        """Returns a built-in picture as a uint8 batch of one."""
        operations.resize(probes.picture(), picture := np.empty((*self.size, 3), np.uint8))
        return torch.from_numpy(picture).permute(2, 0, 1)[None]

    def output_count(self) -> int:
        return self.try_on(torch.zeros(1, 3, *self.size, dtype=torch.uint8)).shape[1]


class Normalize(nn.Module):
    """uint8 RGB to a model's input, on the model's device."""

    scale: Tensor
    shift: Tensor
    luma: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        mean_, std_ = torch.tensor(mean).view(1, -1, 1, 1), torch.tensor(std).view(1, -1, 1, 1)
        self.register_buffer("scale", 1 / (255 * std_), persistent=False)
        self.register_buffer("shift", -mean_ / std_, persistent=False)
        self.register_buffer("luma", torch.tensor(operations.LUMA).view(1, 3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.to(torch.float32, copy=True)
        if self.scale.numel() == 1:
            pixels = (pixels * self.luma).sum(1, keepdim=True).round_()
        return pixels.mul_(self.scale).add_(self.shift)
