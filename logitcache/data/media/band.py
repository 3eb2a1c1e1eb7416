"""Finds sound that is too high or too low for a waveform of some rate to tell it apart."""

from collections.abc import Sequence

import numpy as np

HUM_BINS = 3  # of a short frame: mains hum and wind, which say nothing about what was recorded
AUDIBLE = 1e-3  # an amplitude, as a share of full scale
LOUDER = 10  # in power: by how much the sound above must outdo all within the band
FAINT = 1e-3  # in power, beside the loudest tone of the file
EVENT = 30  # in power, over a frequency's median; noise does not reach that
FAR_LOUDER = 300  # in power, for sound below the band, where everyday rumble is strong too
DRIFT_HERTZ = 1


def lowest(rate: int) -> float:
    """Below this, all tones fall into one bin of a model's spectrum."""
    return min(20, rate / 800)


def outside(excerpts: Sequence[np.ndarray], own: int, rate: int) -> float | None:
    """The frequency at which a file's sound lies, if that is outside the band of `rate`. `own` is the file's rate."""
    return (_above(excerpts, own, rate) if own > rate else None) or _below(excerpts, own, rate)


def _powers(frames: np.ndarray) -> np.ndarray:
    """A steady tone gives its squared amplitude."""
    length = frames.shape[-1]
    windowed = (frames - frames.mean(-1, keepdims=True)) * np.hanning(length).astype(np.float32)
    return np.abs(np.fft.rfft(windowed) * (4 / length)) ** 2


def _above(excerpts: Sequence[np.ndarray], own: int, rate: int) -> float | None:
    """Either the loudest tone lies above, or all that stands out from a steady background does."""
    length = min(max(own // 100, 64 * own // rate), len(excerpts[0]))
    hertz = np.fft.rfftfreq(length, 1 / own)
    peaks, events = np.zeros((2, len(hertz)))
    for excerpt in excerpts:
        powers = _powers(excerpt[: len(excerpt) // length * length].reshape(-1, length))
        peaks = np.maximum(peaks, powers.max(0))
        events = np.maximum(events, powers.max(0) - EVENT * np.median(powers, 0))
    for levels in (peaks, events):
        above, within = levels * (hertz > rate / 2), (levels * (hertz <= rate / 2))[HUM_BINS:]
        if above.max() > max(LOUDER * within.max(initial=0), FAINT * peaks.max(), AUDIBLE**2):
            return float(hertz[above.argmax()])
    return None


def _below(excerpts: Sequence[np.ndarray], own: int, rate: int) -> float | None:
    hertz = np.fft.rfftfreq(len(excerpts[0]), 1 / own)
    powers = np.mean([_powers(excerpt) for excerpt in excerpts], 0)
    below = powers * ((hertz >= DRIFT_HERTZ) & (hertz < lowest(rate)))
    is_alone = below.sum() > max(FAR_LOUDER * powers[hertz > 2 * lowest(rate)].sum(), AUDIBLE**2)
    return float(hertz[below.argmax()]) if is_alone else None
