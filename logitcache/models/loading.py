"""From a MODEL, as the user names it, to a network with its trained weights."""

import importlib
import inspect
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
import timm
from torch import nn

from logitcache import console
from logitcache.config.fields import parse_size
from logitcache.errors import ConfigError, LogitcacheError, suggestion
from logitcache.models import hugging_face, onnx, weights
from logitcache.models.model import IMAGENET_MEAN, IMAGENET_STD, Model, Teacher

NOTES = "logitcache.json"


def split_path(spec: str) -> tuple[str, Path | None]:
    """The part of a MODEL before its path, and the path: a folder, or the file in ARCHITECTURE@FILE."""
    if spec.startswith("hf-hub:"):
        return spec, None
    folder = Path(spec.removeprefix("local-dir:")).expanduser()
    if spec.startswith("local-dir:") or (folder / "config.json").is_file():
        return "", folder
    if (folder / "model" / "config.json").is_file():  # a run's folder
        return "", folder / "model"
    if folder.suffix.lower() == ".onnx":
        return "", folder
    name, at, file = spec.partition("@")
    return (name + at, Path(file).expanduser()) if at else (spec, None)


def short_name(spec: Any) -> str:
    """For naming folders."""
    if not isinstance(spec, str | os.PathLike):
        return type(getattr(spec, "module", spec)).__name__
    prefix, path = split_path(os.fspath(spec))
    name = prefix.removesuffix("@") or "-".join(Path(os.path.abspath(path or ".")).parts[-2:])
    return "".join(c if c.isalnum() or c in "._-" else "-" for c in name)


def load(spec: Any, arguments: dict[str, Any] | None = None, *, pretrained: bool = True) -> Model:
    """Without `pretrained`, a bare timm name gives fresh weights. Anything else always loads its own."""
    arguments = dict(arguments or {})
    if isinstance(spec, Teacher | nn.Module):
        return _wrapped(spec, short_name(spec))
    if not isinstance(spec, str | os.PathLike):
        raise ConfigError(f"A model is a name, a folder, a Teacher or an nn.Module, not {spec!r}.")
    spec = os.fspath(spec)
    prefix, path = split_path(spec)
    name = prefix.removesuffix("@")
    if name.startswith("py:"):
        model = _wrapped(_call_factory(name, arguments), spec)
        if path:
            weights.load_strictly(model.module, weights.read(path), str(path))
            if (path / NOTES).is_file():
                model = replace(_described(model.module, spec, _json(path / "config.json")), notes=_json(path / NOTES))
        return model
    if name.startswith("hf-hub:"):
        return _from_hub(name, arguments)
    if path and not name and path.suffix.lower() == ".onnx":
        return _from_onnx(path)
    if path is None:
        model = _from_timm(create(_known(name), arguments, pretrained=pretrained), spec, arguments)
        return replace(model, trained=pretrained)
    return _from_checkpoint(_known(name), path, spec, arguments) if name else _from_folder(path, spec, arguments)


def _known(name: str) -> str:
    if timm.is_model(name):
        return name
    if name.endswith(weights.EXTENSIONS):
        raise ConfigError(f"A weights file needs its architecture: write it as, for example, resnet50@{name}.")
    if os.sep in name or "/" in name or os.path.isdir(name):
        raise ConfigError(
            f"{name} is not a model folder: it has no config.json. For a hub model write hf-hub:org/name."
        )
    raise ConfigError(f"timm has no model '{name}'.{suggestion(name, timm.list_models())}")


def create(name: str, arguments: dict[str, Any], *, pretrained: bool = False) -> nn.Module:
    try:
        return timm.create_model(name, pretrained=pretrained, **arguments)
    except Exception as error:  # timm, the hub client and the network each have their own
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        if pretrained and not isinstance(error, TypeError) and "pretrained tag" not in reason:
            raise LogitcacheError(
                f"Cannot get the pretrained weights of {name}: {reason}. "
                "Check the name and the connection, or give a model folder or ARCHITECTURE@FILE."
            ) from error
        raise ConfigError(f"timm cannot build {name}{f' with {arguments}' if arguments else ''}: {reason}.") from error


def _json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {error}.") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    return content


def _from_hub(spec: str, arguments: dict[str, Any]) -> Model:
    repository, _, revision = spec.removeprefix("hf-hub:").partition("@")

    def fetch(name: str) -> dict[str, Any]:
        try:
            return _json(Path(huggingface_hub.hf_hub_download(repository, name, revision=revision or None)))
        except Exception as error:  # the hub client and the network each have their own
            reason = str(error).strip().splitlines()[0]
            raise LogitcacheError(
                f"Cannot get {name} of {spec}: {reason} Check the name and the connection."
            ) from error

    if "architecture" in (config := fetch("config.json")):
        return _from_timm(create(spec, arguments, pretrained=True), spec, {**config.get("model_args", {}), **arguments})
    return hugging_face.load(repository, revision, spec)


