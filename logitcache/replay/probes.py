"""Built-in pictures put through each decoder and operation on its own.

A cache keeps the results. Doing them again tells whether this installation renders what the teacher saw, with no
teacher and none of the user's images.
"""

import contextlib
import functools
import io
import platform
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import PIL
from PIL import Image

from logitcache import __version__, files
from logitcache.cache.manifest import Manifest
from logitcache.config.recipe import OPERATIONS, Recipe
from logitcache.data import decode
from logitcache.errors import CacheError
from logitcache.replay import choices, draws, operations, render
from logitcache.replay.pairing import Pairing, Views

# Differences in grey levels that still count as rounding.
MEAN_ROUNDING, MAX_ROUNDING = 1.0, 12
_AMOUNTS = {"rotate": 23.0, "posterize": 2, "solarize": 100, "solarize_add": 70}
_AMOUNTS |= dict.fromkeys(("color", "contrast", "brightness", "sharpness"), 1.7)


@dataclass(frozen=True)
class Verdict:
    rounded: list[str]
    different: list[str]

    @property
    def word(self) -> str:
        return "different" if self.different else "rounding" if self.rounded else "identical"


def versions() -> dict[str, str]:
    libraries = {"opencv": cv2.__version__, "pillow": PIL.__version__, "numpy": np.__version__}
    return {"logitcache": __version__, **libraries, "machine": platform.machine()}


def picture(side: int = 24) -> np.ndarray:
    y, x = np.mgrid[:side, :side] * 24 // side
    base = np.stack([30 + 7 * x, 200 - 6 * y, 60 + 90 * ((x // 6 + y // 5) % 2)], -1)
    return (base + draws.below(draws.hashed(np.arange(base.size)), 24).reshape(base.shape)).astype(np.uint8)


def _encoded() -> dict[str, bytes]:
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


def _drawn(recipe: Recipe) -> np.ndarray:
    """A digest of many draws, as bytes that differ wholly if any draw does."""
    pairing, views = Pairing(1, [61], recipe.block_epochs), Views.of(5, np.arange(61))
    positions, seeds = pairing.draw(views)
    chosen = choices.choose(recipe, seeds, 300 + positions, 400 - positions, 1.0)
    values = [pairing.partners(views).rows, *chosen, *choices.mixes(recipe, seeds, positions >= 0)]
    text = files.checksum(b"".join(np.rint(np.asarray(v) * 4096).astype("<i8").tobytes() for v in values))
    return np.unpackbits(np.frombuffer(bytes.fromhex(text), np.uint8)) * np.uint8(255)


def _probes(recipe: Recipe, encoded: dict[str, bytes]) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
    for name, data in encoded.items():
        for halvings in range(4 if name == "JPEG" else 2):
            yield f"{name} decoding at 1/{1 << halvings}", functools.partial(_decoded, data, halvings)
    used = set(recipe.aa_ops if recipe.aa else ()) | ({"color"} if recipe.grayscale_prob else set())
    for name in sorted(used | ({"brightness", "contrast", "color"} if recipe.color_jitter else set())):
        yield name, functools.partial(_applied, name)
    yield "enlarging", functools.partial(_resized, 29)
    yield "shrinking", functools.partial(_resized, 9)
    yield "erasing", lambda: operations.noise(224, 224)[:8, :8]
    yield "mixup", _blended
    yield "random draws", functools.partial(_drawn, recipe)


def record(recipe: Recipe) -> bytes:
    encoded = _encoded()
    results = {name: probe().tobytes() for name, probe in _probes(recipe, encoded)}
    return zlib.compress(files.pack({"files": encoded, "results": results}))


def compare(recipe: Recipe, recorded: bytes) -> Verdict:
    verdict = Verdict([], [])
    try:
        stored: Any = files.unpack(zlib.decompressobj().decompress(recorded, 1 << 22))
        probes, results = dict(_probes(recipe, stored["files"])), dict(stored["results"])
    except (ValueError, KeyError, TypeError, AttributeError, zlib.error) as error:
        raise CacheError(
            "The probes in the cache's manifest are damaged. Restore it from a copy.", "manifest"
        ) from error
    for name, expected in results.items():
        try:
            gap = np.abs(probes[name]().reshape(-1).astype(int) - np.frombuffer(expected, np.uint8))
        except (decode.Undecodable, KeyError, ValueError, TypeError, cv2.error):
            gap = np.array([255])
        if gap.any():
            small = gap.mean() <= MEAN_ROUNDING and gap.max() <= MAX_ROUNDING
            (verdict.rounded if small else verdict.different).append(name)
    return verdict


def verify(manifest: Manifest) -> Verdict:
    """Raises if the pixels have drifted."""
    verdict = compare(manifest.recipe, manifest.probes)
    if verdict.different:
        saved, now = (", ".join(f"{k} {v}" for k, v in found.items()) for found in (manifest.versions, versions()))
        raise CacheError(
            f"This installation renders other pixels than the teacher saw, in: {', '.join(verdict.different)}. "
            f"The cache was saved with {saved}; this is {now}. Install the saved versions, or save a new cache.",
            "drifted_pixels",
        )
    return verdict
