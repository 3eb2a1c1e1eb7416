"""Quantisation-aware training (Jacob et al., 2018): the student trains with its layers rounded as an int8 file's are.

The student stays an ordinary module, with torchao's quantisers hooked in where the traced graph says that `export
--int8` will round. BatchNorm needs no folding for that, because each output channel's weights have their own step.
"""

import copy
import importlib.util
from dataclasses import replace
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from timm.utils import reparameterize_model
from torch import Tensor, nn
from torch.nn.utils import parametrize

from logitcache.errors import ConfigError, missing_extra
from logitcache.models import int8_layers
from logitcache.models.int8_layers import Range
from logitcache.models.model import Model
from logitcache.training.methods.parts.contract import Setup, Transform

MOMENTUM = 0.05  # of the moving average over each step's lowest and highest value


class RoundedWeights(nn.Module):
    def __init__(self, levels: int) -> None:
        super().__init__()
        self.levels = levels

    def forward(self, weight: Tensor) -> Tensor:
        """The gradient passes straight through."""
        steps = int8_layers.weight_steps(weight, self.levels)
        return weight + ((weight / steps).round() * steps - weight).detach()


class RoundedValues(nn.Module):
    """Rounds a layer's input or output to 256 levels, over a range that it follows in training."""

    def __init__(self, bounds: Range = (-torch.inf, torch.inf)) -> None:
        """`bounds` are those of the ReLU that comes next. No level is spent on what that cuts off."""
        from torchao.quantization.pt2e import FusedMovingAvgObsFakeQuantize

        super().__init__()
        self.bounds = bounds
        self.quantiser: Any = FusedMovingAvgObsFakeQuantize(quant_min=-128, quant_max=127, dtype=torch.int8)
        self.observer.min_val.zero_()  # they start infinite, which a moving average of the student cannot follow
        self.observer.max_val.zero_()
        self.quantiser.fake_quant_enabled.zero_()

    @property
    def observer(self) -> Any:
        return self.quantiser.activation_post_process

    def forward(self, values: Tensor) -> Tensor:
        cut = values.float().clamp(*self.bounds) if self.bounds[0] == 0 else values.float()
        if self.training:
            self.quantiser.observer_enabled.copy_(cut.detach().sum().isfinite())  # fp16 overflows now and then
            self.quantiser.fake_quant_enabled.copy_(self.quantiser.observer_enabled)
            cut = self.quantiser(cut)
        return cut.to(values.dtype)

    def before(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self(inputs[0]), *inputs[1:]

    def after(self, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return self(output)

    def range(self) -> Range:
        return float(self.observer.min_val), float(self.observer.max_val)


class QuantisationAware(Transform):
    must_be_last = True
    stands_alone = True  # another transform's export would no longer have the layers that were rounded

    def __init__(self, config: Any, setup: Setup) -> None:
        super().__init__(config, setup)
        if not importlib.util.find_spec("torchao"):
            raise missing_extra("qat", "-c qat")
        if setup.step_config.sync_bn:
            raise ConfigError("sync_bn replaces the BatchNorm layers that -c qat hooks into. Leave it out.")

    def prepare(self, model: Model) -> Model:
        self._plain = replace(model, module=copy.deepcopy(model.module))
        if reparameterize_model(model.module).state_dict().keys() != model.module.state_dict().keys():
            raise ConfigError(
                f"{model.name} has branches that are merged for export, so -c qat would round other weights than the "
                "file has. Use `export --int8` alone, or another student."
            )
        module = copy.deepcopy(model.module)
        graph = int8_layers.trace(module, model.front()(model.blank(2)))
        found = {layer.name: layer for layer in int8_layers.find(graph.graph, module)}
        if not found:
            raise ConfigError(f"{model.name} has no convolution or linear layer that could run in int8.")
        for layer in found.values():
            _hook_into(module, layer)
        self._names = list(found)
        self._observers = [each.observer for each in module.modules() if isinstance(each, RoundedValues)]
        return replace(model, module=module)

    def begin(self, step: int) -> None:
        self.mode = step == 0  # the first step sets the ranges outright
        for observer in self._observers:
            observer.averaging_constant = 1.0 if step == 0 else MOMENTUM

    @torch.no_grad()
    def export(self, model: Model) -> Model:
        """Returns the plain architecture with the rounded weights, and with the ranges in its notes."""
        state, ranges = dict(model.module.state_dict()), {}
        for name in self._names:
            layer: Any = model.module.get_submodule(name)
            state[f"{name}.weight"] = layer.weight
            ranges[name] = layer.int8_input.range(), layer.int8_output.range()
        module = copy.deepcopy(self._plain.module).to(next(model.module.parameters()).device)
        module.load_state_dict({key: state[key] for key in module.state_dict()})
        return replace(model, module=module, notes={**model.notes, "int8_ranges": ranges})


def _hook_into(module: nn.Module, found: int8_layers.Layer) -> None:
    """The hooks are bound methods, so a deep copy of the student calls its own quantisers."""
    layer = module.get_submodule(found.name)
    parametrize.register_parametrization(layer, "weight", RoundedWeights(found.levels))
    layer.int8_input = given = RoundedValues()
    layer.int8_output = made = RoundedValues(found.bounds)
    layer.register_forward_pre_hook(given.before)
    last = module.get_submodule(int8_layers.module_of(found.norm)) if found.norm else layer
    if isinstance(last, BatchNormAct2d):  # it holds the activation too
        last.act.register_forward_pre_hook(made.before)
    else:
        last.register_forward_hook(made.after)
