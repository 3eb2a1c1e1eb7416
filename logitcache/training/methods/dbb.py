"""Diverse branch blocks (Ding et al., 2021): k×k convolutions train as four linear branches, and fold back into one."""

import copy
from dataclasses import replace
from typing import Any

import torch

from logitcache.models.model import Model
from logitcache.training.methods.parts import branches
from logitcache.training.methods.parts.branches import Block
from logitcache.training.methods.parts.contract import Setup, Transform


class DiverseBranches(Transform):
    keeps_floor = True

    def __init__(self, config: Any, setup: Setup) -> None:
        super().__init__(config, setup)
        branches.require_learning_statistics(setup.step_config.freeze_bn, "dbb")

    def prepare(self, model: Model) -> Model:
        module = copy.deepcopy(model.module)
        for name, after in branches.sites(model, "dbb").items():
            block = Block(module.get_submodule(name), after, ("point", "chain", "pool"))
            if model.trained:
                _start_as_convolution(block, module.get_submodule(after))
            module.set_submodule(name, block)
        prepared = replace(model, module=module)
        branches.prove_folding(prepared, "dbb")
        return prepared

    def export(self, model: Model) -> Model:
        return branches.folded(model)


@torch.no_grad()
def _start_as_convolution(block: Block, after: Any) -> None:
    norm = block.square[1]
    norm.running_mean.copy_(after.running_mean)
    norm.running_var.copy_(after.running_var)
    norm.weight.copy_((after.running_var + norm.eps).sqrt())
    norm.bias.copy_(after.running_mean)
    for branch in block.branches.values():
        branch[-1].weight.zero_()
