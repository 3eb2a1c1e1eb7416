"""Chooses how a run is validated, and keeps a resumed run to the images that it started with."""

from collections.abc import Callable
from typing import Any

import numpy as np

from logitcache import console
from logitcache.config.training import ValidationConfig
from logitcache.data.holdout import HeldOut
from logitcache.data.index import Index, with_sound
from logitcache.errors import some
from logitcache.models.model import Model
from logitcache.training.agreement import Agreement
from logitcache.training.sampler import TrainData
from logitcache.training.tasks import Task
from logitcache.training.validation import Validation

AgreementMaker = Callable[[HeldOut, Model], Agreement]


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
