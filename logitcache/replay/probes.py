"""Built-in pictures, sounds or videos put through each decoder and operation on its own.

A cache keeps the results. Doing them again tells whether this installation renders what the teacher saw, with no
teacher and none of the user's images.
"""

import functools
import platform
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import PIL

from logitcache import __version__, files
from logitcache.cache.manifest import Manifest
from logitcache.config.recipe import Recipe
from logitcache.data.media import decode
from logitcache.errors import CacheError
from logitcache.replay import choices, clip_probes, modalities
from logitcache.replay.image_probes import amount as amount
from logitcache.replay.image_probes import picture as picture
from logitcache.replay.pairing import Pairing, Views

# Differences in grey levels that still count as rounding.
MEAN_ROUNDING, MAX_ROUNDING = 1.0, 12


@dataclass(frozen=True)
class Verdict:
    rounded: list[str]
    different: list[str]

    @property
    def word(self) -> str:
        return "different" if self.different else "rounding" if self.rounded else "identical"


def versions(modality: str = "image") -> dict[str, str]:
    libraries = {"opencv": cv2.__version__, "pillow": PIL.__version__, "numpy": np.__version__}
    return {
        "logitcache": __version__,
        **libraries,
        **modalities.ALL[modality].versions(),
        "machine": platform.machine(),
    }


def _drawn(recipe: Recipe) -> np.ndarray:
    """A digest of many draws, as bytes that differ wholly if any draw does."""
    pairing, views = Pairing(1, [61], recipe.block_epochs), Views.of(5, np.arange(61))
    positions, seeds = pairing.draw(views)
    chosen = choices.choose(recipe, seeds, 300 + positions, 400 - positions, 1.0)
    values = [pairing.partners(views).rows, *chosen, *choices.mixes(recipe, seeds, positions >= 0)]
    if recipe.clip_seconds:
        values += clip_probes.drawn(recipe, seeds)
    text = files.checksum(b"".join(np.rint(np.asarray(v) * 4096).astype("<i8").tobytes() for v in values))
    return np.unpackbits(np.frombuffer(bytes.fromhex(text), np.uint8)) * np.uint8(255)


def _probes(recipe: Recipe, encoded: dict[str, bytes]) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
    yield from modalities.of(recipe).probes(recipe, encoded)
    yield "random draws", functools.partial(_drawn, recipe)


def record(recipe: Recipe) -> bytes:
    encoded = modalities.of(recipe).probe_files()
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
            got = probes[name]().reshape(-1)
            gap = np.abs(got.astype(float) - np.frombuffer(expected, got.dtype))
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
        both = (manifest.versions, versions(manifest.recipe.modality))
        saved, now = (", ".join(f"{k} {v}" for k, v in found.items()) for found in both)
        what = "samples" if manifest.recipe.modality == "audio" else "pixels"
        raise CacheError(
            f"This installation renders other {what} than the teacher saw, in: {', '.join(verdict.different)}. "
            f"The cache was saved with {saved}; this is {now}. Install the saved versions, or save a new cache.",
            "drifted_pixels",
        )
    return verdict
