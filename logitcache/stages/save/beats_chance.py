"""Stops a teacher that is no better than chance before days are spent on it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from logitcache import console
from logitcache.cache.manifest import Manifest
from logitcache.data.listing import Root
from logitcache.data.samples import Samples, several_hot
from logitcache.errors import LogitcacheError
from logitcache.models.teachers.ensemble import Ensemble
from logitcache.replay import open_cache
from logitcache.scoring import forward
from logitcache.scoring.chance import at_most
from logitcache.scoring.order_check import by_turns
from logitcache.targets.kind import TeacherOutput

STEP = 16  # images
MOST = 512
LUCK = 1e-3  # how unlikely a result must be before it is believed
POOREST = 0.25  # a usable teacher closes at least this share of the gap between chance and perfection


class _Score(NamedTuple):
    hits: int
    trials: int
    chance: float


def require_better_than_chance(
    teacher: Ensemble, samples: Samples, roots: tuple[Root, ...], manifest: Manifest, trusted: bool
) -> None:
    """Shows the teacher unaugmented labelled images, only until it is clear whether it beats chance."""
    index = open_cache.label_index(manifest)
    if manifest.multi_label:
        chosen = np.flatnonzero(samples.labelled(index))[:MOST]
        truth = several_hot(samples.take(chosen).tags(index), len(manifest.classes))
        judge, trials = _by_pairs, "pairs of unaugmented images with different tags"
    else:
        labels = samples.labels(index)
        labels[np.isin(labels, manifest.absent)] = -1
        chosen = by_turns(labels)[:MOST]  # so that one large class does not make chance unbeatable
        truth = labels[chosen]
        judge, trials = _by_top_class, "unaugmented images"
    hits, count, chance, usable = 0, 0, 1.0, 1.0
    for hits, count, chance in judge(logits_on(teacher, samples, roots, chosen), truth):
        usable = chance + POOREST * (1 - chance)
        if count and 1 - at_most(hits - 1, count, chance) < LUCK:
            return
        if count and at_most(hits, count, usable) < LUCK:
            break
    if hits >= usable * count:
        return
    finding = (
        f"The teacher gets {hits} of {count} {trials} right, where chance gets {chance * count:.1f}. "
        "Likely causes: a random head, classes in another order (--class-map), or a wrong mean and std "
        "(teacher_mean, teacher_std)."
    )
    if trusted or at_most(hits, count, usable) >= LUCK:
        console.warn(finding if trusted else f"{finding} These are too few images to be sure.")
    else:
        raise LogitcacheError(f"{finding} To save its outputs anyway: --set trust_teacher=true")


def answers_on(
    teacher: Ensemble, samples: Samples, roots: tuple[Root, ...], chosen: np.ndarray, mirrored: bool = False
) -> Iterator[TeacherOutput]:
    """For the unaugmented samples at these positions, a few at a time."""
    parts = [chosen[start : start + STEP].tolist() for start in range(0, len(chosen), STEP)]
    return forward.teacher_outputs(teacher, samples, roots, parts, mirrored)


def logits_on(
    teacher: Ensemble, samples: Samples, roots: tuple[Root, ...], chosen: np.ndarray, mirrored: bool = False
) -> Iterator[np.ndarray]:
    for answer in answers_on(teacher, samples, roots, chosen, mirrored):
        assert answer.logits is not None
        yield answer.logits.cpu().numpy()


def _by_top_class(batches: Iterator[np.ndarray], labels: np.ndarray, /) -> Iterator[_Score]:
    guesses: list[int] = []
    for logits in batches:
        guesses += logits.argmax(1).tolist()
        truth = labels[: len(guesses)]
        # Chance is what these guesses would score in any order, so always naming the largest class earns nothing.
        chance = float((truth[:, None] == guesses).mean()) * (len(set(truth)) > 1)
        yield _Score(int((truth == guesses).sum()), len(guesses), max(chance, 1 / logits.shape[1]))


def _by_pairs(batches: Iterator[np.ndarray], tags: np.ndarray, /) -> Iterator[_Score]:
    """A pair is right if the tags that only one image has score higher there. How common a tag is plays no part."""
    hits = 0
    pairs = 0
    for number, logits in enumerate(batches):
        even = len(logits) // 2 * 2
        truth = tags[number * STEP :][:even] * np.isfinite(logits[:even])  # the teacher lacks the classes at -inf
        scores = np.nan_to_num(logits[:even], neginf=0)
        differences = truth[::2] - truth[1::2]
        hits += int(((differences * (scores[::2] - scores[1::2])).sum(1) > 0).sum())
        pairs += int(differences.any(1).sum())
        yield _Score(hits, pairs, 0.5)
