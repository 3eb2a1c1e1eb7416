"""Settles whether a model's outputs are one softmax, or a sigmoid for each class."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from logitcache import console
from logitcache.errors import ConfigError
from logitcache.models import hooks
from logitcache.models.classes import imagenet
from logitcache.models.model import Model

AUDIOSET_CLASSES = 527


def stated_by(config: Any) -> dict[str, Any]:
    """The fields of a `Model` that a transformers classifier's config settles. AST's on AudioSet states no task."""
    kind = config.problem_type
    is_audioset = kind is None and config.num_labels == AUDIOSET_CLASSES and config.id2label[0] == "Speech"
    return {
        "multi_label": is_audioset or kind in ("multi_label_classification", "regression"),
        "single_label": kind == "single_label_classification",
        "regression": kind == "regression",
    }


def decide(task: str | None, models: Sequence[Model], tagged: bool) -> bool:
    """Returns whether the models' outputs are read as sigmoids. `tagged` says whether the labels are multi-label."""
    for model in models:
        if model.regression and task is None:
            raise ConfigError(
                f"{model.name} is a regression model, so its outputs are no logits. If they are after all, say how to "
                "read them with --set task=single or task=multilabel. Its embeddings can be stored with --topk 0."
            )
    if task == "single":
        return False
    sigmoid = next((model for model in models if model.multi_label), None)
    if not (sigmoid or tagged or task):
        return False
    if binary := next((model for model in models if model.binary), None):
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
    return True


def learnt_a_softmax(model: Model) -> bool:
    """Whether it says so, is one of ours, or has ImageNet's classes."""
    if model.multi_label or model.headless:
        return False
    names = imagenet.class_names(model.classes, model.output_count()) or [""]
    return model.single_label or "command" in model.notes or all(map(imagenet.is_wordnet_id, names))


def as_student(model: Model, multi_label: bool) -> Model:
    """Marks a student's task. A new head for tags starts at one tag per image, and not at every other class."""
    multi_label = multi_label and not model.headless
    if multi_label and model.architecture and not model.multi_label and not model.unnamed_head:
        assert model.classes
        for name in hooks.classifiers(model.module):
            if (bias := getattr(model.module.get_submodule(name), "bias", None)) is not None:
                nn.init.constant_(bias, -math.log(len(model.classes) - 1))
    return replace(model, multi_label=multi_label)


def thresholds(model: Model, classes: Sequence[str]) -> Tensor | None:
    """The probability from which each class counts as present, if the model states them."""
    stated = model.notes.get("thresholds")
    return torch.tensor([stated.get(name, 0.5) for name in classes], dtype=torch.float64) if stated else None
