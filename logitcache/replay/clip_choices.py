"""What a seed means for a clip: its start, and the gain, shift and masks of its sound."""

from typing import NamedTuple

import numpy as np

from logitcache.config.recipe import Recipe
from logitcache.replay import draws
from logitcache.replay.draws import Stream, uniform

MASKS = 2  # of each kind


class SoundChoices(NamedTuple):
    gains: np.ndarray  # [n] factors
    shifts: np.ndarray  # [n] as shares of the clip; what leaves at one end comes back at the other
    time_masks: np.ndarray  # [n, MASKS, 2] from and to, as shares of the clip
    frequency_masks: np.ndarray  # [n, MASKS, 2] from and to, as shares of the mel scale up to half the decoding rate


def starts(recipe: Recipe, seeds: np.ndarray, milliseconds: np.ndarray) -> np.ndarray:
    """In seconds, from the files' lengths. A file that is shorter than a clip starts at 0, and is padded."""
    assert recipe.clip_seconds
    room = (milliseconds - round(1000 * recipe.clip_seconds)).clip(0)
    return draws.below(draws.words(Stream.START, seeds, 1)[0], room + 1) / 1000


def choose_sound(recipe: Recipe, seeds: np.ndarray) -> SoundChoices:
    bits = draws.words(Stream.SOUND, seeds, 2 + 4 * MASKS)
    loudest = 10 ** (recipe.gain_db / 20)
    time_bits, frequency_bits = np.split(bits[2:], 2)
    return SoundChoices(
        gains=draws.log_uniform(bits[0], 1 / loudest, loudest),
        shifts=uniform(bits[1], -recipe.time_shift, recipe.time_shift),
        time_masks=_masks(time_bits, recipe.time_mask),
        frequency_masks=_masks(frequency_bits, recipe.freq_mask),
    )


def _masks(bits: np.ndarray, widest: float) -> np.ndarray:
    widths = uniform(bits[:MASKS], 0, widest)
    lows = uniform(bits[MASKS:]) * (1 - widths)
    return np.stack([lows, lows + widths]).T
