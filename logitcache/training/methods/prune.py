"""Pruning to a budget of MACs (DMCP, Guo et al., 2020): search the widths, cut the student to them, and train on."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
import torch.distributed as dist
from pydantic import Field
from torch import Tensor, nn

from logitcache import console
from logitcache.config.settings import Settings
from logitcache.errors import ConfigError
from logitcache.models.model import Model
from logitcache.models.narrowing import tracing
from logitcache.models.narrowing.channels import Channels, sized_for
from logitcache.replay import draws
from logitcache.runtime.devices import restore_strides, without_thin_strides
from logitcache.training.methods.parts import budget
from logitcache.training.methods.parts.calibration import calibrating
from logitcache.training.methods.parts.contract import Losses, Setup, StepContext
from logitcache.training.methods.parts.reshaping import CALIBRATION_BATCHES, Reshaper, RunFacts
from logitcache.training.methods.parts.width_chain import GROUPS, WidthChain, group_ends

NARROW_PASSES = 3  # the narrowest widths, and two random choices
WARM_SHARE = 0.5  # of the search, before the chain starts to learn
FIRST_RATE = 0.5
LAST_RATE = 0.1


class Prune(Reshaper):
    class Config(Settings):
        macs: Annotated[float, Field(gt=0)] = 0.5
        search: Annotated[float, Field(ge=0, lt=1)] = 0.3

    stands_alone = True
    is_cut: Tensor
    kept: Tensor  # [NARROW_PASSES, widths, GROUPS]: 1 for the groups that each of this step's passes uses
    gradient: Tensor  # [widths, GROUPS]: of the task loss by each group's gate, summed over this step's views

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        _refuse(setup)
        self._setup = setup
        self._channels = Channels(setup.student)
        self.can_export = False
        self.register_buffer("is_cut", torch.tensor(False))
        self.register_load_state_dict_post_hook(_note_cut)

    def prepare(self, model: Model) -> Model:
        return replace(model, module=copy.deepcopy(model.module))

    def start(self, run: RunFacts) -> None:
        super().start(run)
        model, device = self._setup.student, self.is_cut.device
        if run.watched_layers:
            self._channels = Channels(model, run.watched_layers)
        channels = self._channels
        self._budget = self._checked_budget()
        if channels.obstacles:
            console.say(channels.obstacles_text())
        self.chain = WidthChain(channels, self._budget).to(device)
        size = (len(channels.widths), GROUPS)
        self.register_buffer("kept", torch.ones(NARROW_PASSES, *size, device=device), persistent=False)
        self.register_buffer("gradient", torch.zeros(size, device=device), persistent=False)
        self._search_steps = min(round(self.config.search * run.steps), run.steps - 1)
        how = f"searched for {self._search_steps:,} steps" if self._search_steps else "narrowed evenly"
        console.say(f"The budget is {self._budget / 1e6:,.2f} M MACs. {len(channels.widths)} widths are {how}.")
        if model.trained:
            for module in run.modules:
                channels.sort(module)
        if not run.fixed_shapes:  # the narrow passes have thin layers, which the CPU needs treated
            tensors = tracing.named_tensors(run.student)
            narrowest = {name: channels.sliced(name, tensors[name], self.chain.ends[:, 0]) for name in channels.layouts}
            with sized_for(run.student, narrowest):
                without_thin_strides(run.student)

    def _checked_budget(self) -> float:
        channels, asked, name = self._channels, self.config.macs, self._setup.student.name
        fewest = group_ends(channels)[:, 0]
        whole, least = round(channels.macs(channels.full)), round(channels.macs(fewest))
        limit = asked * whole if asked <= 1 else asked
        if limit < least:
            obstacles = f" {channels.obstacles_text()}".rstrip()
            share = math.ceil(1e4 * least / whole) / 1e4
            raise ConfigError(
                f"{name} cannot be pruned to {limit:,.0f} MACs. The smallest possible budget is "
                f"transform_kwargs.macs={least}, or {share:g} of its {whole:,} MACs.{obstacles}"
            )
        if budget.FLOOR * limit > whole:
            raise ConfigError(f"{name} has only {whole:,} MACs, well below the budget. Lower transform_kwargs.macs.")
        uniform = budget.fit(channels, channels.full, fewest, limit)
        if uniform is None:
            raise ConfigError(
                f"No widths were found for {name} that cost from {budget.FLOOR * limit:,.0f} to {limit:,.0f} MACs: "
                "it has too few channels to choose from. Try a slightly different transform_kwargs.macs."
            )
        self._uniform = uniform
        return limit

    def _progress(self, step: int) -> float:
        """Through the part of the search in which the chain learns. It is negative before."""
        return (step / self._search_steps - WARM_SHARE) / (1 - WARM_SHARE)

    def begin(self, step: int) -> None:
        if self.can_export:
            self.mode = None
            return
        progress = self._progress(step)
        self.mode = "learning" if progress >= 0 else "warming"
        shape = (NARROW_PASSES, len(self._channels.widths) + 1)
        bits = draws.hashed(draws.Stream.WIDTH, self._setup.seed, step, np.arange(math.prod(shape)))
        numbers = draws.uniform(bits).reshape(shape)
        # One number for each width decides how far along its chain a pass gets.
        thresholds = torch.from_numpy(numbers[:, 1:, None]).float().to(self.kept.device)
        evenly = 1 - torch.arange(GROUPS, device=self.kept.device) / GROUPS
        learnt = self.chain.chances(self.chain.alpha)
        self.kept[0, :, 1:] = 0
        for number in range(1, NARROW_PASSES):
            chances = learnt if numbers[number, 0] < progress else evenly
            self.kept[number, :, 1:] = (thresholds[number] < chances)[:, 1:]

    def losses(self, context: StepContext) -> Losses:
        if self.can_export:
            return {}
        each = [context.loss_of_logits(_logits(self._run(context, kept)), None) for kept in self.kept]
        if self.mode == "learning":
            chances = self.chain.chances(self.chain.alpha).requires_grad_()
            outputs = self._channels.run_gated(context.student, self.chain.gates(chances), context.images, learn=False)
            # A sum over the views keeps the gradient large enough for fp16.
            self.gradient += torch.autograd.grad(context.loss_of_logits(_logits(outputs), None).sum(), chances)[0]
        return {"prune": torch.stack(each).sum(0)}

    def _run(self, context: StepContext, kept: Tensor) -> Any:
        if self.run.fixed_shapes:
            return self._channels.run_gated(context.student, self.chain.gates(kept), context.images)
        counts = (self.chain.ends * kept.numpy()).max(1).astype(int)
        return self._channels.run_sliced(context.student, counts, context.images)

    def end(self, step: int) -> None:
        if self.mode != "learning":
            return
        if self._setup.world.size > 1:
            dist.all_reduce(self.gradient)
        gradient = torch.where(self.gradient.isfinite().all(), self.gradient / self.run.batch_size, 0)
        self.chain.learn(gradient, FIRST_RATE + (LAST_RATE - FIRST_RATE) * self._progress(step))
        self.gradient.zero_()

    def is_due(self, step: int) -> bool:
        return not self.can_export and step >= self._search_steps

    def reshape(self, step: int) -> dict[str, Any]:
        channels, counts = self._channels, self._uniform
        if self.chain.has_learnt:
            wanted = self.chain.expected_shares(self.chain.alpha).cpu().numpy() * channels.full
            found = budget.fit(channels, wanted, self.chain.ends[:, 0], self._budget)
            if found is None:
                console.warn("No widths near the learnt ones fit the budget, so all layers are narrowed evenly.")
            else:
                counts = found
        for module in self.run.modules:
            self._cut(module, counts)
            with calibrating(module, self._setup.world):
                for images in self.run.views(CALIBRATION_BATCHES):
                    module(images)
        self.is_cut.fill_(True)
        self.can_export = True
        macs = round(channels.macs(counts))
        console.say(f"Cut to {macs / 1e6:,.2f} M MACs, which is {macs / self._budget:.1%} of the budget.")
        widths = {width.layer: int(count) for width, count in zip(channels.widths, counts)}
        expected = float(self.chain.expected_cost(self.chain.alpha)) * self._budget if self.chain.has_learnt else macs
        return {"macs": macs, "searched_macs": round(expected), "widths": widths}

    def restore(self, module: nn.Module, weights: Mapping[str, Tensor]) -> None:
        counts = self._channels.counts_in(weights)
        if (counts != self._channels.counts_in(module.state_dict())).any():
            self._cut(module, counts)

    def _cut(self, module: nn.Module, counts: np.ndarray) -> None:
        restore_strides(module)  # placing the module again treats the layers that are thin from now on
        self._channels.cut(module, counts)

    def export(self, model: Model) -> Model:
        return self._channels.described(model)


def _note_cut(transform: Prune, _: Any) -> None:
    transform.can_export = bool(transform.is_cut)


def _logits(outputs: Any) -> Tensor:
    return outputs[0] if isinstance(outputs, tuple) else outputs


def _refuse(setup: Setup) -> None:
    if not setup.student.classes:
        reason = "the search learns from logits or labels, and this run uses neither"
    elif setup.step_config.freeze_bn:
        reason = "narrower layers need new BatchNorm statistics, so freeze_bn must be off"
    else:
        return
    raise ConfigError(f"{setup.student.name} cannot be pruned: {reason}.")
