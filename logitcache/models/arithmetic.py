"""Which arithmetic suits a model on the CPU, and a teacher's copy that computes in bf16."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from logitcache.errors import ConfigError
from logitcache.models import hooks
from logitcache.models.model import Model
from logitcache.runtime.devices import Compute

# bf16 speeds up matrix products and slows down most else. So it pays where a model does many MACs for each number that
# it writes, as ResNets and transformers do, and not in networks of depthwise convolutions.
DENSE_MACS_PER_OUTPUT = 100
FEWEST_MACS = 50e6  # a view's; below that, converting costs more than it saves


class Work(NamedTuple):
    """What a model's convolutions and linear layers do for one view."""

    macs: int
    outputs: int


def work_of(models: Sequence[Model]) -> Work:
    counts = [(0, 0)]

    def count(layer: Any, _: Any, output: Tensor) -> None:
        counts.append((output.numel() * layer.weight[0].numel(), output.numel()))

    for model in models:
        kinds = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
        handles = [layer.register_forward_hook(count) for layer in model.module.modules() if isinstance(layer, kinds)]
        try:
            model.output_count()
        finally:
            for handle in handles:
                handle.remove()
    return Work(*map(sum, zip(*counts)))


def fastest(models: Sequence[Model], compute: Compute) -> Compute:
    """Settles `precision=auto` on a CPU. It goes by the models' shapes, since a timing would differ from run to run."""
    if not compute.may_take_bf16:
        return compute
    macs, outputs = work_of(models)
    return compute.preferring("bf16" if macs >= max(FEWEST_MACS, DENSE_MACS_PER_OUTPUT * outputs) else "fp32")


def in_bf16(model: Model) -> Model | None:
    """A frozen copy with its weights cast, which spares autocast's conversions. Its classifier stays in fp32.

    None for a module that cannot be copied, or whose code insists on fp32.
    """
    try:
        module = copy.deepcopy(model.module).bfloat16()
        for name in [] if model.headless else hooks.classifiers(module):
            head = module.get_submodule(name).float()
            head.load_state_dict(model.module.get_submodule(name).state_dict())
            head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
        cast = replace(model, module=module)
        cast.output_count()
    except (ConfigError, TypeError, RuntimeError):
        return None
    return cast
