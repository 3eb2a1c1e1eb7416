"""Builds the model to be trained: at the right size, with a head for the right classes."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from logitcache import console
from logitcache.config.clips import ClipInput
from logitcache.config.recipe import SMALL_IMAGE_SIDE, DataFacts
from logitcache.config.training import TrainerConfig
from logitcache.data.class_names import canonical
from logitcache.errors import ConfigError, LogitcacheError
from logitcache.late import timm
from logitcache.models import activations, clips, fronts, heads, hooks, loading, macs
from logitcache.models.checkpoints import from_checkpoint
from logitcache.models.classes import imagenet
from logitcache.models.formats import exported, factories, hugging_face, hugging_face_clips
from logitcache.models.model import Model
from logitcache.models.narrowing import pruned
from logitcache.models.notes import ModelNotes
from logitcache.models.output_kinds import FEATURES, SOFTMAX


def build(
    spec: Any,
    classes: list[str],
    config: TrainerConfig,
    data: DataFacts,
    size: tuple[int, int] | None = None,
    clip: ClipInput | None = None,
) -> Model:
    """`size` and `clip` are the default input, where the model has none of its own. With no classes it gets no head."""
    arguments = dict(config.model_kwargs)
    if "num_classes" in arguments:
        raise ConfigError("Leave num_classes out of model_kwargs: the data or the cache sets it.")
    if config.drop_path:
        arguments["drop_path_rate"] = config.drop_path
    own_code = isinstance(spec, str) and spec.startswith("py:")
    if is_timm_name(spec):
        model = _from_timm(spec, arguments, config.pretrained, data)
    else:
        model = loading.load(spec, arguments | ({"num_classes": len(classes)} if own_code else {}))
    if isinstance(
        model.module,
        hugging_face.Network
        | hugging_face_clips.Hearing
        | hugging_face_clips.Seeing
        | heads.HeadedBackbone
        | exported.Network,
    ):
        raise ConfigError(f"{model.name} can teach but not be trained. Use a timm model, or py:module:factory.")
    heard_before = model.hears
    model = clips.as_student(model, config, clip, data)
    if model.clip and model.hears:
        size = config.img_size or (model.size if heard_before else fronts.mel_size(model.clip.seconds))
    else:
        size = config.img_size or _default_size(model, size or model.size, data.side)
    if "command" in model.notes and not config.img_size and size != model.size:
        own = "x".join(map(str, model.size))
        console.warn(f"{model.name} now gets another size, {size[0]}x{size[1]}. To keep its own, add --img-size {own}.")
    if model.trained or not model.architecture:
        model = loading.resized(model, size, in_place=True)
    elif getattr(model.module, "pretrained_cfg", {}).get("fixed_input_size"):
        model.arguments["img_size"] = list(size)
    if model.architecture:
        fresh = loading.create(model.architecture, {**model.arguments, "num_classes": len(classes)})
        if model.trained:
            model.unnamed_head = _carry_over(model, fresh, classes)
        model = replace(model, module=fresh)
    elif own_code and "@" in spec and classes:
        factory = spec.partition("@")[0].partition("#")[0]
        count = from_checkpoint.output_rows(model.module)
        if model.classes is None and count in (0, len(classes)):
            model.unnamed_head = count > 0
        elif model.classes != classes:
            made = factories.call(factory, arguments | {"num_classes": len(classes)})
            fresh = loading.resized(factories.as_model(made, spec, quiet=True), size, in_place=True).module
            pruned.narrow(fresh, model.arguments.get(pruned.KEY, {}), model.name)
            model.unnamed_head = _carry_over(model, fresh, classes)
            model = replace(model, module=fresh)
    output = SOFTMAX if model.headless else model.output
    inherited = ModelNotes(learnt=model.notes.get("learnt", {}))
    model = replace(model, size=size, classes=classes, notes=inherited, output=output if classes else FEATURES)
    outputs = model.try_on(model.blank())[0]
    if not (count := len(outputs)):
        raise ConfigError(f"{model.name} has no outputs. Given num_classes=0, it must return its pooled features.")
    if classes and count != len(classes):
        raise ConfigError(f"{model.name} has {count:,} outputs, but there are {len(classes):,} classes.")
    if activation := activations.final_activation(model, outputs):
        raise ConfigError(
            f"{model.name} ends in a {activation}, but the losses need its logits. Remove that last step."
        )
    return model


def is_timm_name(spec: Any) -> bool:
    return isinstance(spec, str) and timm.is_model(spec) and loading.split_path(spec)[1] is None


def _from_timm(name: str, arguments: dict[str, Any], pretrained: bool | str, data: DataFacts) -> Model:
    if pretrained == "auto":
        wanted = "." in name or (not data.is_large and _has_usual_shapes(name, arguments))
        if not (pretrained := wanted and timm.is_model_pretrained(name)):
            console.say(f"{name} starts from random weights.")
    try:
        return loading.load(name, arguments, pretrained=bool(pretrained))
    except ConfigError:
        raise
    except LogitcacheError as error:
        raise LogitcacheError(f"{error} To train from scratch instead, add --no-pretrained.") from error


def _has_usual_shapes(name: str, arguments: dict[str, Any]) -> bool:
    """Whether published weights fit the network that these arguments give. timm adapts them to another input."""
    if not (own := {key: value for key, value in arguments.items() if key not in ("in_chans", "img_size")}):
        return True
    with torch.random.fork_rng([]):
        usual, given = (loading.create(name, each).state_dict() for each in ({}, own))
    return {key: value.shape for key, value in usual.items()} == {key: value.shape for key, value in given.items()}


def is_pretrained(model: Model) -> bool:
    """A module of the user's own does not say. Training leaves a mark, though: a norm's scales no longer are equal."""
    if model.architecture:
        return model.trained
    scales = [parameter for name, parameter in model.module.named_parameters() if name.endswith("weight")]
    return any(scale.ndim == 1 and bool((scale != scale[0]).any()) for scale in scales)


def _default_size(model: Model, size: tuple[int, int], image_side: int) -> tuple[int, int]:
    """Small images are enlarged only as far as a stock network's strides need."""
    wanted = max(32, image_side * (3 if model.trained and model.architecture else 2) // 32 * 32)
    if image_side > SMALL_IMAGE_SIDE or wanted >= size[0] or "img_size" in model.arguments:
        return size
    return wanted, round(wanted * size[1] / size[0])


def head_names(module: Any) -> set[str]:
    """Returns the names of the classifier's parameters."""
    layers = hooks.classifiers(module)
    return {name for layer in layers for name, _ in module.get_submodule(layer).named_parameters(layer)}


def reorder_head(module: nn.Module, rows: list[int]) -> None:
    """Makes output n of the classifier what output `rows[n]` was."""
    head = head_names(module)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if name in head and len(parameter) == len(rows):
                parameter.copy_(parameter[rows])


def _carry_over(old: Model, fresh: nn.Module, classes: list[str]) -> bool:
    """Copies the weights. The classifier's rows go by class name, and new classes keep their fresh ones.

    Returns whether the rows had no names, and were copied in their order.
    """
    count = int(getattr(old.module, "num_classes", 0)) or from_checkpoint.output_rows(old.module)
    row_of = {canonical(name): row for row, name in enumerate(imagenet.class_names(old.classes, count) or [])}
    pairs = [(n, row_of[canonical(name)]) for n, name in enumerate(classes) if canonical(name) in row_of]
    unnamed = not row_of and count == len(classes)
    if unnamed:
        pairs = [(n, n) for n in range(count)]
    source, head = old.module.state_dict(), head_names(fresh)
    with torch.no_grad():
        for name, tensor in fresh.state_dict().items():
            if name not in source:
                continue
            by_class = tensor.ndim > 0 and (len(tensor), len(source[name])) == (len(classes), count)
            if by_class and (name in head or count != len(classes)):
                tensor[[new for new, _ in pairs]] = source[name][[was for _, was in pairs]]
            elif tensor.shape == source[name].shape:
                tensor.copy_(source[name])
            elif tensor.ndim == 4 and tensor.shape == source[name][:, :1].shape:  # colour filters for a log-mel picture
                tensor.copy_(source[name].sum(1, keepdim=True))
            else:
                raise ConfigError(f"{old.name}'s weight {name} does not fit this input size. Keep its own --img-size.")
    tag = getattr(old.module, "pretrained_cfg", {}).get("tag") if old.name == old.architecture else None
    console.say(f"Starting from the weights of {old.name}{f'.{tag}' if tag else ''}.")
    if classes and not pairs:
        console.say(f"The classifier starts fresh: none of your {len(classes):,} classes is in the pretrained model.")
    elif classes:
        console.say(f"The classifier keeps what it has learnt about {len(pairs):,} of your {len(classes):,} classes.")
    return unnamed


def cost(model: Model) -> tuple[int, int]:
    """Returns the parameters, and the multiply-accumulates per image."""
    return sum(parameter.numel() for parameter in model.module.parameters()), macs.count(model)
