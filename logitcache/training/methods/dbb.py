"""Diverse branch blocks (Ding et al., 2021): k×k convolutions train as four linear branches, and fold back into one.

The BatchNorm after a convolution stays where it is. It takes the folded bias, and keeps the export fit for fine-tuning.
"""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from logitcache.errors import ConfigError
from logitcache.models import hooks
from logitcache.models.model import Model
from logitcache.training.method import Setup, Transform


def _normed(inputs: int, outputs: int, size: int, stride: Any, groups: int, padding: int = 0) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding, groups=groups, bias=False), nn.BatchNorm2d(outputs)
    )


def _scaled(weight: Tensor, bias: Tensor | float, norm: Any) -> tuple[Tensor, Tensor]:
    """A convolution and the BatchNorm after it as one, in double precision."""
    scale = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
    return weight.double() * scale[:, None, None, None], (bias - norm.running_mean.double()) * scale + norm.bias


class Block(nn.Module):
    def __init__(self, conv: Any, after: Any, after_name: str, trained: bool) -> None:
        """`after` is the BatchNorm that the convolution feeds."""
        super().__init__()
        self.after_name = after_name
        inputs, outputs, groups, size = conv.in_channels, conv.out_channels, conv.groups, conv.kernel_size[0]
        self.square: Any = nn.Sequential(conv, nn.BatchNorm2d(outputs))
        self.point: Any = _normed(inputs, outputs, 1, conv.stride, groups)
        # These two pad before their 1×1, so that its bias reaches the border too. Otherwise they would not fold.
        self.chain: Any = nn.Sequential(
            *_normed(inputs, inputs, 1, 1, groups, size // 2), *_normed(inputs, outputs, size, conv.stride, groups)
        )
        self.pool: Any = nn.Sequential(
            *_normed(inputs, outputs, 1, 1, groups, size // 2), nn.AvgPool2d(size, conv.stride), nn.BatchNorm2d(outputs)
        )
        nn.init.dirac_(self.chain.get_parameter("0.weight"), groups)
        if trained:  # start as the convolution alone
            self.square[1].load_state_dict(self.square[1].state_dict() | {
                "running_mean": after.running_mean, "running_var": after.running_var,
                "weight": (after.running_var + self.square[1].eps).sqrt(), "bias": after.running_mean,
            })  # fmt: skip
            for norm in (self.point[-1], self.chain[-1], self.pool[-1]):
                nn.init.zeros_(norm.get_parameter("weight"))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.square(inputs) + self.point(inputs) + self.chain(inputs) + self.pool(inputs)

    def merged(self) -> tuple[Tensor, Tensor]:
        conv = self.square[0]
        size, groups = conv.kernel_size[0], conv.groups
        point, point_bias = _scaled(self.point[0].weight, 0, self.point[1])
        first, first_bias = _scaled(self.chain[0].weight, 0, self.chain[1])
        second = self.chain[2].weight.double().unflatten(0, (groups, -1))  # [groups, out, middle, k, k]
        chain = torch.einsum("gomhw,gmi->goihw", second, first.flatten(1).unflatten(0, (groups, -1))).flatten(0, 1)
        chain_bias = torch.einsum("gomhw,gm->go", second, first_bias.view(groups, -1)).flatten()
        pool, pool_bias = _scaled(self.pool[0].weight, 0, self.pool[1])
        weights, biases = zip(
            _scaled(conv.weight, 0 if conv.bias is None else conv.bias, self.square[1]),
            (nn.functional.pad(point, [size // 2] * 4), point_bias),
            _scaled(chain, chain_bias, self.chain[3]),
            _scaled(pool.expand(-1, -1, size, size) / size**2, pool_bias, self.pool[3]),
        )
        return torch.stack(weights).sum(0), torch.stack(biases).sum(0)


class DiverseBranches(Transform):
    def __init__(self, config: Any, setup: Setup) -> None:
        super().__init__(config, setup)
        if setup.step_config.freeze_bn:
            raise ConfigError("dbb adds BatchNorm layers that have to learn their statistics. Switch freeze_bn off.")

    def prepare(self, model: Model) -> Model:
        module, pairs = copy.deepcopy(model.module), _pairs(model)
        if not pairs:
            raise ConfigError(
                f"{model.name} cannot be trained with dbb: it has no evenly padded, undilated k×k convolution "
                "that feeds a BatchNorm."
            )
        for name, after in pairs.items():
            block = Block(module.get_submodule(name), module.get_submodule(after), after, model.trained)
            module.set_submodule(name, block)
        self._prove(prepared := replace(model, module=module))
        return prepared

    @torch.no_grad()
    def export(self, model: Model) -> Model:
        plain: Any = copy.deepcopy(model.module)
        blocks: dict[str, Any] = {name: layer for name, layer in plain.named_modules() if isinstance(layer, Block)}
        for name, block in blocks.items():
            device = block.square[0].weight.device
            conv = block.cpu().square[0]  # MPS has no double precision
            weight, bias = block.merged()
            conv.weight.copy_(weight)
            if conv.bias is None:
                plain.get_submodule(block.after_name).running_mean -= bias.float().to(device)
            else:
                conv.bias.copy_(bias)
            plain.set_submodule(name, conv.to(device))
        return replace(model, module=plain)

    def _prove(self, prepared: Model) -> None:
        """A convolution may feed more than its BatchNorm, and then its bias has no place to go."""
        trial = replace(prepared, module=copy.deepcopy(prepared.module))
        for layer in trial.module.modules():
            if isinstance(layer, Block):
                nn.init.normal_(layer.point[1].bias, std=0.1)
        images = torch.randint(256, (1, 3, *trial.size), dtype=torch.uint8)
        try:
            got, expected = self.export(trial).try_on(images), trial.try_on(images)
        except AttributeError as error:
            raise ConfigError(f"{trial.name} cannot be trained with dbb: it reaches into its convolutions.") from error
        if not (got - expected).abs().max() <= 1e-3 * expected.abs().max():
            raise ConfigError(
                f"{trial.name} cannot be trained with dbb: the folded model would give other outputs, "
                "since a convolution feeds more than its BatchNorm."
            )


def _pairs(model: Model) -> dict[str, str]:
    """The convolutions to replace, each with the BatchNorm that it feeds."""
    layers = dict(model.module.named_modules())
    convs = [name for name, layer in layers.items() if type(layer) is nn.Conv2d and _suits(layer)]
    norms = [name for name, layer in layers.items() if isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats]
    seen = hooks.sample(model, convs + norms)
    fed = {id(seen[name][0]): name for name in norms if name in seen}
    return {name: fed[id(seen[name][1])] for name in convs if name in seen and id(seen[name][1]) in fed}


def _suits(conv: nn.Conv2d) -> bool:
    size = conv.kernel_size[0]
    shape = (conv.kernel_size, conv.padding, conv.dilation, conv.padding_mode)
    return size > 1 and size % 2 == 1 and shape == ((size, size), (size // 2, size // 2), (1, 1), "zeros")
