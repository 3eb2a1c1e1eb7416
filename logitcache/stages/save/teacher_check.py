"""Stops a teacher that is no better than chance before days are spent on it."""

import numpy as np
import torch

from logitcache import console
from logitcache.data.listing import Root
from logitcache.data.samples import Samples
from logitcache.errors import LogitcacheError
from logitcache.models.ensemble import Ensemble
from logitcache.training.order_check import by_turns
from logitcache.training.pictures import Pictures

STEP = 16  # images
MOST = 512
LUCK = 1e-3  # how unlikely a result must be before it is believed
POOREST = 0.25  # a usable teacher closes at least this share of the gap between chance and perfection


def _at_most(hits: int, trials: int, chance: float) -> float:
    distribution = torch.distributions.Binomial(trials, torch.tensor(chance, dtype=torch.float64).clamp(1e-9, 1 - 1e-9))
    return float(distribution.log_prob(torch.arange(hits + 1.0)).exp().sum())


def vet(teacher: Ensemble, samples: Samples, roots: tuple[Root, ...], labels: np.ndarray, trusted: bool) -> None:
    """Shows the teacher unaugmented labelled images, only until it has clearly beaten chance."""
    chosen = by_turns(labels)[:MOST]  # so that one large class does not make chance unbeatable
    parts = [chosen[start : start + STEP].tolist() for start in range(0, len(chosen), STEP)]
    by_spec = {model.spec: model for model in teacher.models}
    streams = [Pictures(samples, roots, by_spec[spec]).batches(parts) for spec in teacher.specs]
    guesses: list[int] = []
    hits = 0
    chance = 1.0
    for images in zip(*streams):
        log_probs = teacher.finite(images).log_probs
        assert log_probs is not None
        guesses += log_probs.argmax(1).tolist()
        truth = labels[chosen[: len(guesses)]]
        # Chance is what these guesses would score in any order, so always naming the largest class earns nothing.
        hits = int((truth == guesses).sum())
        chance = float((truth[:, None] == guesses).mean())
        chance = max(chance * (len(set(truth)) > 1), 1 / log_probs.shape[1])
        if 1 - _at_most(hits - 1, len(guesses), chance) < LUCK:
            return
    if not guesses:
        return
    finding = (
        f"The teacher gets {hits} of {len(guesses)} unaugmented images right, "
        f"where chance gets {chance * len(guesses):.1f}. "
        "Likely causes: a random head, classes in another order (--class-map), or a wrong mean and std "
        "(teacher_mean, teacher_std)."
    )
    if trusted or len(guesses) < 100 or _at_most(hits, len(guesses), chance + POOREST * (1 - chance)) > LUCK:
        console.warn(finding if trusted else f"{finding} These are too few images to be sure.")
    else:
        raise LogitcacheError(f"{finding} To save its outputs anyway: --set trust_teacher=true")
