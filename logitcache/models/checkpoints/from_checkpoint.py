"""ARCHITECTURE@FILE: a network that is built to fit a checkpoint, and fed as the checkpoint states."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from logitcache import console
from logitcache.errors import ConfigError, some
from logitcache.late import timm
from logitcache.models import hooks, output_kinds, weights
from logitcache.models.checkpoints import stated_settings, weights_file
from logitcache.models.checkpoints.weight_search import Found, Search
from logitcache.models.checkpoints.weights_file import Checkpoint
from logitcache.models.formats import factories, timm_models
from logitcache.models.model import Model, Teacher
from logitcache.models.narrowing import pruned


@dataclass(frozen=True)
class Source:
    """The parts of ARCHITECTURE#CHOICE@PATH."""

    spec: str
    architecture: str
    path: Path
    choice: str | None
    fingerprint: str | None  # of the model to take, if the file holds it

    def find(self, search: Search) -> Found:
        return search.run(self.architecture, self.choice, self.fingerprint)


def timm_architecture(source: Source, arguments: dict[str, Any], config: dict[str, Any] | None) -> Model:
    """Builds the architecture with the file's classes and channels. `config` is a model folder's, or None."""
    named = timm_models.known(source.architecture)
    file = weights_file.read(source.path)
    architecture, stated = _stated_build(file, named, config)
    stated = {key: value for key, value in stated.items() if key not in arguments}
    if architecture != named or stated:
        console.say(f"Building {architecture}{f' with {stated}' if stated else ''}, as {source.path} states.")
    arguments = pruned.stated(config) | stated | arguments
    module: Any = timm_models.create(architecture, arguments)
    head = _layers(module, "classifier")
    found = source.find(Search(file, module, head, timm_models.key_converter(module)))
    shape = {}
    if head:
        weight = found.state.get(f"{head[0]}.weight")
        shape["num_classes"] = len(weight) if weight is not None and weight.ndim > 1 else 0
    for layer in _layers(module, "first_conv")[:1]:
        if (weight := found.state.get(f"{layer}.weight")) is not None and weight.ndim > 1:
            # Some stems fold pixels into channels first.
            own = module.get_submodule(layer).weight.shape[1]
            shape["in_chans"] = weight.shape[1] * arguments.get("in_chans", 3) // own
    if shape != {"num_classes": module.num_classes, "in_chans": 3}:
        arguments = {**shape, **arguments}
        module = timm_models.create(architecture, arguments)
    weights.load_strictly(module, found.state, str(source.path))
    model = timm_models.as_model(module, source.spec, arguments)
    return _as_its_folder_states(model, config) if config else _as_stated(model, file, found, module.num_classes)


def _stated_build(file: Checkpoint, named: str, config: dict[str, Any] | None) -> tuple[str, dict[str, Any]]:
    """Returns the architecture with its pretrained tag, and the arguments that it was trained with.

    The weights would also fit a network with another pooling, activation or padding.
    """
    if file.has("identity", "serial"):
        return named, {}
    if config:
        names = [str(config.get("architecture"))]
        pooling, arguments = config.get("global_pool"), config.get("model_args")
    else:
        names = stated_settings.architectures(file)
        settings = file.sections.get("args.", {})  # as timm's train.py writes them
        pooling, arguments = settings.get("gp"), settings.get("model_kwargs")
    same = [name for name in names if name.partition(".")[0] == named.partition(".")[0]]
    if not same:
        if names:
            console.warn(f"{file.path} names the architecture {some(names)}. It is loaded into {named}, as you asked.")
        return named, {}
    arguments = dict(arguments) if isinstance(arguments, dict) else {}
    if pooling and isinstance(pooling, str):
        arguments.setdefault("global_pool", pooling)
    # The tag decides the default mean and std.
    tagged = "." not in named and same[0] in timm.list_pretrained(f"{named}.*")
    kept = {key: value for key, value in arguments.items() if not timm_models.changes_weights(str(key))}
    return same[0] if tagged else named, kept


def _layers(module: Any, role: str) -> list[str]:
    names = module.pretrained_cfg.get(role) or []
    return [names] if isinstance(names, str) else list(names)


