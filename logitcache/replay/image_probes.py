"""Built-in pictures, put through each decoder and operation on its own."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image

from logitcache.config.recipe import OPERATIONS, Recipe
from logitcache.data.media import decode
from logitcache.data.samples import LOST_ON_WHITE
from logitcache.replay import draws, operations, render

_AMOUNTS = {"rotate": 23.0, "posterize": 2, "solarize": 100, "solarize_add": 70}
_AMOUNTS |= dict.fromkeys(("color", "contrast", "brightness", "sharpness"), 1.7)


def picture(side: int = 24) -> np.ndarray:
    y, x = np.mgrid[:side, :side] * 24 // side
    base = np.stack([30 + 7 * x, 200 - 6 * y, 60 + 90 * ((x // 6 + y // 5) % 2)], -1)
    return (base + draws.below(draws.hashed(np.arange(base.size)), 24).reshape(base.shape)).astype(np.uint8)


def image_files() -> dict[str, bytes]:
    small = Image.fromarray(picture(16))
    see_through = Image.fromarray(np.dstack([picture(16), picture(16)[..., 0]]))
    pictures = {
        "JPEG": Image.fromarray(picture(32)),
        "JPEG cmyk": small.convert("CMYK"),
        "PNG alpha": see_through,
        "PNG 16-bit": Image.fromarray(picture(16)[..., 0].astype(np.uint16) * 257),
        **dict.fromkeys(("WEBP", "GIF", "TIFF", "BMP"), small),
    }
    encoded = {}
    for name, image in pictures.items():
        with contextlib.suppress(KeyError, OSError):  # this Pillow was built without the format
            image.save(buffer := io.BytesIO(), name.split()[0])
            encoded[name] = buffer.getvalue()
    return encoded


def _decoded(data: bytes, halvings: int) -> np.ndarray:
    header = decode.examine(data)
    if header.detail == LOST_ON_WHITE:  # the probe is of the blending, which is the same on any ground
        header = header._replace(detail=0)
    return decode.decode(data, header, (header.height >> halvings, header.width >> halvings))


def amount(operation: str) -> float:
    """A strength at which the operation changes the picture clearly."""
    return _AMOUNTS.get(operation, 0.27)


def _applied(name: str) -> np.ndarray:
    operations.BY_NUMBER[OPERATIONS.index(name)](view := picture(), amount(name))
    return view


def _resized(side: int) -> np.ndarray:
    operations.resize(operations.crop(picture(), -2, 1, 21, 22), out := np.empty((side, side, 3), np.uint8))
    return out


def _blended() -> np.ndarray:
    render.blend(picture(), picture()[::-1].copy(), 77 / 256, out := picture())
    return out


def probes(recipe: Recipe, encoded: dict[str, bytes]) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
    for name, data in encoded.items():
        for halvings in range(4 if name == "JPEG" else 2):
            yield f"{name} decoding at 1/{1 << halvings}", functools.partial(_decoded, data, halvings)
    yield from of_operations(recipe)


def of_operations(recipe: Recipe) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
    used = set(recipe.aa_ops if recipe.aa else ()) | ({"color"} if recipe.grayscale_prob else set())
    for name in sorted(used | ({"brightness", "contrast", "color"} if recipe.color_jitter else set())):
        yield name, functools.partial(_applied, name)
    yield "enlarging", functools.partial(_resized, 29)
    yield "shrinking", functools.partial(_resized, 9)
    yield "erasing", lambda: operations.noise(224, 224)[:8, :8]
    yield "mixup", _blended
