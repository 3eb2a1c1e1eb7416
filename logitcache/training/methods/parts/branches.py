"""Linear branches beside a k×k convolution, and how they fold back into it (Ding et al., 2021).

The BatchNorm after a convolution stays where it is. It takes the folded bias, and keeps the export fit for fine-tuning.
"""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from logitcache.errors import ConfigError
from logitcache.models import hooks
from logitcache.models.model import Model

KINDS = ("point", "chain", "pool", "row", "column", "identity")  # their names are part of a checkpoint

Kernel = tuple[Tensor, Tensor]  # a convolution's weight and bias, in double precision on the CPU


class Block(nn.Module):
    """The sum of `square`, which is the convolution with a BatchNorm of its own, and its branches."""

    def __init__(self, conv: Any, after_name: str, kinds: Iterable[str]) -> None:
        """`after_name` is the BatchNorm that the convolution feeds."""
        super().__init__()
        self.after_name = after_name
        self.square: Any = nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels))
        for kind in kinds:
            self.add_module(kind, _branch(kind, conv))

    @property
    def branches(self) -> dict[str, Any]:
        """By kind. Each is a sequence of layers that ends in a BatchNorm."""
        return {kind: branch for kind, branch in self.named_children() if kind != "square"}

    def forward(self, inputs: Tensor) -> Tensor:
        first, *others = self.children()
        outputs = first(inputs)
        for branch in others:
            outputs = outputs + branch(inputs)
        return outputs

    def kernel(self, kinds: Iterable[str]) -> Kernel:
        """The one convolution that equals the sum of these children in eval mode."""
        kernels = [_folded(getattr(self, kind), self.square[0]) for kind in kinds]
        weights, biases = zip(*kernels)
        return torch.stack(weights).sum(0), torch.stack(biases).sum(0)

    @torch.no_grad()
    def add_to_square(self, weight: Tensor, bias: Tensor) -> None:
        """Makes `square` compute this kernel too, in eval mode."""
        conv, norm = self.square
        conv.weight.copy_(_exact(conv.weight) + weight / _scale(norm)[:, None, None, None])
        norm.bias.copy_(_exact(norm.bias) + bias)


def possible_kinds(conv: Any) -> tuple[str, ...]:
    keeps_shape = conv.in_channels == conv.out_channels and conv.stride == (1, 1)
    return tuple(kind for kind in KINDS if kind != "identity" or keeps_shape)


def _branch(kind: str, conv: Any) -> nn.Sequential:
    inputs, outputs, size, stride = conv.in_channels, conv.out_channels, conv.kernel_size[0], conv.stride
    half = size // 2

    def normed(outputs: int, size: Any, stride: Any, padding: Any = 0) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
        layer = nn.Conv2d(inputs, outputs, size, stride, padding, groups=conv.groups, bias=False)
        return layer, nn.BatchNorm2d(outputs)

    # `chain` and `pool` pad before their 1×1, so that its bias reaches the border too. Otherwise they would not fold.
    match kind:
        case "point":
            return nn.Sequential(*normed(outputs, 1, stride))
        case "chain":
            first, second = normed(inputs, 1, 1, half), normed(outputs, size, stride)
            nn.init.dirac_(first[0].weight, conv.groups)
            return nn.Sequential(*first, *second)
        case "pool":
            return nn.Sequential(*normed(outputs, 1, 1, half), nn.AvgPool2d(size, stride), nn.BatchNorm2d(outputs))
        case "row":
            return nn.Sequential(*normed(outputs, (1, size), stride, (0, half)))
        case "column":
            return nn.Sequential(*normed(outputs, (size, 1), stride, (half, 0)))
    assert kind == "identity"
    return nn.Sequential(nn.BatchNorm2d(outputs))


