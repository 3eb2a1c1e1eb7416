"""The answers of any model, through torch."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from logitcache import console
from logitcache.config.commands import PredictConfig
from logitcache.config.prompts import prompts_of
from logitcache.data.holdout import HeldOut
from logitcache.errors import ConfigError
from logitcache.models import clips, hooks, loading, output_kinds, sigmoids
from logitcache.models.checkpoints.from_checkpoint import with_known_inputs
from logitcache.models.classes import catch_all
from logitcache.models.model import Model
from logitcache.models.output_kinds import ClassScores
from logitcache.models.teachers import ensemble, zero_shot
from logitcache.models.teachers.borrowing import leaves_untouched
from logitcache.runtime.devices import Compute
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.scoring import audible, class_shares, forward, voters
from logitcache.scoring.top1 import image_hashes
from logitcache.stages.predict.answers import Answers, Images, find

# From the model's outputs for some images, and those images' content hashes, to probabilities.
Classify = Callable[[Tensor, Tensor], Tensor]
Result = TypeVar("Result")


@puts_back_settings
@leaves_untouched("model")
def answered(config: PredictConfig, images: Images | None, use: Callable[[Answers], Result]) -> Result:
    """The model runs only while `use` does. `images` are given if they have been found already."""
    compute = Compute.for_scoring(config)
    model, config = clips.for_data(with_known_inputs(loading.load(config.model)), config)
    model = zero_shot.classifier(model, prompts_of(config), compute.device)
    images = images or find(config, model.notes.get("pixel_range"), model.hears)
    samples, roots = images.samples, images.roots
    shuffled = samples.take(np.argsort(samples.rows["hash"], kind="stable"))  # so that its first are a fair sample
    audible.require(model, shuffled, roots, config)
    if model.headless or config.neighbours or config.reference is not None:
        model = hooks.features_alone(model)
        others = voters.other_images(config, model, images.is_split) or (shuffled, roots)
        model = replace(model, notes={})  # its thresholds are its own head's
        kind = output_kinds.of_labels(others[0].is_tagged or config.lists_tags)
        names, classify = _by_neighbours(model, others, kind, config, compute)
    else:
        names = ensemble.examine(model)[0].named()
        model = catch_all.marked(model, names, config.other)
        kind = sigmoids.decide(config.task, [model], samples.is_tagged)
        zero_shot.require_thresholds(model, kind)
        classify = _by_head(kind)
        model = model.read_as(kind)
        class_shares.fit(model, shuffled, roots, config, compute)
    hashes, compute = image_hashes(samples), forward.fastest(model, shuffled, roots, compute)
    batches = forward.batches_of_outputs(model, samples, roots, config, compute, "predicting")
    probabilities = (classify(outputs, hashes[part.start : part.stop]).numpy() for part, outputs in batches)
    return use(Answers(images, names, probabilities, _thresholds(model, names).numpy() if kind.multi_label else None))


def _by_head(kind: ClassScores) -> Classify:
    return lambda logits, _: kind.probabilities(logits)


def _thresholds(model: Model, names: list[str]) -> Tensor:
    stated = sigmoids.thresholds(model, names)
    level = "50%" if stated is None else "the threshold that its validation chose"
    console.say(f"Each class is judged on its own, and is one of the tags from {level}.")
    return torch.full((len(names),), 0.5) if stated is None else stated


def _by_neighbours(
    model: Model, images: HeldOut, kind: ClassScores, config: PredictConfig, compute: Compute
) -> tuple[list[str], Classify]:
    """The labelled ones among `images` vote."""
    samples, roots = voters.labelled(images[0]), images[1]
    if len(samples) < 2:
        if zero_shot.reads_text(model):
            raise ConfigError(zero_shot.ask_for_names(model))
        raise ConfigError(
            f"Without a classifier, {model.name} needs labelled images that vote: --set reference=DATA. "
            "Or give it a head with `logitcache train -c probe`."
        )
    if zero_shot.reads_text(model):
        console.say(zero_shot.ask_for_names(model))
    count = min(config.neighbours or voters.NEIGHBOURS, len(samples))
    console.say(f"Predicting by a vote of the {count} nearest among {len(samples):,} labelled images.")
    features = forward.outputs_on(model, samples, roots, config, compute, "embedding")
    vote, own = (voters.TagVote if kind.multi_label else voters.Vote)(samples, features, count), image_hashes(samples)
    return samples.classes, lambda outputs, hashes: vote.probabilities(outputs, hashes[:, None] == own)
