"""Models that come as Python objects: a module, a `Teacher`, or what a `py:module:factory` returns."""

import importlib
import inspect
import os
import sys
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from torch import nn

from logitcache import console
from logitcache.config.clips import DEFAULT_SECONDS, ClipInput
from logitcache.config.fields import parse_size
from logitcache.errors import ConfigError
from logitcache.models.formats import timm_models
from logitcache.models.model import Model, Teacher
from logitcache.models.output_kinds import FEATURES, SOFTMAX


def call(spec: str, arguments: dict[str, Any], stand_in_classes: int | None = None) -> Teacher | nn.Module:
    """Calls a factory, with `num_classes` only if it takes that. One that insists on it gets `stand_in_classes`."""
    module, _, name = spec.removeprefix("py:").rpartition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    arguments = dict(arguments)
    try:
        factory = getattr(importlib.import_module(module), name)
        parameters = inspect.signature(factory).parameters
        if "num_classes" in parameters:
            if stand_in_classes and parameters["num_classes"].default is inspect.Parameter.empty:
                arguments.setdefault("num_classes", stand_in_classes)
        elif not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            arguments.pop("num_classes", None)
        made = factory(**arguments)
    except Exception as error:  # the user's own code
        raise ConfigError(f"{spec} (py:module:factory) failed: {type(error).__name__}: {error}") from error
    if not isinstance(made, Teacher | nn.Module):
        raise ConfigError(f"{spec} gave a {type(made).__name__}, not an nn.Module or a logitcache.Teacher.")
    return made


def as_model(given: Teacher | nn.Module, name: str, *, quiet: bool = False) -> Model:
    if isinstance(given, Teacher):
        classes = None if given.classes is None else [str(name) for name in given.classes]
        try:
            size = parse_size(given.size)
        except ValueError as error:
            raise ConfigError(f"Bad size for a Teacher: {error}.") from error
        mean = tuple(map(float, given.mean))
        std = tuple(map(float, given.std))
        model = Model(
            given.module,
            name,
            size,
            mean,
            std,
            classes,
            "bilinear",
            1.0,
            output=FEATURES if given.headless else SOFTMAX,
        )
        return replace(model, clip=_clip_of(given), any_length=True)
    if not quiet and not hasattr(given, "pretrained_cfg"):
        console.say(f"{name} gets ImageNet's mean and std. Wrap it in a logitcache.Teacher to state others.")
    return timm_models.described(given, name, {"pretrained_cfg": getattr(given, "pretrained_cfg", {})})


def _clip_of(teacher: Teacher) -> ClipInput | None:
    if teacher.sample_rate is None and teacher.frames is None:
        return None
    if teacher.sample_rate and teacher.frames:
        raise ConfigError("A Teacher takes sound or frames, not both. For both, give two teachers.")
    seconds = DEFAULT_SECONDS["video" if teacher.frames else "audio"]
    try:
        return ClipInput(seconds=seconds, sample_rate=teacher.sample_rate, frames=teacher.frames, whole=True)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ConfigError(f"Bad {problem['loc'][0]} for a Teacher: {problem['msg']}.") from error