def _exact(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()  # MPS has no double precision


def _scale(norm: Any) -> Tensor:
    return _exact(norm.weight) / (_exact(norm.running_var) + norm.eps).sqrt()


def _folded(layers: Any, conv: Any) -> Kernel:
    """A branch as one convolution with the shape of `conv`. Only its last convolution or pooling is larger than 1×1."""
    size, groups, per_group = conv.kernel_size[0], conv.groups, conv.in_channels // conv.groups
    weight = torch.eye(per_group, dtype=torch.float64).repeat(groups, 1)[:, :, None, None]  # the identity
    bias = torch.zeros(conv.in_channels, dtype=torch.float64)
    for layer in layers:
        if isinstance(layer, nn.Conv2d):
            own = _exact(layer.weight).unflatten(0, (groups, -1))  # [groups, out, middle, height, width]
            weight = torch.einsum("gomhw,gmi->goihw", own, weight.view(groups, -1, per_group)).flatten(0, 1)
            bias = torch.einsum("gomhw,gm->go", own, bias.view(groups, -1)).flatten()
            if layer.bias is not None:
                bias = bias + _exact(layer.bias)
        elif isinstance(layer, nn.AvgPool2d):
            weight = weight.expand(-1, -1, size, size) / size**2
        else:
            weight = weight * _scale(layer)[:, None, None, None]
            bias = (bias - _exact(layer.running_mean)) * _scale(layer) + _exact(layer.bias)
    rows, columns = (size - weight.shape[2]) // 2, (size - weight.shape[3]) // 2
    return nn.functional.pad(weight, [columns, columns, rows, rows]), bias


def blocks(module: nn.Module) -> dict[str, Block]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, Block)}


@torch.no_grad()
def fold(module: Any) -> None:
    """Replaces every block by its convolution."""
    for name, block in blocks(module).items():
        conv = block.square[0]
        weight, bias = block.kernel(["square", *block.branches])
        conv.weight.copy_(weight)
        if conv.bias is None:
            module.get_submodule(block.after_name).running_mean -= bias.float().to(conv.weight.device)
        else:
            conv.bias.copy_(bias)
        module.set_submodule(name, conv)


def folded(model: Model) -> Model:
    module = copy.deepcopy(model.module)
    fold(module)
    return replace(model, module=module)


def sites(model: Model, method: str) -> dict[str, str]:
    """The convolutions that can have branches, each with the BatchNorm that it feeds. Refuses a model with none."""
    layers = dict(model.module.named_modules())
    convs = [name for name, layer in layers.items() if type(layer) is nn.Conv2d and _suits(layer)]
    norms = [name for name, layer in layers.items() if isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats]
    seen = hooks.sample(model, convs + norms)
    fed = {id(seen[name][0]): name for name in norms if name in seen}
    found = {name: fed[id(seen[name][1])] for name in convs if name in seen and id(seen[name][1]) in fed}
    if not found:
        raise ConfigError(
            f"{model.name} cannot be trained with {method}: it has no evenly padded, undilated k×k convolution "
            "that feeds a BatchNorm."
        )
    return found


def _suits(conv: nn.Conv2d) -> bool:
    size = conv.kernel_size[0]
    shape = (conv.kernel_size, conv.padding, conv.dilation, conv.padding_mode)
    return size > 1 and size % 2 == 1 and shape == ((size, size), (size // 2, size // 2), (1, 1), "zeros")


def prove_folding(model: Model, method: str) -> None:
    """A convolution may feed more than its BatchNorm, and then its bias has no place to go. `model` has its blocks."""
    trial = replace(model, module=copy.deepcopy(model.module))
    for block in blocks(trial.module).values():
        nn.init.normal_(block.branches["point"][1].bias, std=0.1)
    noise = torch.randint_like(trial.blank(), 256)
    try:
        got, expected = folded(trial).try_on(noise), trial.try_on(noise)
    except AttributeError as error:
        raise ConfigError(f"{trial.name} cannot be trained with {method}: it reaches into its convolutions.") from error
    if not (got - expected).abs().max() <= 1e-3 * expected.abs().max():
        raise ConfigError(
            f"{trial.name} cannot be trained with {method}: the folded model would give other outputs, "
            "since a convolution feeds more than its BatchNorm."
        )


def require_learning_statistics(freeze_bn: bool, method: str) -> None:
    if freeze_bn:
        raise ConfigError(f"{method} adds BatchNorm layers that have to learn their statistics. Switch freeze_bn off.")
