"""The unaugmented clips on which a model is scored."""

import math
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
from PIL import Image

from logitcache.data import samples
from logitcache.data.listing import Root
from logitcache.data.media import modalities, sound, streams, video
from logitcache.models.model import Model
from logitcache.replay.clip_render import frame_times
from logitcache.replay.plan import view_bytes

ONE_CLIP = 1.1  # a file up to this many clips long has no use for several
FEWEST_CLIPS = 4  # of a longer one
PIECE_BYTES = 1 << 23  # of clips that are decoded in one go


def takes_peaks(model: Model) -> bool:
    """A tag holds for a file if it holds for any of its clips. All else is the mean over them."""
    return model.output.multi_label and not model.scored_clips


def starts(model: Model, row: np.void) -> np.ndarray:
    """Evenly spaced, from the file's beginning to its end. Unless the model has a number of them, they leave no gap."""
    assert model.clip
    length, seconds = samples.milliseconds(row) / 1000, model.clip.seconds
    room, is_short = max(length - seconds, 0), length <= ONE_CLIP * seconds
    if model.scored_clips:
        count = 1 if is_short else model.scored_clips
    elif is_short:
        count = 1 if room < sound.SHORTEST_SECONDS else 2
    else:  # for tags they overlap by half, so that an event on the border of two is in the middle of a third
        count = max(FEWEST_CLIPS, 1 + math.ceil(room / seconds * (2 if takes_peaks(model) else 1)))
    return np.linspace(0, room, count) if count > 1 else np.array([room / 2])


def pieces(model: Model, roots: Sequence[Root], key: str, row: np.void, begins: np.ndarray) -> Iterator[np.ndarray]:
    """A few clips at a time: float32 [clips, samples] if the model hears, and else uint8 [clips, frames, 3, H, W]."""
    step = max(1, PIECE_BYTES // view_bytes((model.spec,)))
    with streams.verified(roots, key, row) as file:
        for first in range(0, len(begins), step):
            yield _read(model, roots[row["origin"]], file, row, begins[first : first + step].tolist())


def _read(model: Model, root: Root, file: BinaryIO, row: np.void, begins: list[float]) -> np.ndarray:
    clip = model.clip
    assert clip
    if clip.sample_rate:
        heard = modalities.excerpts(root.modality, file, begins, clip.seconds, clip.sample_rate, root.clip_decoding)
        return np.stack(heard)
    assert clip.frames
    times = np.concatenate([frame_times(start, clip.seconds, clip.frames) for start in begins])
    order, transform = np.argsort(times), model.image_transform()
    pictures = np.empty((len(times), 3, *model.size), np.uint8)
    shape = (int(row["height"]), int(row["width"]))
    for place, pixels in zip(order, video.frames(file, times[order].tolist(), shape, root.clip_decoding)):
        pictures[place] = transform(Image.fromarray(pixels))
    return pictures.reshape(len(begins), clip.frames, 3, *model.size)
