"""The pixel operations. Each changes a uint8 [height, width, 3] view in place."""

import functools
import math
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from logitcache.config.recipe import OPERATIONS
from logitcache.replay import draws

FILL = (128, 128, 128)  # the same for every model, whatever its mean
LUMA = (0.299, 0.587, 0.114)
_LEVELS = np.arange(256)
_remembered = functools.lru_cache(maxsize=4096)


def resize(image: np.ndarray, out: np.ndarray) -> None:
    """Bilinear, after halving (a 2×2 mean) while the image is twice too large: antialiased at little cost."""
    height, width = out.shape[:2]
    h, w = image.shape[:2]
    while h >= 2 * height or w >= 2 * width:
        h, w = (h // 2 if h >= 2 * height else h), (w // 2 if w >= 2 * width else w)
        image = cv2.resize(image, (w, h))
    cv2.resize(image, (width, height), out)


def crop(image: np.ndarray, top: int, left: int, height: int, width: int) -> np.ndarray:
    """Mirrors the image where the box reaches outside it."""
    below, right = top + height - image.shape[0], left + width - image.shape[1]
    if top >= 0 and left >= 0 and below <= 0 and right <= 0:
        return image[top : top + height, left : left + width]
    above, before = max(-top, 0), max(-left, 0)
    padded = cv2.copyMakeBorder(image, above, max(below, 0), before, max(right, 0), cv2.BORDER_REFLECT_101)
    return padded[top + above : top + above + height, left + before : left + before + width]


@functools.lru_cache(maxsize=16)
def noise(height: int, width: int) -> np.ndarray:
    """What erased boxes show: one fixed picture, close to a standard normal after the usual normalisation."""
    bits = draws.hashed(draws.Stream.NOISE, np.arange(224 * 224 * 3))
    picture = np.rint(114 + 58 * draws.normal(bits)).clip(0, 255).astype(np.uint8).reshape(224, 224, 3)
    out = np.empty((height, width, 3), np.uint8)
    resize(picture, out)
    return out


def autocontrast(view: np.ndarray, _: float) -> None:
    planes = cv2.split(view)
    for plane in planes:
        low, high = cv2.minMaxLoc(plane)[:2]
        if high > low and high - low < 255:
            cv2.convertScaleAbs(plane, plane, 255 / (high - low), -low * 255 / (high - low))
    cv2.merge(planes, view)


def equalize(view: np.ndarray, _: float) -> None:
    cv2.merge([cv2.equalizeHist(plane) for plane in cv2.split(view)], view)


def invert(view: np.ndarray, _: float) -> None:
    cv2.bitwise_not(view, view)


def posterize(view: np.ndarray, bits: float) -> None:
    view &= np.uint8(256 - (1 << 8 - int(bits)))


@_remembered
def _tone_table(threshold: float, added: float | None) -> np.ndarray:
    if added is None:
        return np.where(threshold > _LEVELS, _LEVELS, 255 - _LEVELS).astype(np.uint8)
    return np.where(threshold > _LEVELS, _LEVELS + added, _LEVELS).clip(0, 255).astype(np.uint8)


def solarize(view: np.ndarray, threshold: float) -> None:
    cv2.LUT(view, _tone_table(threshold, None), view)


def solarize_add(view: np.ndarray, added: float) -> None:
    cv2.LUT(view, _tone_table(128, added), view)


def saturation_matrix(factor: Any) -> np.ndarray:
    return (factor * np.eye(3) + (1 - factor) * np.array(LUMA)).astype(np.float32)


_saturation_matrix = _remembered(saturation_matrix)


def color(view: np.ndarray, factor: float) -> None:
    cv2.transform(view, _saturation_matrix(factor), view)


def contrast(view: np.ndarray, factor: float) -> None:
    red, green, blue, _ = cv2.mean(view)
    grey = round(LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue)
    cv2.addWeighted(view, factor, view, 0, (1 - factor) * grey, view)


def brightness(view: np.ndarray, factor: float) -> None:
    cv2.convertScaleAbs(view, view, factor)


def blur_weight(sharpness: Any) -> Any:
    """Pillow's smoothing kernel is 9/13 of a 3×3 mean and 4/13 of the pixel itself."""
    return (1 - sharpness) * 9 / 13


def sharpness(view: np.ndarray, factor: float) -> None:
    blurred = blur_weight(factor)
    cv2.addWeighted(view, 1 - blurred, cv2.blur(view, (3, 3)), blurred, 0, view)


def _warp(view: np.ndarray, matrix: np.ndarray) -> None:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    cv2.warpAffine(view.copy(), matrix, view.shape[1::-1], view, flags, cv2.BORDER_CONSTANT, FILL)


@_remembered
def _rotation(degrees: float, height: int, width: int) -> np.ndarray:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = (width - 1) / 2, (height - 1) / 2
    return np.array([[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y]])


def rotate(view: np.ndarray, degrees: float) -> None:
    _warp(view, _rotation(degrees, *view.shape[:2]))


def shear_x(view: np.ndarray, slope: float) -> None:
    _warp(view, np.array([[1, slope, slope / 2], [0, 1, 0]]))


def shear_y(view: np.ndarray, slope: float) -> None:
    _warp(view, np.array([[1, 0, 0], [slope, 1, slope / 2]]))


def _shift(lines: np.ndarray, share: float) -> None:
    """Moves by whole pixels, which is a copy."""
    step = max(-len(lines), min(round(share * len(lines)), len(lines)))
    if step > 0:
        lines[:-step] = lines[step:]
        lines[-step:] = FILL[0]
    elif step < 0:
        lines[-step:] = lines[:step]
        lines[:-step] = FILL[0]


def translate_x(view: np.ndarray, share: float) -> None:
    _shift(view.swapaxes(0, 1), share)


def translate_y(view: np.ndarray, share: float) -> None:
    _shift(view, share)


BY_NUMBER: list[Callable[[np.ndarray, float], None]] = [globals()[name] for name in OPERATIONS]
