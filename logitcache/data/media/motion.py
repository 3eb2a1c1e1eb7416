"""How a sound or a video changes over time, which stays the same when it is saved again."""

from typing import BinaryIO

import numpy as np

from logitcache.data.listing import Root
from logitcache.data.media import modalities, video

RATE, LONGEST_SECONDS = 8000, 5
FRAME = 512  # samples
STEPS, BANDS = 22, 8
FLOOR = 1e-4  # in power, beside the loudest band: codecs do not keep what is fainter


def of_sound(root: Root, file: BinaryIO, length: float) -> np.ndarray:
    """[STEPS × BANDS]: how the log power of each band changes beside that of the next, in the middle of the file."""
    seconds = min(length, LONGEST_SECONDS)
    (waveform,) = modalities.excerpts(root.modality, file, [(length - seconds) / 2], seconds, RATE, root.clip_decoding)
    if len(waveform) < 2 * FRAME or not waveform.any():
        return np.zeros(STEPS * BANDS, np.float32)
    starts = np.linspace(0, len(waveform) - FRAME, 8 * (STEPS + 1)).astype(int)
    spectra = np.abs(np.fft.rfft(waveform[starts[:, None] + np.arange(FRAME)] * np.hanning(FRAME))) ** 2
    edges = np.geomspace(8, 0.4 * FRAME, BANDS + 2).astype(int)
    powers = np.add.reduceat(spectra, edges, 1)[:, :-1].reshape(STEPS + 1, -1, BANDS + 1).mean(1)
    levels = np.log(powers + FLOOR * powers.max() + 1e-12)
    return np.diff(np.diff(levels, axis=0), axis=1).ravel().astype(np.float32)


def of_video(root: Root, file: BinaryIO, length: float, side: int) -> np.ndarray:
    """[side, side, 3]: what changes between two frames. So the clips of one fixed camera are not alike."""
    first, second = video.frames(file, [0.29 * length, 0.71 * length], (side, side), root.clip_decoding)
    return second.astype(np.float32) - first
