"""Turns a self-contained task into pixels. This is all that a worker does, and it needs no torch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from logitcache.config.recipe import Recipe
from logitcache.data import images
from logitcache.data.decode import decoded_shape
from logitcache.data.listing import Root
from logitcache.replay import choices, draws, operations
from logitcache.replay.choices import Choices, Mixes
from logitcache.replay.decoded import DecodedImages

_FLIP_CODES = (None, 1, 0, -1)


class ViewSpec(NamedTuple):
    """One rendering of each view."""

    size: tuple[int, int]
    twin: bool = False  # the same images and mix, augmented independently


@dataclass(frozen=True)
class Task:
    # One entry per image:
    images: np.ndarray  # rows of the sample list
    positions: np.ndarray
    keys: dict[int, str]  # by position; left out for images that are already decoded
    offsets: np.ndarray | None  # in the store of decoded images
    # One entry per augmented image, grouped by image:
    image: np.ndarray
    seeds: np.ndarray
    # One entry per view:
    own: np.ndarray
    other: np.ndarray
    mixes: Mixes
    slots: np.ndarray  # in the output


@dataclass
class Renderer:
    recipe: Recipe
    aspect: float
    roots: tuple[Root, ...]
    decoded: DecodedImages | None = None

    def render(self, task: Task, specs: tuple[ViewSpec, ...], outputs: list[np.ndarray]) -> None:
        heights, widths = decoded_shape(task.images["height"], task.images["width"], self.recipe.decode_size)
        augmented = [np.empty((len(task.seeds), *spec.size, 3), np.uint8) for spec in specs]
        drawn = {}
        for twin in {spec.twin for spec in specs}:
            seeds = draws.hashed(draws.Stream.TWIN, task.seeds).astype(np.uint32) if twin else task.seeds
            drawn[twin] = choices.choose(self.recipe, seeds, heights[task.image], widths[task.image], self.aspect)
        steps = [_steps(drawn[spec.twin], spec.size) for spec in specs]
        shapes = list(zip(heights.tolist(), widths.tolist()))
        positions, offsets = task.positions.tolist(), None if task.offsets is None else task.offsets.tolist()
        current, pixels = -1, np.empty(0)
        for n, image in enumerate(task.image.tolist()):
            if image != current:
                current, position, shape = image, positions[image], shapes[image]
                if offsets is None or self.decoded is None:
                    pixels = images.decoded(self.roots, task.keys[position], task.images[image], shape)
                elif (kept := self.decoded.get(position, offsets[image], shape)) is not None:
                    pixels = kept
                else:
                    pixels = images.decoded(self.roots, task.keys[position], task.images[image], shape)
                    self.decoded.put(position, offsets[image], pixels)
            for chosen, views in zip(steps, augmented):
                augment(pixels, views[n], *chosen[n])
        for views, out in zip(augmented, outputs):
            _mix(views, task, out)


def _in_pixels(boxes: np.ndarray, size: tuple[int, ...]) -> list[list[int]]:
    return np.rint(boxes * (size * 2)).astype(np.int64).tolist()


def _steps(chosen: Choices, size: tuple[int, int]) -> list[tuple[Any, ...]]:
    """The arguments of `augment`, as plain Python values."""
    lists = (chosen.crops, chosen.flips, chosen.operations, chosen.amounts)
    return list(zip(*(values.tolist() for values in lists), _in_pixels(chosen.erased, size)))


def augment(
    image: np.ndarray,
    view: np.ndarray,
    crop: list[int],
    flip: int,
    numbers: list[int],
    amounts: list[float],
    erased: list[int],
) -> None:
    operations.resize(operations.crop(image, *crop), view)
    if flip:
        cv2.flip(view, _FLIP_CODES[flip], view)
    for number, amount in zip(numbers, amounts):
        if number >= 0:
            operations.BY_NUMBER[number](view, amount)
    top, left, bottom, right = erased
    if bottom:
        view[top:bottom, left:right] = operations.noise(*view.shape[:2])[top:bottom, left:right]


def blend(own: np.ndarray, other: np.ndarray, ratio: float, out: np.ndarray) -> None:
    cv2.addWeighted(own, ratio, other, 1 - ratio, 0, out)


def _mix(augmented: np.ndarray, task: Task, out: np.ndarray) -> None:
    cut = task.mixes.boxes.any(1)
    columns: tuple[Any, ...] = (task.slots, task.own, task.other, task.mixes.ratio, cut)
    boxes = _in_pixels(task.mixes.boxes, out.shape[1:3])
    for slot, own, other, ratio, is_cut, (top, left, bottom, right) in zip(*(c.tolist() for c in columns), boxes):
        if is_cut or ratio == 1:
            out[slot] = augmented[own]
            if is_cut:
                out[slot, top:bottom, left:right] = augmented[other, top:bottom, left:right]
        else:
            blend(augmented[own], augmented[other], ratio, out[slot])
