"""Which photos are most worth a label, and which of the labelled ones are a fair sample."""

import numpy as np
import torch
from torch import Tensor, nn

QUEUE = 30
RANDOM_EVERY = 6
POOL = 1500  # of the least sure photos, and as many again of any
REACH = 0.2  # the cosine distance at which a label tells 1/e as much about another photo
SKIPPED = 0.1  # the share of the random photos that may have been passed over


def queue(features: Tensor, probabilities: Tensor, is_marked: np.ndarray) -> list[int]:
    """The photos are in random order, so the first open ones are a random draw. Those take turns with the rest."""
    drawn = np.flatnonzero(~is_marked)[: QUEUE // RANDOM_EVERY].tolist()
    chosen = [photo for photo in herded(features, probabilities, is_marked, QUEUE) if photo not in drawn]
    turn = -int(is_marked.sum() + 1) % RANDOM_EVERY
    for number, photo in enumerate(drawn):
        chosen.insert(turn + number * RANDOM_EVERY, photo)
    return chosen[:QUEUE]


def herded(features: Tensor, probabilities: Tensor, is_marked: np.ndarray, count: int) -> list[int]:
    """Uncertainty herding (Bae et al., 2025): each photo is like many unsure ones that no labelled photo is like."""
    best = nn.functional.pad(probabilities, (0, 1)).topk(2).values
    doubt, rest = 1 - best[:, 0] + best[:, 1], np.flatnonzero(~is_marked)
    pool = np.union1d(rest[:POOL], rest[np.argsort(-doubt.numpy()[rest], kind="stable")[:POOL]])
    centre = features[: 2 * POOL].mean(0)
    own, marked = (
        nn.functional.normalize(features[each] - centre) for each in (pool, np.flatnonzero(is_marked)[: 2 * POOL])
    )

    def likeness(others: Tensor) -> Tensor:
        return (others @ own.T).sub_(1).div_(REACH).exp_().mul_(doubt[pool])

    offers, covered = likeness(own), nn.functional.pad(likeness(marked), (0, 0, 0, 1)).amax(0)
    gains, chosen = (offers - covered).relu_().sum(1), list[int]()
    while len(chosen) < min(count, len(pool)):
        # A gain only ever falls, so a photo that still leads once it is brought up to date is the best.
        leaders = gains.topk(min(32, len(pool) - len(chosen))).indices
        gains[leaders] = (offers[leaders] - covered).relu_().sum(1)
        if (first := int(gains.argmax())) in leaders:
            chosen.append(first)
            covered, gains[first] = covered.maximum(offers[first]), -torch.inf
    return pool[chosen].tolist()


def fair_sample(is_marked: np.ndarray) -> np.ndarray:
    """The first so many photos, as far as nearly all of them are marked, for whatever reason each was shown."""
    seen = np.arange(1, len(is_marked) + 1)
    ends = np.flatnonzero(is_marked & (np.cumsum(~is_marked) <= SKIPPED * seen))
    return np.flatnonzero(is_marked[: ends[-1] + 1 if len(ends) else 0])
