"""Resizes and crops a whole image to the very pixels that timm's validation gives, without importing it."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from logitcache.data.listing import Root
from logitcache.data.media import images
from logitcache.late import timm

MAX_ASPECT = 16  # longer images are cropped before they are resized, or a thin one would grow without bound


def of_sample(
    framed: Callable[[Image.Image], np.ndarray], crop_mode: str, roots: Sequence[Root], key: str, row: np.void
) -> np.ndarray:
    with images.unchanged(key):
        image = images.whole(roots, key, row)
    if crop_mode == "center" and max(image.size) > MAX_ASPECT * min(image.size):
        width, height = (min(side, MAX_ASPECT * min(image.size)) for side in image.size)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    return np.asarray(framed(image))


def transform(
    size: tuple[int, int], interpolation: str, crop_pct: float, crop_mode: str
) -> Callable[[Image.Image], np.ndarray]:
    """To uint8 [3, H, W]."""
    if crop_mode == "border" or crop_pct > 1 or interpolation.upper() not in Image.Resampling.__members__:  # it pads
        settings = {"interpolation": interpolation, "crop_pct": crop_pct, "crop_mode": crop_mode}
        return timm.data.create_transform((3, *size), **settings, use_prefetcher=True)
    return functools.partial(
        _framed, size[::-1], Image.Resampling[interpolation.upper()], crop_pct, crop_mode == "squash"
    )


def _framed(wanted: tuple[int, int], filter: int, crop_pct: float, squashes: bool, image: Image.Image) -> np.ndarray:
    width, height = (math.floor(side / crop_pct) for side in wanted)
    if not squashes and width == height:
        width, height = (int(width * side / min(image.size)) for side in image.size)
    elif not squashes:
        ratio = min(image.width / width, image.height / height)
        width, height = (round(side / ratio) for side in image.size)
    left, top = round((width - wanted[0]) / 2), round((height - wanted[1]) / 2)
    cropped = image.resize((width, height), filter).crop((left, top, left + wanted[0], top + wanted[1]))
    return np.array(cropped).transpose(2, 0, 1)
