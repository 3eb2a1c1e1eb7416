"""Clips on the page: a sound as its log-mel picture with a player, and a video as four of its frames."""

import base64
import io
from collections.abc import Sequence
from typing import Any, Protocol

import cv2
import numpy as np
import torch

from logitcache.data.listing import Root
from logitcache.data.media import modalities, sound, streams, video
from logitcache.data.media.decode import decoded_shape
from logitcache.data.samples import Samples, milliseconds
from logitcache.models import fronts
from logitcache.replay.clip_render import frame_times
from logitcache.report import markup
from logitcache.report.markup import Html, tag

SIDE = 252  # twice the width on the page
SHOWN_FRAMES = 4
PLAYED_RATE = 16_000
PLAYED_SECONDS = 10


class Files(Protocol):
    @property
    def samples(self) -> Samples: ...
    @property
    def roots(self) -> Sequence[Root]: ...


def of_sound(waveform: np.ndarray, rate: int, *lines: Any) -> Html:
    log_mel = fronts.LogMel(rate, len(waveform), (fronts.MEL_BANDS, SIDE), (-12.0,), (20 / 255,))
    levels = log_mel(torch.tensor(waveform)[None])[0, 0].flip(0).clamp(0, 255).byte().numpy()
    picture = cv2.applyColorMap(cv2.resize(levels, (SIDE, SIDE * 2 // 3)), cv2.COLORMAP_MAGMA)[..., ::-1]
    played = sound.resampled(waveform, rate, PLAYED_RATE).clip(-1, 1)
    sound.libraries()[0].write(buffer := io.BytesIO(), played, PLAYED_RATE, format="MP3")
    source = f"data:audio/mpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return markup.figure(picture, tag("audio", src=source, controls="", preload="none"), *lines)


def of_frames(frames: np.ndarray, *lines: Any) -> Html:
    """Takes uint8 [frames, H, W, 3]."""
    size = (SIDE // 2, max(1, round(SIDE // 2 * frames.shape[1] / frames.shape[2])))
    chosen = np.linspace(0, len(frames) - 1, SHOWN_FRAMES).round().astype(int)
    first, second, third, fourth = (cv2.resize(frames[n], size, interpolation=cv2.INTER_AREA) for n in chosen)
    return markup.figure(np.vstack([np.hstack([first, second]), np.hstack([third, fourth])]), *lines)


def of_file(files: Files, position: int, *lines: Any) -> Html:
    """A video from its beginning to its end, or the first seconds of a sound."""
    row = files.samples.rows[position]
    root = files.roots[row["origin"]]
    length, decoding = milliseconds(row) / 1000, root.clip_decoding
    with streams.verified(files.roots, files.samples.keys[position], row) as file:
        if root.modality == "video":
            height, width = map(int, decoded_shape(row["height"], row["width"], SIDE))
            frames = video.frames(file, frame_times(0, length, SHOWN_FRAMES).tolist(), (height, width), decoding)
            return of_frames(np.stack(list(frames)), *lines)
        (played,) = modalities.excerpts("audio", file, [0], min(length, PLAYED_SECONDS), PLAYED_RATE, decoding)
        return of_sound(played, PLAYED_RATE, *lines)
