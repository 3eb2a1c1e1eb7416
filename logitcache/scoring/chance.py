"""Tells a score from luck."""

import math
from typing import NamedTuple

import torch

LUCK = 0.01  # how unlikely a score must be by chance before it is believed
FEWEST_IMAGES = 30
USABLE = 1 / 3  # of the way from chance to perfection


class Standing(NamedTuple):
    """A score beside what guessing would get, both from 0 to 1."""

    metric: str
    score: float
    chance: float
    trials: float  # how many independent answers the score is worth


def at_most(hits: int, trials: int, chance: float) -> float:
    """The probability of no more hits than these."""
    distribution = torch.distributions.Binomial(trials, torch.tensor(chance, dtype=torch.float64).clamp(1e-9, 1 - 1e-9))
    return float(distribution.log_prob(torch.arange(hits + 1.0)).exp().sum())


def failure(standing: Standing, images: int, epochs: int) -> str | None:
    """A message if the score may well be luck, on so many images that a usable model's would not."""
    metric, score, chance, trials = standing

    def is_believed(share: float) -> bool:
        return 1 - at_most(math.floor(share * trials + 0.5) - 1, math.ceil(trials), chance) < LUCK

    if images < FEWEST_IMAGES or is_believed(score) or not is_believed(chance + USABLE * (1 - chance)):
        return None
    return (
        f"The model is no better than chance, so none is exported: its {metric} on {images:,} held-out images is "
        f"{score:.0%}, and guessing gets {chance:.0%}. Likely causes: labels or a teacher that do not go with the "
        "images, an --img-size too small to show the difference, a flip or crop that changes the class (-c gentle), "
        f"or too little data to learn from scratch. To export it anyway, run this again with --epochs {epochs}."
    )
