"""The reference renderer: follows a plan with OpenCV. It runs in workers, and needs no torch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from logitcache.config.recipe import Recipe
from logitcache.replay import operations
from logitcache.replay.choices import Choices
from logitcache.replay.decoded import ImageReader, ImageRefs
from logitcache.replay.plan import Plan, ViewSpec, in_pixels

_FLIP_CODES = (None, 1, 0, -1)


class RenderTask(NamedTuple):
    plan: Plan
    images: ImageRefs
    slots: np.ndarray  # where each of its views goes in the output


@dataclass(frozen=True)
class Renderer:
    recipe: Recipe
    aspect: float
    reader: ImageReader

    def render(self, task: RenderTask, specs: tuple[ViewSpec, ...], outputs: list[np.ndarray]) -> None:
        plan = task.plan
        chosen = plan.choose(self.recipe, self.aspect, task.images.shapes, specs)
        steps = [augment_arguments(each, spec.size) for each, spec in zip(chosen, specs)]
        augmented = [np.empty((len(plan.seeds), *spec.size, 3), np.uint8) for spec in specs]
        decoded = self.reader.read(task.images)
        current, pixels = -1, np.empty(0)
        for n, image in enumerate(plan.image.tolist()):
            if image != current:
                current, pixels = image, next(decoded)
            for arguments, views in zip(steps, augmented):
                augment(pixels, views[n], *arguments[n])
        for views, out in zip(augmented, outputs):
            mix(views, plan, task.slots, out)


def augment_arguments(chosen: Choices, size: tuple[int, int]) -> list[tuple[Any, ...]]:
    """The arguments of `augment` for each image, as plain Python values."""
    columns = (chosen.crops, chosen.flips, chosen.operations, chosen.amounts, in_pixels(chosen.erased, size))
    return list(zip(*(values.tolist() for values in columns)))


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


def mix(augmented: np.ndarray, plan: Plan, slots: np.ndarray, out: np.ndarray) -> None:
    cut = plan.mixes.boxes.any(1)
    columns: tuple[Any, ...] = (slots, plan.own, plan.other, plan.mixes.ratio, cut)
    boxes = in_pixels(plan.mixes.boxes, out.shape[1:3]).tolist()
    for slot, own, other, ratio, is_cut, (top, left, bottom, right) in zip(*(c.tolist() for c in columns), boxes):
        if is_cut or ratio == 1:
            out[slot] = augmented[own]
            if is_cut:
                out[slot, top:bottom, left:right] = augmented[other, top:bottom, left:right]
        else:
            blend(augmented[own], augmented[other], ratio, out[slot])
