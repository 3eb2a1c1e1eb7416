"""Networks with fewer channels than their architecture gives them.

A pruned model is its architecture and `pruned_shapes`: the shape of each narrowed tensor before and after. That mapping
is among a `Model`'s arguments, and at the top of a folder's config.json, where timm's constructor does not get it.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from logitcache.errors import ConfigError
from logitcache.late import timm
from logitcache.models import hooks
from logitcache.models.narrowing.tracing import named_tensors

KEY = "pruned_shapes"
Shapes = dict[str, list[list[int]]]


def stated(config: Mapping[str, Any] | None) -> dict[str, Shapes]:
    """The argument that builds a folder's model at its widths, or nothing if it is not pruned."""
    return {KEY: config[KEY]} if config and KEY in config else {}


def with_shapes(arguments: Mapping[str, Any], before: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
    """The arguments of a module that has been narrowed from the shapes `before`, perhaps not for the first time."""
    shapes = dict(arguments.get(KEY, {}))
    for name, tensor in named_tensors(module).items():
        if tensor.shape != before[name]:
            shapes[name] = [shapes[name][0] if name in shapes else list(before[name]), list(tensor.shape)]
    return {**arguments, KEY: shapes} if shapes else dict(arguments)


def narrow(module: nn.Module, shapes: Shapes, name: str) -> None:
    """Gives a freshly built module these shapes. What was not narrowed, such as the number of classes, may differ."""
    if not shapes:
        return
    tensors, heads = named_tensors(module), hooks.classifiers(module)
    narrowed = {}
    for key, (before, after) in shapes.items():
        if key not in tensors and key.rpartition(".")[0] in heads:  # built with no classifier
            continue
        changed = [dim for dim in range(len(before)) if before[dim] != after[dim]]
        tensor = tensors.get(key)
        if tensor is None or tensor.ndim != len(before) or any(tensor.shape[dim] != before[dim] for dim in changed):
            raise ConfigError(
                f"{name} was pruned from a network whose {key} has the shape {before}, and this one's differs. "
                "Leave out the arguments that change its layers."
            )
        for dim in changed:
            tensor = tensor.narrow(dim, 0, after[dim])
        narrowed[key] = tensor
    put(module, narrowed)


def put(module: Any, tensors: Mapping[str, Tensor]) -> None:
    """Replaces these parameters and buffers by copies of tensors of other shapes, and tells their layers."""
    classifiers = [module.get_submodule(name) for name in hooks.classifiers(module)]
    features = [getattr(layer, "in_features", None) for layer in classifiers]
    for key, tensor in tensors.items():
        owner, _, leaf = key.rpartition(".")
        layer = module.get_submodule(owner)
        old, new = getattr(layer, leaf), tensor.detach().clone().contiguous()
        for attribute, size in sizes_of(layer, leaf, new).items():
            setattr(layer, attribute, size)
        setattr(layer, leaf, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)
    for layer, count in zip(classifiers, features):
        for attribute in ("num_features", "head_hidden_size"):  # timm builds a new classifier from these
            if count and getattr(module, attribute, None) == count:
                setattr(module, attribute, layer.in_features)


def sizes_of(layer: nn.Module, leaf: str, tensor: Tensor) -> dict[str, int]:
    """The attributes that a layer needs in order to run with this tensor in place of its own."""
    if isinstance(layer, nn.Conv2d) and leaf == "weight":
        groups = 1 if layer.groups == 1 else layer.groups * len(tensor) // layer.out_channels
        return {"out_channels": len(tensor), "in_channels": tensor.shape[1] * groups, "groups": groups}
    if isinstance(layer, nn.Linear) and leaf == "weight":
        return {"out_features": len(tensor), "in_features": tensor.shape[1]}
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
        return {"num_features": len(tensor)}
    if isinstance(layer, timm.layers.BlurPool2d):
        return {"channels": len(tensor)}
    return {}


def widths(shapes: Shapes) -> dict[str, tuple[int, int]]:
    """The output channels, before and after, of each convolution and linear layer that has lost some."""
    return {
        name.removesuffix(".weight"): (before[0], after[0])
        for name, (before, after) in shapes.items()
        if name.endswith(".weight") and len(before) > 1 and before[0] != after[0]
    }
