"""Tells a score from luck."""

import math
from collections.abc import Collection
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


def by_recall(mean_recall: float, counts: Collection[int]) -> Standing:
    """`counts` are the images of each class. Naming the largest class earns nothing."""
    return Standing("balanced accuracy", mean_recall, 1 / len(counts), len(counts) ** 2 / sum(1 / n for n in counts))


def is_luck(standing: Standing, images: int) -> bool:
    """Whether the score may well be, on so many images that a usable model's would not."""
    _, score, chance, trials = standing

    def is_believed(share: float) -> bool:
        return 1 - at_most(math.floor(share * trials + 0.5) - 1, math.ceil(trials), chance) < LUCK

    return images >= FEWEST_IMAGES and not is_believed(score) and is_believed(chance + USABLE * (1 - chance))


def failure(standing: Standing, images: int) -> str | None:
    """What to tell of a run whose score is luck."""
    if not is_luck(standing, images):
        return None
    metric, score, chance, _ = standing
    return (
        f"The model is no better than chance, so none is exported: its {metric} on {images:,} held-out images is "
        f"{score:.0%}, and guessing gets {chance:.0%}. Likely causes: labels or a teacher that do not go with the "
        "images, an --img-size too small to show the difference, a flip or crop that changes the class (-c gentle), "
        "or too little data to learn from scratch. To export it anyway: --set must_beat_chance=false"
    )
