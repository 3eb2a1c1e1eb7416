"""Recognises a network that ends in a softmax or a sigmoid, where logits are expected."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from logitcache import console
from logitcache.models.model import Model
from logitcache.models.output_kinds import SIGMOIDS, SOFTMAX, TRAINED_SOFTMAX


class AsLogits(nn.Module):
    """Undoes a network's final softmax or sigmoid."""

    def __init__(self, network: nn.Module, activation: str) -> None:
        super().__init__()
        self.network = network
        self._activation = activation

    def forward(self, images: Tensor) -> Tensor:
        probabilities = self.network(images).float()
        if self._activation == "sigmoid":
            return probabilities.logit(eps=1e-7)
        return probabilities.clamp(min=1e-30).log()


class TwoClasses(nn.Module):
    """Puts a zero before a network's one logit. The softmax of the two is then the logit's sigmoid and the rest."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.pad(self.network(inputs), (1, 0))


class _SigmoidWatch(TorchFunctionMode):
    last: Tensor | None = None

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in ("sigmoid", "sigmoid_", "special_expit"):
            self.last = result
        return result


def final_activation(model: Model, outputs: Tensor) -> str | None:
    """Returns "softmax", "sigmoid" or None. `outputs` are the model's for any one image."""
    if model.headless or outputs.min() < 0 or outputs.max() > 1:
        return None
    with _SigmoidWatch() as watch:
        outputs = model.try_on(model.examples())
    if outputs.shape[1] > 1 and outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() < 0.01:
        return "softmax"
    last = watch.last
    if last is None or last.numel() % outputs.numel():
        return None
    # Of a video there is a row for each frame.
    by_view = last.float().cpu().reshape(len(outputs), -1, outputs.shape[1]).mean(1)
    return "sigmoid" if torch.equal(by_view, outputs) else None


def to_logits(model: Model) -> Tensor:
    """Makes `model` give logits, and marks a sigmoid as multi-label. Returns its outputs for its example."""
    outputs = model.try_on(model.example())[0]
    activation = final_activation(model, outputs)
    if activation is None:
        return outputs
    console.say(f"{model.name} ends in a {activation}, which is undone to get its logits.")
    model.module = AsLogits(model.module, activation)
    if not model.output.multi_label:
        model.output = SIGMOIDS if activation == "sigmoid" else TRAINED_SOFTMAX
    return model.try_on(model.example())[0]


def has_one_logit(model: Model) -> bool:
    """Whether `to_two_classes` has changed it."""
    return isinstance(model.module, TwoClasses)


def to_two_classes(model: Model) -> None:
    """Makes a model with one logit a classifier of two classes. A lone name is that of the class it says yes to."""
    model.module = TwoClasses(model.module).eval()
    if model.output == SIGMOIDS:
        model.output = SOFTMAX
    if model.classes and len(model.classes) == 1:
        model.classes = [f"not {model.classes[0]}", model.classes[0]]
