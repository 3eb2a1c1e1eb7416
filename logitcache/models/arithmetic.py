"""Which arithmetic suits a model on the CPU, and a frozen model's copy that computes in it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logitcache import console
from logitcache.errors import ConfigError
from logitcache.models import hooks, int8_kernels
from logitcache.models.model import Model
from logitcache.models.output_kinds import ClassScores, OutputKind
from logitcache.models.teachers import fuse_bn
from logitcache.runtime.devices import Compute
from logitcache.targets.kind import TeacherOutput

# bf16 speeds up matrix products and slows down most else. So it pays where a model does many MACs for each number that
# it writes, as ResNets and transformers do, and not in networks of depthwise convolutions.
DENSE_MACS_PER_OUTPUT = 100
FEWEST_MACS = 50e6  # a view's; below that, converting costs more than it saves
# int8 rounds and restores every number that a layer reads and writes, which only wide layers make up for.
WIDE_MACS_PER_OUTPUT, WIDE_BESIDE_BF16 = 300, 600
INT8_SHARE = 0.75  # of the MACs
DEAR_MACS = 1e9  # for one view; several times what a small student's training step costs
# How far rounding may move the answers: a share of the probability, and of an embedding's length.
MAX_MOVED, MAX_TURNED = 0.05, 0.1
TRIAL_IMAGES = 8


class Work(NamedTuple):
    """What a model's convolutions and linear layers do for one view."""

    macs: int
    outputs: int
    int8_macs: int  # those of the frozen layers that have int8 kernels


def work_of(models: Sequence[Model], is_frozen: bool = True) -> Work:
    counts = [(0, 0, 0)]

    def count(layer: Any, _: Any, output: Tensor) -> None:
        macs = output.numel() * layer.weight[0].numel()
        counts.append((macs, output.numel(), macs * (layer in suited)))

    for model in models:
        kinds = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
        suited = int8_kernels.suited(model) if is_frozen and hooks.can_be_copied(model.module) else set()
        handles = [layer.register_forward_hook(count) for layer in model.module.modules() if isinstance(layer, kinds)]
        try:
            model.output_count()
        finally:
            for handle in handles:
                handle.remove()
    return Work(*map(sum, zip(*counts)))


def fastest(models: Sequence[Model], compute: Compute) -> Compute:
    """Settles `precision=auto` for training on a CPU."""
    if not compute.choices:
        return compute
    return candidates(work_of(models, is_frozen=False), compute)[0]


def candidates(work: Work, compute: Compute) -> list[Compute]:
    """What `precision=auto` may take for frozen models, the fastest first and the plain one last.

    It goes by the models' shapes, since a timing would differ from run to run.
    """
    if not compute.choices:
        return [compute]
    macs, outputs, int8_macs = work
    wide = WIDE_BESIDE_BF16 if "bf16" in compute.choices else WIDE_MACS_PER_OUTPUT
    has_amx = torch.cpu.get_capabilities().get("amx_bf16")  # where the work between the products sets the pace
    pays = {
        "int8": int8_macs >= max(DEAR_MACS, INT8_SHARE * macs) and macs >= wide * outputs and not has_amx,
        "bf16": macs >= max(FEWEST_MACS, DENSE_MACS_PER_OUTPUT * outputs),
    }
    return [compute.preferring(name) for name in (*(n for n in pays if pays[n] and n in compute.choices), "fp32")]


def first_faithful(options: list[Compute], kind: OutputKind, answers: Callable[[Compute], TeacherOutput]) -> Compute:
    """The first of the `candidates` whose answers for a few of the user's images are nearly the plain ones."""
    *faster, plain = options
    exact = answers(plain) if faster else TeacherOutput()
    for option in faster:
        rounded, moved, turned = answers(option), 0.0, 0.0
        if rounded.logits is not None and exact.logits is not None and isinstance(kind, ClassScores):
            ours, theirs = (kind.probabilities(each.cpu()) for each in (rounded.logits, exact.logits))
            moved = float(((ours - theirs).abs().sum(1) / (ours + theirs).sum(1).clamp(min=1)).mean())
        if rounded.embeddings is not None and exact.embeddings is not None:
            turned = float(((rounded.embeddings - exact.embeddings).norm(dim=1) / exact.embeddings.norm(dim=1)).mean())
        if moved <= MAX_MOVED and turned <= MAX_TURNED:
            return option
        console.say(f"{option.precision} changes this model's answers by {max(moved, turned):.0%}, so it is not used.")
    return plain


def converted(model: Model, compute: Compute) -> Model | None:
    """A frozen copy that computes in this arithmetic by itself. None if the model is to run under autocast."""
    if compute.precision == "int8":
        return _in_int8(model)
    return _in_bf16(model) if (compute.device.type, compute.precision) == ("cpu", "bf16") else None


def _in_int8(model: Model) -> Model:
    """Its classifier stays in fp32. The copy shares the weights."""
    model = replace(model, module=fuse_bn.folded(model))
    heads = [] if model.headless else [model.module.get_submodule(name) for name in hooks.classifiers(model.module)]
    if not (rounded := int8_kernels.suited(model) - {layer for head in heads for layer in head.modules()}):
        raise ConfigError(
            f"precision=int8 is for wide linear layers and convolutions, and {model.name} has none. Use precision=auto."
        )
    replaced: dict[int, Any] = {}
    rounder = int8_kernels.Rounder()
    for layer in model.module.modules():
        if layer in rounded:
            is_linear = isinstance(layer, nn.Linear)
            replaced[id(layer)] = int8_kernels.Int8Linear(layer, rounder) if is_linear else int8_kernels.Int8Conv(layer)
        elif "gelutanh" in type(layer).__name__.lower():  # torch's exact one is faster, and int8 hides the difference
            replaced[id(layer)] = nn.GELU()
    if not hooks.can_be_copied(model.module):
        raise ConfigError(f"precision=int8 needs a copy of {model.name}, which cannot be made. Use precision=auto.")
    return replace(model, module=hooks.sharing_copy(model.module, replaced))


def _in_bf16(model: Model) -> Model | None:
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