def own_architecture(source: Source, arguments: dict[str, Any], config: dict[str, Any] | None) -> Model:
    """Calls the factory, and again with `num_classes` if the file's classifier has another size."""
    file = weights_file.read(source.path)
    made = factories.call(source.architecture, arguments, stand_in_classes=2)
    module = made.module if isinstance(made, Teacher) else made
    shapes = pruned.stated(config)
    pruned.narrow(module, shapes.get(pruned.KEY, {}), source.spec)
    found = source.find(Search(file, module, hooks.classifiers(module), None))
    own = module.state_dict()
    resized = [key for key in own if key in found.state and own[key].shape[:1] != found.state[key].shape[:1]]
    if resized:
        made = factories.call(source.architecture, arguments | {"num_classes": len(found.state[resized[-1]])})
        pruned.narrow(made.module if isinstance(made, Teacher) else made, shapes.get(pruned.KEY, {}), source.spec)
    model = replace(factories.as_model(made, source.spec, quiet=True), arguments=shapes)
    weights.load_strictly(model.module, found.state, str(source.path))
    if config:
        return _as_its_folder_states(model, config)
    if isinstance(made, Teacher):  # the user's own description comes first
        return model
    if getattr(model.module, "transform_input", None) is False and "transform_input" not in arguments:
        model.open_inputs["teacher_kwargs.transform_input"] = (
            f"{source.path} needs transform_input=true if it was fine-tuned from torchvision's pretrained weights, "
            "and else false. The file does not tell."
        )
    return _as_stated(model, file, found, output_rows(model.module))


def output_rows(module: nn.Module) -> int:
    """Returns how many classes a network has, from the size of its classifier and without running it."""
    layers = hooks.classifiers(module)
    weight = getattr(module.get_submodule(layers[0]), "weight", ()) if layers else ()
    return len(weight) or int(getattr(module, "num_classes", 0))


def _as_its_folder_states(model: Model, config: dict[str, Any]) -> Model:
    stated = timm_models.described(model.module, model.name, config)
    return replace(stated, architecture=model.architecture, arguments=model.arguments)


def _as_stated(model: Model, file: Checkpoint, found: Found, classes: int) -> Model:
    if names := stated_settings.class_names(file, classes):
        console.say(f"{file.path} names its classes: {some(names)}.")
        model = replace(model, classes=names)
    model = replace(model, **stated_settings.resizing(file))
    if classes and not isinstance(list(model.module.modules())[-1], nn.Sigmoid):
        model = model.read_as(output_kinds.of_labels(stated_settings.ends_in_sigmoid(file, found.sources)))
    is_fixed = getattr(model.module, "pretrained_cfg", {}).get("fixed_input_size")  # and its weights have fitted
    sizes = [] if is_fixed or file.has("identity", "serial") else stated_settings.input_sizes(file)
    texts = [f"{height}x{width}" for height, width in sizes]
    if len(sizes) > 1:
        model.open_inputs["img_size"] = f"{file.path} states different input sizes: {some(texts)}."
    elif sizes and sizes[0] != model.size:
        console.say(f"{file.path} states an input size of {texts[0]}.")
        model = replace(model, size=sizes[0])
    stated = stated_settings.normalizations(file, len(model.mean), found.sources)
    if not stated:
        console.say(f"{file.path} does not state its preprocessing. The default is mean {model.mean}, std {model.std}.")
        return model
    (mean, std, bgr), where = next(iter(stated.items()))
    if len(stated) > 1:
        conflict = f"{file.path} states different means and stds, in {some(list(stated.values()))}."
        model.open_inputs |= dict.fromkeys(("teacher_mean", "teacher_std"), conflict)
    console.say(f"Using mean {mean} and std {std}{' on BGR images' if bgr else ''}, from '{where}' in {file.path}.")
    if bgr:
        _take_rgb(model)
        mean, std = mean[::-1], std[::-1]
    return replace(model, mean=mean, std=std)


def with_known_inputs(model: Model) -> Model:
    """For the commands that run a model as it is, and have no keys that could settle how to feed it."""
    for why in model.open_inputs.values():
        raise ConfigError(
            f"{why} Give the model as py:module:factory@FILE, with a factory that returns a logitcache.Teacher."
        )
    return model


def _take_rgb(model: Model) -> None:
    """Makes a network that was trained on BGR images give the same outputs for RGB ones."""
    stems = [layer for layer in model.module.modules() if isinstance(layer, nn.Conv2d) and layer.in_channels == 3]
    if len(stems) != 1 or stems[0].groups != 1:
        raise ConfigError(f"{model.name} takes BGR images. Give it as a logitcache.Teacher that flips the channels.")
    with torch.no_grad():
        stems[0].weight.copy_(stems[0].weight.flip(1))
