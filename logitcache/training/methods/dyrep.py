"""Dynamic re-parameterisation (Huang et al., 2022): branches grow where the loss depends most on a convolution."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from logitcache import console
from logitcache.config.fields import Count
from logitcache.config.settings import Settings
from logitcache.errors import ConfigError
from logitcache.models.model import Model
from logitcache.replay import draws
from logitcache.training.methods.parts import branches
from logitcache.training.methods.parts.branches import Block
from logitcache.training.methods.parts.calibration import calibrating
from logitcache.training.methods.parts.contract import Setup
from logitcache.training.methods.parts.reshaping import CALIBRATION_BATCHES, Reshaper

GROWING_SHARE = 5 / 6  # of the run
FIRST_SCALE = 0.01  # the weight of a new branch's last BatchNorm
# A branch's strength is the mean size of that weight, over the main branch's.
SETTLED_SPREAD = 0.02  # until a block's strengths differ by more, it is too early to judge them
WEAK = 0.1


class DyRep(Reshaper):
    class Config(Settings):
        growths: Count = 4
        grow: Literal["salient", "random"] = "salient"

    saliency: Tensor  # of each site, since the last growth

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        branches.require_learning_statistics(setup.step_config.freeze_bn, "dyrep")
        if branches.blocks(setup.student.module):
            raise ConfigError("dbb gives every convolution its branches, so dyrep has none to add. Choose one of them.")
        self._seed = setup.seed
        self._world = setup.world
        self._sync_bn = setup.step_config.sync_bn and setup.world.size > 1
        self._sites = branches.sites(setup.student, "dyrep")
        self.register_buffer("saliency", torch.zeros(len(self._sites)))

    def prepare(self, model: Model) -> Model:
        trial = copy.deepcopy(model.module)
        for name, after in self._sites.items():
            trial.set_submodule(name, Block(trial.get_submodule(name), after, ["point"]))
        branches.prove_folding(replace(model, module=trial), "dyrep")
        return replace(model, module=copy.deepcopy(model.module))

    def export(self, model: Model) -> Model:
        return branches.folded(model)

    @torch.no_grad()
    def end(self, step: int) -> None:
        """Sums |gradient × weight|. Without the absolute value, the BatchNorm after a convolution would make it 0."""
        weights = [_convolution(self.run.student, name).weight for name in self._sites]
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        sums = torch._foreach_norm(torch._foreach_mul(gradients, weights), 1)
        self.saliency += torch.stack(sums).nan_to_num(0, 0, 0)

    def is_due(self, step: int) -> bool:
        growths = min(self.config.growths, len(self._sites))
        due = min(int(step * growths / (GROWING_SHARE * self.run.steps) + 1e-9), growths)
        grown = sum(isinstance(self.run.student.get_submodule(name), Block) for name in self._sites)
        # While only the head learns, there is nothing to go by.
        return grown < due and self._world.any(bool(self.saliency.any()))[0]

    def reshape(self, step: int) -> dict[str, Any]:
        student = self.run.student
        weak = {name: kinds for name, block in branches.blocks(student).items() if (kinds := weak_branches(block))}
        for module in self.run.modules:
            for name, kinds in weak.items():
                cut(module, name, kinds)

        name = self._chosen(student, step)
        new = self._calibrated_branches(student, name, step)
        for module in self.run.modules:
            grow(module, name, self._block(module, name, []), copy.deepcopy(new))
        self.saliency.zero_()
        folded = [f"{block}.{kind}" for block, kinds in weak.items() for kind in kinds]
        console.say(f"{name} grows {len(new)} branches." + (f" {len(folded)} weak ones are folded." if folded else ""))
        return {"grown": name, "folded": folded}

    def restore(self, module: nn.Module, weights: Mapping[str, Tensor]) -> None:
        branches.fold(module)
        layers = {key.rpartition(".")[0] for key in weights}
        for name in self._sites:
            if f"{name}.square.0" in layers:
                kinds = [kind for kind in branches.KINDS if f"{name}.{kind}.0" in layers]
                module.set_submodule(name, self._block(module, name, kinds))

    def _block(self, module: Any, name: str, kinds: list[str]) -> Block:
        conv = module.get_submodule(name)
        block = Block(conv, self._sites[name], kinds).to(conv.weight.device)
        return convert_sync_batchnorm(block) if self._sync_bn else block

    def _chosen(self, student: nn.Module, step: int) -> str:
        scores = self.saliency.tolist()
        if self.config.grow == "random":
            scores = draws.hashed(draws.Stream.WIDTH, self._seed, step, np.arange(len(scores))).tolist()
        by_name = dict(zip(self._sites, scores))
        return max((name for name in self._sites if name not in branches.blocks(student)), key=by_name.__getitem__)

    def _calibrated_branches(self, student: nn.Module, name: str, step: int) -> nn.ModuleDict:
        conv = student.get_submodule(name)
        torch.default_generator.manual_seed(int(draws.hashed(draws.Stream.TORCH, self._seed, step)[0]))  # on all ranks
        new = nn.ModuleDict(self._block(student, name, list(branches.possible_kinds(conv))).branches)

        def show(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            for branch in new.values():
                branch(inputs[0])

        with calibrating(new, self._world), conv.register_forward_pre_hook(show):
            for images in self.run.views(CALIBRATION_BATCHES):
                student.eval()(images)
        return new


def _convolution(module: Any, name: str) -> Any:
    layer = module.get_submodule(name)
    return layer.square[0] if isinstance(layer, Block) else layer


@torch.no_grad()
def grow(module: Any, name: str, block: Block, new: Any) -> None:
    """Puts the convolution's block, with these branches, in its place. The outputs in eval mode stay the same."""
    own, after = block.square[1], module.get_submodule(block.after_name)
    # The main branch takes over the normalisation, so that its weight of 1 sets the scale for the others.
    own.running_mean.copy_(after.running_mean)
    own.running_var.copy_((after.running_var + after.eps - own.eps).clamp(min=0))
    after.running_var.copy_((after.running_var + after.eps) / (own.running_var + own.eps) - after.eps)
    after.running_mean.zero_()
    for kind, branch in new.items():
        branch[-1].weight.fill_(FIRST_SCALE)
        block.add_module(kind, branch)
    weight, bias = block.kernel(new)
    block.add_to_square(-weight, -bias)
    module.set_submodule(name, block)


def weak_branches(block: Block) -> list[str]:
    main = block.square[1].weight.detach().abs()
    strengths = {
        kind: float(each[-1].weight.detach().abs().mean() / main.mean()) for kind, each in block.branches.items()
    }
    values = np.array(list(strengths.values()))
    if not values.std() > SETTLED_SPREAD:
        return []
    return [kind for kind, strength in strengths.items() if strength < min(values.mean(), WEAK)]


def cut(module: Any, name: str, kinds: list[str]) -> None:
    """Folds these branches into the main one. The outputs in eval mode stay the same."""
    block = module.get_submodule(name)
    block.add_to_square(*block.kernel(kinds))
    for kind in kinds:
        delattr(block, kind)
