"""A network together with what it needs to be fed and understood."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from logitcache.config.clips import ClipInput
from logitcache.errors import ConfigError
from logitcache.models import framing, fronts
from logitcache.models.notes import ModelNotes
from logitcache.models.output_kinds import FEATURES, SOFTMAX, ClassScores, OutputKind
from logitcache.replay import clip_probes, operations, probes
from logitcache.replay.plan import ViewSpec

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BatchNorm = nn.modules.batchnorm._BatchNorm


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
    sample_rate: int | None = None
    """The module takes mono waveforms [B, samples] at this rate instead. `size`, `mean` and `std` do not apply."""
    frames: int | None = None
    """The module takes clips of this many frames instead, as [B, frames, channels, H, W]."""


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
    notes: ModelNotes = field(default_factory=lambda: ModelNotes())
    trained: bool = True
    output: OutputKind = SOFTMAX
    whole_image: Callable[[Image.Image], np.ndarray] | None = None  # its own resizing and cropping, if it has any
    open_inputs: dict[str, str] = field(default_factory=dict)  # the keys that its file leaves open, each with why
    unnamed_head: bool = False  # it is a student whose classifier was trained on classes in an unknown order
    clip: ClipInput | None = None  # how it takes sound or video
    any_length: bool = False  # the length in `clip` is a default, and not one that it was trained on
    scored_clips: int | None = None  # how many clips of a longer file are averaged; None takes in all of the file
    unresized: "Model | None" = None  # a teacher at its own size, if it has been given another

    def __post_init__(self) -> None:
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean) or min(self.std) <= 0:
            raise ConfigError(f"{self.name} needs a mean and a positive std for each of one or three channels.")

    @property
    def headless(self) -> bool:
        return self.output == FEATURES

    @property
    def hears(self) -> bool:
        return bool(self.clip and self.clip.sample_rate)

    @property
    def modalities(self) -> tuple[str, ...]:
        """The kinds of file that it can be run on."""
        if self.clip is None:
            return ("image",)
        return ("audio", "video") if self.hears else ("video",)

    @property
    def frames(self) -> int:
        """How many pictures make one view."""
        return (self.clip and self.clip.frames) or 1

    @property
    def spec(self) -> ViewSpec:
        return ViewSpec.of(self.size, self.clip)

    def read_as(self, kind: ClassScores) -> "Model":
        """With its logits read in this way. Features stay features."""
        return replace(self, output=self.output.read_as(kind))

    def describe_input(self) -> str:
        return self.clip.describe(self.size) if self.clip else "x".join(map(str, self.size))

    def front(self) -> nn.Module:
        """From views to the module's input: normalised pictures, unless the module takes whole clips."""
        clip = self.clip
        if clip is None:
            return Normalize(self.mean, self.std)
        if not clip.sample_rate:
            return fronts.Frames(Normalize(self.mean, self.std), together=clip.whole)
        if clip.whole:
            return fronts.Waveforms()
        return fronts.LogMel(clip.sample_rate, clip.samples, self.size, self.mean, self.std)

    def network(self) -> nn.Module:
        """From views to one row of outputs each. It shares the module."""
        return fronts.ClipNetwork(self.front(), self.module) if self.clip else nn.Sequential(self.front(), self.module)

    def image_transform(self) -> Callable[[Image.Image], np.ndarray]:
        """Returns the function that resizes and crops a whole image for this model, to uint8 [3, H, W]."""
        return self.whole_image or framing.transform(self.size, self.interpolation, self.crop_pct, self.crop_mode)

    def try_on(self, images: Tensor) -> Tensor:
        """Returns the outputs for uint8 images or for clips, in eval mode, or raises a clear error."""
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        device = next((tensor.device for tensor in tensors), torch.device("cpu"))
        inputs = self.front().to(device)(images.to(device))
        try:
            with torch.no_grad():
                outputs = self.module.eval()(inputs)
        except (RuntimeError, AssertionError, ValueError) as error:
            shape = "x".join(map(str, inputs.shape[1:]))
            raise WrongSize(f"{self.name} cannot take {shape} inputs: {error}. Try another --img-size.") from error
        if not isinstance(outputs, Tensor) or outputs.ndim != 2:
            raise ConfigError(f"{self.name} must return one tensor of shape [batch, outputs].")
        outputs = outputs.float().cpu()
        return fronts.pooled(outputs, len(images)) if self.clip else outputs

    def example(self) -> Tensor:
        """Returns a built-in picture, sound or video as a batch of one."""
        if self.hears:
            return torch.from_numpy(clip_probes.waveform(self.spec.samples))[None]
        operations.resize(probes.picture(), picture := np.empty((*self.size, 3), np.uint8))
        still = torch.from_numpy(picture).permute(2, 0, 1)[None]
        return torch.stack([still.roll(frame, 3) for frame in range(self.frames)], 1) if self.clip else still

    def examples(self) -> Tensor:
        """Returns three built-in inputs that differ clearly."""
        first = self.example()
        others = [first.flip(1), first.square()] if self.hears else [first.flip(-2), 255 - first]
        return torch.cat([first, *others])

    def blank(self, count: int = 1) -> Tensor:
        """Returns a batch of black pictures or of silence."""
        if self.hears:
            return torch.zeros(count, self.spec.samples)
        return torch.zeros(count, *self.spec.shape[:-3], 3, *self.size, dtype=torch.uint8)

    def output_count(self) -> int:
        return self.try_on(self.blank()).shape[1]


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
