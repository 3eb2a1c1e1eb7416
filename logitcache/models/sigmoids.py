"""Settles whether a model's outputs are one softmax, or a sigmoid for each class."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from logitcache import console
from logitcache.errors import ConfigError
from logitcache.models import activations, hooks, output_kinds
from logitcache.models.classes import imagenet
from logitcache.models.model import Model
from logitcache.models.output_kinds import REGRESSION, SIGMOIDS, SOFTMAX, TRAINED_SOFTMAX, ClassScores, OutputKind

AUDIOSET_CLASSES = 527
PROBLEM_TYPES = {
    "single_label_classification": TRAINED_SOFTMAX,
    "multi_label_classification": SIGMOIDS,
    "regression": REGRESSION,
}


def stated_by(config: Any) -> OutputKind:
    """By a transformers classifier's config. AST's on AudioSet states no task."""
    if config.problem_type is None and config.num_labels == AUDIOSET_CLASSES and config.id2label[0] == "Speech":
        return SIGMOIDS
    return PROBLEM_TYPES.get(config.problem_type, SOFTMAX)


def decide(task: str | None, models: Sequence[Model], tagged: bool) -> ClassScores:
    """Returns how the models' logits are read. `tagged` says whether the labels are multi-label."""
    for model in models:
        if model.output == REGRESSION and task is None:
            raise ConfigError(
                f"{model.name} is a regression model, so its outputs are no logits. If they are after all, say how to "
                "read them with --set task=single or task=multilabel. Its embeddings can be stored with --topk 0."
            )
    if task == "single":
        return SOFTMAX
    sigmoid = next((model for model in models if model.output.multi_label), None)
    if not (sigmoid or tagged or task):
        return SOFTMAX
    if binary := next(filter(activations.has_one_logit, models), None):
        raise ConfigError(
            f"{binary.name} has one output, which makes it a classifier of two classes and not of tags. "
            "Give each image one of two labels, and leave `task` out."
        )
    for model in filter(learnt_a_softmax, models):
        problem = f"{model.name} was trained to pick one class, so the sigmoids of its logits are no probabilities."
        if task is None:
            other = f"{sigmoid.name} is multi-label" if sigmoid else "The labels are multi-label"
            raise ConfigError(
                f"{other}, but {problem} Train it on the tags with `logitcache train`, "
                "or use it as it is with --set task=multilabel."
            )
        console.warn(problem)
    return SIGMOIDS


def learnt_a_softmax(model: Model) -> bool:
    """Whether it says so, is one of ours, or has ImageNet's classes."""
    if model.output != SOFTMAX:
        return model.output == TRAINED_SOFTMAX
    names = imagenet.class_names(model.classes, model.output_count()) or [""]
    return "command" in model.notes or all(map(imagenet.is_wordnet_id, names))


def as_student(model: Model, multi_label: bool) -> Model:
    """Marks a student's task. A new head for tags starts at one tag per image, and not at every other class."""
    output = model.output.read_as(output_kinds.of_labels(multi_label))
    if output.multi_label and output != model.output and model.architecture and not model.unnamed_head:
        assert model.classes
        for name in hooks.classifiers(model.module):
            if (bias := getattr(model.module.get_submodule(name), "bias", None)) is not None:
                nn.init.constant_(bias, -math.log(len(model.classes) - 1))
    return replace(model, output=output)


def thresholds(model: Model, classes: Sequence[str]) -> Tensor | None:
    """The probability from which each class counts as present, if the model states them."""
    stated = model.notes.get("thresholds")
    return torch.tensor([stated.get(name, 0.5) for name in classes], dtype=torch.float64) if stated else None
