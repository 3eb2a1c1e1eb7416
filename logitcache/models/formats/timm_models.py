"""Builds timm's architectures, and reads what timm knows about their inputs."""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from inspect import signature
from typing import Any

from torch import nn

from logitcache.config.clips import ClipInput
from logitcache.config.fields import parse_size
from logitcache.errors import ConfigError, LogitcacheError, first_line, suggestion
from logitcache.late import timm
from logitcache.models.checkpoints import weights_file
from logitcache.models.model import IMAGENET_MEAN, IMAGENET_STD, Model
from logitcache.models.narrowing import pruned
from logitcache.models.output_kinds import FEATURES, SOFTMAX
from logitcache.models.weights import State

# What timm calls the function that converts an architecture's original checkpoints.
_FILTERS = ("checkpoint_filter_fn", "checkpoint_filter_fn_classifier", "_filter_fn", "_filter_torchvision_pretrained")


def known(name: str) -> str:
    if timm.is_model(name):
        return name
    if name.endswith(weights_file.EXTENSIONS):
        raise ConfigError(f"A weights file needs its architecture: write it as, for example, resnet50@{name}.")
    if os.sep in name or "/" in name or os.path.isdir(name):
        raise ConfigError(
            f"{name} is not a model folder: it has no config.json. For a hub model write hf-hub:org/name."
        )
    raise ConfigError(f"timm has no model '{name}'.{suggestion(name, timm.list_models())}")


def changes_weights(argument: str) -> bool:
    """Tells whether timm's constructor reads files or drops weights by this argument."""
    return argument in ("num_classes", "checkpoint_path", "cache_dir") or argument.startswith("pretrained")


def create(name: str, arguments: dict[str, Any], *, pretrained: bool = False) -> nn.Module:
    for_timm = {key: value for key, value in arguments.items() if key != pruned.KEY}
    module = _created(name, for_timm, pretrained)
    if pruned.KEY in arguments:
        pruned.narrow(module, arguments[pruned.KEY], name.removeprefix("local-dir:"))
    return module


def _created(name: str, arguments: dict[str, Any], pretrained: bool) -> nn.Module:
    try:
        return timm.create_model(name, pretrained=pretrained, **arguments)
    except Exception as error:  # timm, the hub client and the network each have their own
        reason = first_line(error)
        if pretrained and not isinstance(error, TypeError) and "pretrained tag" not in reason:
            raise LogitcacheError(
                f"Cannot get the pretrained weights of {name}: {reason}. "
                "Check the name and the connection, or give a model folder or ARCHITECTURE@FILE."
            ) from error
        raise ConfigError(f"timm cannot build {name}{f' with {arguments}' if arguments else ''}: {reason}.") from error


def as_model(module: Any, name: str, arguments: dict[str, Any]) -> Model:
    model = described(module, name, {"pretrained_cfg": module.pretrained_cfg})
    if arguments.get("in_chans") == 1 and len(model.mean) == 3:
        model = replace(model, mean=(sum(model.mean) / 3,), std=(sum(model.std) / 3,))
    if arguments.get("img_size"):
        model.size = parse_size(arguments["img_size"])
    if model.classes and len(model.classes) != getattr(module, "num_classes", len(model.classes)):
        model.classes = None
    kept = {key: value for key, value in arguments.items() if key != "num_classes"}
    return replace(model, architecture=module.pretrained_cfg.get("architecture"), arguments=kept)


def described(module: nn.Module, name: str, config: dict[str, Any]) -> Model:
    """Describes a module by a `config` that is laid out like timm's config.json."""
    data = config.get("pretrained_cfg", {})
    names = config.get("label_names") or data.get("label_names")
    return Model(
        module,
        name,
        size=parse_size(data.get("input_size", (3, 224, 224))[1:]),
        mean=tuple(map(float, data.get("mean") or IMAGENET_MEAN)),
        std=tuple(map(float, data.get("std") or IMAGENET_STD)),
        classes=[str(name) for name in names] if isinstance(names, list | tuple) else None,
        interpolation=data.get("interpolation") or "bicubic",
        crop_pct=data.get("crop_pct") or 0.875,
        crop_mode=data.get("crop_mode") or "center",
        output=FEATURES if config.get("num_classes", getattr(module, "num_classes", None)) == 0 else SOFTMAX,
        clip=clip_in(config, name),
    )


def clip_in(config: dict[str, Any], name: str) -> ClipInput | None:
    """How a model that was trained on sound or video takes it, by its config.json or its file's metadata."""
    try:
        return ClipInput.model_validate(config["clip"]) if config.get("clip") else None
    except ValueError as error:
        raise ConfigError(f"{name} states its clips in a way that cannot be read: {config['clip']}.") from error


def key_converter(module: Any) -> Callable[[State], State] | None:
    """Returns timm's translation of the authors' key names. It gives the state back as it was where it cannot help."""
    architecture = module.pretrained_cfg["architecture"]
    home = sys.modules[timm.models.model_entrypoint(architecture).__module__]
    function = next((getattr(home, name) for name in _FILTERS if hasattr(home, name)), None)
    if function is None:
        return None
    parameters = signature(function).parameters
    options = {"adapt_layer_scale": True} if "adapt_layer_scale" in parameters and "deit" in architecture else {}
    own_memory = {tensor.data_ptr() for tensor in module.state_dict().values()}

    def convert(state: State) -> State:
        try:
            converted = function(dict(state), module, **options) if len(parameters) > 1 else function(dict(state))
        except Exception:  # they assume their authors' layout, and fail in any way on another
            return state
        # Some also fill gaps with the module's random weights, or resample a table that was trained for another size.
        return {
            key: state[key] if key in state and _resampled(key, state[key], tensor) else tensor
            for key, tensor in converted.items()
            if tensor.data_ptr() not in own_memory
        }

    return convert


def _resampled(key: str, before: Any, after: Any) -> bool:
    """Tells whether a table changed by more than a reshaping, or than the row of a class token."""
    if not re.search("pos_embed|rel_pos|bias_table|attention_biases|patch_embed", key):
        return False
    token = before.shape[-1] if before.ndim == 3 else 0
    return abs(before.numel() - after.numel()) > token