def _from_onnx(path: Path) -> Model:
    network = onnx.Network(path)
    said = dict(network.metadata)
    size, notes = parse_size(said.pop("size")), {"aliases": said.pop("aliases")}
    return Model(
        network, str(path), size, (0.0,) * 3, (1 / 255,) * 3, notes=notes, headless=not said["classes"], **said
    )


def _from_folder(folder: Path, spec: str, arguments: dict[str, Any]) -> Model:
    config = _json(folder / "config.json")
    if "architecture" not in config and "model_type" in config:
        return hugging_face.load(str(folder), None, spec)
    if not timm.is_model(str(config.get("architecture"))):
        raise ConfigError(
            f"{folder} holds a '{config.get('architecture')}', which timm does not know. "
            f"For your own architecture write py:module:factory@{folder}."
        )
    # Built empty and then loaded here: timm would quietly drop a head that does not fit.
    module = create(f"local-dir:{folder}", arguments)
    weights.load_strictly(module, weights.read(folder), str(folder))
    model = _from_timm(module, spec, {**config.get("model_args", {}), **arguments})
    return replace(model, notes=_json(folder / NOTES) if (folder / NOTES).is_file() else {})


def _from_checkpoint(name: str, path: Path, spec: str, arguments: dict[str, Any]) -> Model:
    module: Any = create(name, arguments)
    state, config = weights.unwrapped(weights.read(path), module), module.pretrained_cfg
    found = {}
    for argument, layer, axis in (("num_classes", "classifier", 0), ("in_chans", "first_conv", 1)):
        layers = config.get(layer) or ""
        weight = state.get(f"{layers if isinstance(layers, str) else layers[0]}.weight")
        if weight is not None and weight.ndim > 1:
            found[argument] = weight.shape[axis]
        elif argument == "num_classes" and layers:
            found[argument] = 0  # saved with no head
    if found != {"num_classes": module.num_classes, "in_chans": 3}:
        arguments = {**found, **arguments}
        module = create(name, arguments)
    weights.load_strictly(module, state, str(path))
    model = _from_timm(module, spec, arguments)
    console.say(f"{path} does not state its preprocessing; {name}'s default is mean {model.mean}, std {model.std}.")
    return model


def _from_timm(module: Any, name: str, arguments: dict[str, Any]) -> Model:
    model = _described(module, name, {"pretrained_cfg": module.pretrained_cfg})
    if arguments.get("in_chans") == 1 and len(model.mean) == 3:
        model = replace(model, mean=(sum(model.mean) / 3,), std=(sum(model.std) / 3,))
    if arguments.get("img_size"):
        model.size = parse_size(arguments["img_size"])
    if model.classes and len(model.classes) != getattr(module, "num_classes", len(model.classes)):
        model.classes = None
    kept = {key: value for key, value in arguments.items() if key != "num_classes"}
    return replace(model, architecture=module.pretrained_cfg.get("architecture"), arguments=kept)


def _described(module: nn.Module, name: str, config: dict[str, Any]) -> Model:
    """`config` is laid out like timm's config.json."""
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
        headless=config.get("num_classes", getattr(module, "num_classes", None)) == 0,
    )


def _wrapped(given: Any, name: str) -> Model:
    if isinstance(given, Teacher):
        classes = None if given.classes is None else [str(name) for name in given.classes]
        try:
            size = parse_size(given.size)
        except ValueError as error:
            raise ConfigError(f"Bad size for a Teacher: {error}.") from error
        mean, std = tuple(map(float, given.mean)), tuple(map(float, given.std))
        return Model(given.module, name, size, mean, std, classes, "bilinear", 1.0, headless=given.headless)
    if not isinstance(given, nn.Module):
        raise ConfigError(f"{name} gave a {type(given).__name__}, not an nn.Module or a logitcache.Teacher.")
    if not hasattr(given, "pretrained_cfg"):
        console.say(f"{name} gets ImageNet's mean and std. Wrap it in a logitcache.Teacher to state others.")
    return _described(given, name, {"pretrained_cfg": getattr(given, "pretrained_cfg", {})})


def _call_factory(spec: str, arguments: dict[str, Any]) -> Any:
    module, _, name = spec.removeprefix("py:").rpartition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        factory = getattr(importlib.import_module(module), name)
        taken = inspect.signature(factory).parameters.values()
        if not any(each.name == "num_classes" or each.kind is each.VAR_KEYWORD for each in taken):
            arguments.pop("num_classes", None)
        return factory(**arguments)
    except Exception as error:  # the user's own code
        raise ConfigError(f"{spec} (py:module:factory) failed: {type(error).__name__}: {error}") from error


def resized(model: Model, size: tuple[int, int] | None) -> Model:
    """The same weights for another input size. Position embeddings are resampled where there are any."""
    if size is None or size == model.size:
        return model
    model = replace(model, whole_image=None)
    module: Any = model.module
    if getattr(module, "pretrained_cfg", {}).get("fixed_input_size") and hasattr(module, "set_input_size"):
        module.set_input_size(img_size=size)
        return replace(model, size=size, arguments={**model.arguments, "img_size": list(size)})
    return replace(model, size=size)
