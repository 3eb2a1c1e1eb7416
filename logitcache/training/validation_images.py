"""Chooses how a run is validated, and keeps a resumed run to the images that it started with."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from logitcache import console
from logitcache.config.training import ValidationConfig
from logitcache.data import shares
from logitcache.data.class_names import canonical
from logitcache.data.holdout import HeldOut
from logitcache.data.index import Index, with_sound
from logitcache.data.learnt import Learnt, OnlyLearntImages, unseen
from logitcache.data.samples import Samples, share_that_holds
from logitcache.models.model import Model
from logitcache.replay.train_data import TrainData
from logitcache.scoring.agreement import Agreement
from logitcache.scoring.top1 import Validation
from logitcache.training.tasks import Task

AgreementMaker = Callable[[HeldOut, Model], Agreement]
FEWEST_IMAGES, MANY_LABELS, MOST_HELD_OUT = 100, 2000, 1000


class Share(NamedTuple):
    """The images that a run holds out unasked."""

    mask: np.ndarray
    fraction: float  # the `val_fraction` that covers them
    samples: Samples
    kind: str  # "labelled"; or "any", and then `samples` have lost their labels


def is_by_default(config: ValidationConfig, held_out: HeldOut | None, resumed: dict[str, Any] | None) -> bool:
    """Whether the run is to hold out a share unasked. `held_out` are the validation images that it has otherwise."""
    if resumed:
        return bool(resumed["holds_out"]) and config.val is None
    return held_out is None and "val_fraction" not in config.model_fields_set


def default_share(
    images: HeldOut,
    index: dict[str, int],
    lost: np.ndarray,
    has_teacher: bool,
    resumed: dict[str, Any] | None,
    other: str | None = None,
) -> Share | None:
    """A tenth of the labelled images; or of all, if few have a label and a teacher can judge the answers."""
    samples, roots = images
    labelled, hashes = samples.labelled(index) & ~lost, samples.rows["hash"]
    # A small labelled part is seldom typical, and a tenth of it is too few to choose an epoch by.
    counts = ~lost & ~samples.labelled({canonical(other): 0}) if other and has_teacher else ~lost  # nor are negatives
    enough = max(FEWEST_IMAGES, min(counts.sum() / 2, MANY_LABELS) if has_teacher else 0)
    by_labels = resumed["holds_out"] == "labelled" if resumed else (labelled & counts).sum() >= enough
    pool = labelled if by_labels else ~lost & has_teacher
    if not resumed and pool.sum() < FEWEST_IMAGES:
        return None
    count = min(int(pool.sum()) // 10, MOST_HELD_OUT)
    fraction = resumed["identity"]["val_fraction"] if resumed else share_that_holds(hashes[pool], count)
    mask = shares.held_out(samples, roots, fraction, pool, resumed) & ~lost
    if not mask.any():
        return None
    held = samples.take(mask)
    if not by_labels:
        held.rows["label"] = -1
    console.say(
        f"Holding out {len(held):,} of {(~lost).sum():,} images for validation. --val-fraction 0 trains on all."
    )
    return Share(mask, fraction, held, "labelled" if by_labels else "any")


def to_score(
    held_out: HeldOut | None,
    unasked: bool,
    learnt: Learnt,
    model: Model,
    config: ValidationConfig,
    resumed: dict[str, Any] | None,
) -> HeldOut | None:
    """Those of the held-out images that the run validates on."""
    if held_out is None:
        console.say("No validation data (--val or --val-fraction), so the last epoch's model is kept.")
        return None
    samples, roots = held_out
    if model.hears:
        samples = with_sound(Index(samples, {})).samples
    if resumed and "validation_images" in resumed:
        known = np.isin(samples.rows["hash"], resumed["validation_images"].numpy().astype(np.uint64))
        # Other images altogether are no growth, and are refused with the rest of the run's identity.
        if not known.all() and 2 * known.sum() > len(resumed["validation_images"]):
            console.say(f"The run keeps to its own {known.sum():,} validation images, so that its epochs compare.")
            samples = samples.take(known)
    elif not config.score_learnt and (unasked or not resumed):
        try:
            samples = unseen(samples, roots, replace(learnt, validates=True), "the model")
        except OnlyLearntImages:
            if not unasked:
                raise
            console.say("The first weights have learnt from the held-out images, so the last epoch's model is kept.")
            return None
    return samples, roots


def validation_for(
    images: HeldOut,
    by_agreement: AgreementMaker | None,
    task: Task,
    model: Model,
    data: TrainData,
    config: ValidationConfig,
) -> Validation | Agreement:
    """Labels score the model where the images have any. Otherwise `by_agreement` does, if there is a teacher."""
    if by_agreement and not (images[0].rows["label"] >= 0).any():
        return by_agreement(images, model)
    return task.validation(images, model, data, config)
