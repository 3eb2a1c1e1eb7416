"""The evenly spaced, unaugmented clips on which a model is scored."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from logitcache.data import samples
from logitcache.data.listing import Root
from logitcache.data.media import modalities, streams, video
from logitcache.models.model import Model
from logitcache.replay.clip_render import frame_times

ONE_CLIP = 1.1  # a file up to this many clips long is scored on its middle alone


def starts(length: float, seconds: float, count: int) -> np.ndarray:
    """From the file's beginning to its end."""
    room = max(length - seconds, 0)
    return np.linspace(0, room, count) if count > 1 and length > ONE_CLIP * seconds else np.array([room / 2])


def read(model: Model, roots: Sequence[Root], key: str, row: np.void) -> np.ndarray:
    """float32 [clips, samples] for a model that hears, and else uint8 [clips, frames, 3, H, W]."""
    clip = model.clip
    assert clip
    begins = starts(samples.milliseconds(row) / 1000, clip.seconds, model.scored_clips)
    with streams.verified(roots, key, row) as file:
        if clip.sample_rate:
            hear = modalities.SOUND_READERS[roots[row["origin"]].modality]
            return np.stack([hear(file, start, clip.seconds, clip.sample_rate) for start in begins])
        assert clip.frames
        times = np.concatenate([frame_times(start, clip.seconds, clip.frames) for start in begins])
        order, transform = np.argsort(times), model.image_transform()
        pictures = np.empty((len(times), 3, *model.size), np.uint8)
        for place, pixels in zip(
            order, video.frames(file, times[order].tolist(), (int(row["height"]), int(row["width"])))
        ):
            pictures[place] = transform(Image.fromarray(pixels))
    return pictures.reshape(len(begins), clip.frames, 3, *model.size)


def stacked(clips: Iterable[np.ndarray]) -> Tensor:
    """A file with one clip repeats it, which leaves its mean as it is."""
    return torch.from_numpy(np.stack(np.broadcast_arrays(*clips)))
