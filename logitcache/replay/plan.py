"""What to render, as plain arrays. Both renderers, OpenCV's and the device's, follow the same plan."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from logitcache.config.clips import ClipInput
from logitcache.config.recipe import Recipe
from logitcache.replay import choices, draws
from logitcache.replay.choices import Choices, Mixes
from logitcache.replay.pairing import Drawn, Views


class ViewSpec(NamedTuple):
    """One rendering of each view."""

    size: tuple[int, int]
    twin: bool = False  # the same images and mix, augmented independently
    frames: int = 0  # of a video
    samples: int = 0  # of a waveform, which has no size
    rate: int = 0

    @classmethod
    def of(cls, size: tuple[int, int], clip: ClipInput | None, twin: bool = False) -> "ViewSpec":
        """For a model that takes pictures of this size, or such clips."""
        if clip and clip.sample_rate:
            return cls((0, 0), twin, samples=clip.samples, rate=clip.sample_rate)
        return cls(size, twin, (clip and clip.frames) or 0)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one view as it is rendered, with the colours last."""
        if self.samples:
            return (self.samples,)
        return (self.frames, *self.size, 3) if self.frames else (*self.size, 3)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.samples else np.uint8)

    def empty(self, count: int) -> np.ndarray:
        return np.empty((count, *self.shape), self.dtype)


class Window(NamedTuple):
    """Batches that are rendered together, and so share decodes."""

    batches: list[Views]
    specs: tuple[ViewSpec, ...]


class Mixed(NamedTuple):
    """The two images of each view, and how they are mixed."""

    own: Drawn
    other: Drawn  # the same as `own` for an unmixed view
    mixes: Mixes


@dataclass(frozen=True)
class Plan:
    """Images are augmented, and augmented images are mixed into views. Partners share their augmented images."""

    # One entry per image:
    positions: np.ndarray  # in the sample list
    # One entry per augmented image, grouped by image:
    image: np.ndarray
    seeds: np.ndarray
    # One entry per view:
    own: np.ndarray
    other: np.ndarray
    mixes: Mixes

    @classmethod
    def of(cls, mixed: Mixed, chosen: np.ndarray | slice = slice(None)) -> Self:
        """The plan for the `chosen` ones of these views."""
        wanted = [
            (drawn.positions[chosen] << 32) | drawn.seeds[chosen].view(np.uint32) for drawn in (mixed.own, mixed.other)
        ]
        augmented, uses = np.unique(np.concatenate(wanted), return_inverse=True)
        positions, image = np.unique(augmented >> 32, return_inverse=True)
        own, other = np.split(uses, 2)
        mixes = Mixes(*(values[chosen] for values in mixed.mixes))
        return cls(positions, image, augmented.astype(np.uint32), own, other, mixes)

    def choose(self, recipe: Recipe, aspect: float, shapes: np.ndarray, specs: tuple[ViewSpec, ...]) -> list[Choices]:
        """For each spec, the crop and operations of every augmented image. `shapes` is [images, 2], as decoded."""
        heights, widths = shapes[self.image].T
        drawn = {}
        for twin in {spec.twin for spec in specs}:
            seeds = twin_seeds(self.seeds) if twin else self.seeds
            drawn[twin] = choices.choose(recipe, seeds, heights, widths, aspect)
        return [drawn[spec.twin] for spec in specs]


def twin_seeds(seeds: np.ndarray) -> np.ndarray:
    return draws.hashed(draws.Stream.TWIN, seeds).astype(np.uint32)


def in_pixels(boxes: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Boxes of (top, left, bottom, right), from shares of a view to its pixels."""
    return np.rint(boxes * (size * 2)).astype(np.int64)


def view_bytes(specs: tuple[ViewSpec, ...]) -> int:
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)
