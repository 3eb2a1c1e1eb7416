"""Chooses how a run is validated, and keeps a resumed run to the images that it started with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from logitcache import console
from logitcache.config.training import ValidationConfig
from logitcache.data.holdout import HeldOut
from logitcache.data.index import Index, with_sound
from logitcache.data.samples import Samples, in_share, share_that_holds
from logitcache.errors import some
from logitcache.models.model import Model
from logitcache.replay.train_data import TrainData
from logitcache.scoring.agreement import Agreement
from logitcache.scoring.top1 import Validation
from logitcache.training.tasks import Task

AgreementMaker = Callable[[HeldOut, Model], Agreement]
FEWEST_IMAGES, MOST_HELD_OUT = 100, 1000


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
    samples: Samples, index: dict[str, int], lost: np.ndarray, has_teacher: bool, resumed: dict[str, Any] | None
) -> Share | None:
    """A tenth of the labelled images; or of all, if few have a label and a teacher can judge the answers."""
    labelled, hashes = samples.labelled(index) & ~lost, samples.rows["hash"]
    by_labels = resumed["holds_out"] == "labelled" if resumed else labelled.sum() >= FEWEST_IMAGES
    pool = labelled if by_labels else ~lost & has_teacher
    if resumed:
        fraction = resumed["identity"]["val_fraction"]
        mask = pool & np.isin(hashes, resumed["validation_images"].numpy().astype(np.uint64))
    elif pool.sum() >= FEWEST_IMAGES:
        fraction = share_that_holds(hashes[pool], min(int(pool.sum()) // 10, MOST_HELD_OUT))
        mask, tags = pool & in_share(hashes, fraction), samples.tags(index)
        only_held_out = np.setdiff1d(tags[mask], tags[~mask & ~lost])
        mask &= ~np.isin(tags, only_held_out).any(1)
    else:
        return None
    if not mask.any():
        return None
    held = samples.take(mask)
    if not by_labels:
        held.rows["label"] = -1
    console.say(
        f"Holding out {len(held):,} of {(~lost).sum():,} images for validation. --val-fraction 0 trains on all."
    )
    return Share(mask, fraction, held, "labelled" if by_labels else "any")


def validation_for(
    held_out: HeldOut | None,
    by_agreement: AgreementMaker | None,
    task: Task,
    model: Model,
    data: TrainData,
    config: ValidationConfig,
    resumed: dict[str, Any] | None,
) -> Validation | Agreement | None:
    """Labels score the model where the images have any. Otherwise `by_agreement` does, if there is a teacher."""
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
    twice = np.flatnonzero(np.isin(samples.rows["hash"], data.loader.samples.rows["hash"][~data.excluded]))
    if len(twice):
        examples = some([samples.keys[n] for n in twice[:3].tolist()])
        console.warn(
            f"{len(twice):,} validation image(s) are also in the training data, which flatters the scores: {examples}"
        )
    if by_agreement and not (samples.rows["label"] >= 0).any():
        return by_agreement((samples, roots), model)
    return task.validation((samples, roots), model, data, config)
