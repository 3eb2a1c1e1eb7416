"""All that replay needs to know of a modality. The plan, the order, the store and the checker are the same for all."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from logitcache.config.recipe import Recipe
from logitcache.data.media import decode, sound, video
from logitcache.replay import clip_probes, clip_render, image_probes
from logitcache.replay.render import Renderer


class Modality(NamedTuple):
    renderer: type[Renderer]
    kept_bytes: Callable[[Recipe, np.ndarray], np.ndarray] | None  # of each row's sample, decoded; None if never kept
    probe_files: Callable[[], dict[str, bytes]]
    probes: Callable[[Recipe, dict[str, bytes]], Iterator[tuple[str, Callable[[], np.ndarray]]]]
    versions: Callable[[], dict[str, str]]  # of the libraries that it needs beside OpenCV and Pillow


def _image_bytes(recipe: Recipe, rows: np.ndarray) -> np.ndarray:
    heights, widths = decode.decoded_shape(rows["height"], rows["width"], recipe.decode_size)
    return 3 * heights * widths


def _sound_bytes(recipe: Recipe, rows: np.ndarray) -> np.ndarray:
    return 4 * clip_render.whole_samples(recipe, rows)


ALL = {
    "image": Modality(Renderer, _image_bytes, image_probes.image_files, image_probes.probes, dict),
    "audio": Modality(
        clip_render.ClipRenderer, _sound_bytes, clip_probes.sound_files, clip_probes.probes, sound.versions
    ),
    "video": Modality(clip_render.ClipRenderer, None, clip_probes.video_files, clip_probes.probes, video.versions),
}


def of(recipe: Recipe) -> Modality:
    return ALL[recipe.modality]
