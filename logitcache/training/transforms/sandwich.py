"""The sandwich rule (Yu and Huang, 2019): one ResNet's weights, trained at several widths in each step.

A narrow width is an ordinary timm model that borrows the leading channels of every weight.
"""

import copy
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from timm.models import resnet
from torch import Tensor, nn

from logitcache.config.settings import Settings
from logitcache.config.training import TrainerConfig
from logitcache.errors import ConfigError
from logitcache.models import loading
from logitcache.models.model import Model
from logitcache.replay import draws
from logitcache.runtime.devices import without_thin_strides
from logitcache.training.scene import Scene
from logitcache.training.transforms import Plain, Weights

STEPS = 16  # random widths are sixteenths
_OWN = "narrow_only"


class Arguments(Settings):
    widths: Annotated[tuple[Annotated[float, Field(gt=0, le=1)], ...], Field(min_length=1)] = (0.25, 0.5, 0.75)
    random_widths: Annotated[int, Field(ge=0, le=STEPS)] = 2
    from_widest: bool = False


class Transform(Plain):
    recalibration, some_unused = 32, True

    def __init__(self, model: Model, config: TrainerConfig, arguments: Arguments) -> None:
        _refuse(model, config, arguments)
        super().__init__(copy.deepcopy(model.module))
        self._model, self._arguments, self._seed = model, arguments, config.seed
        self._exported = sorted(set(arguments.widths) - {1}, reverse=True)
        self._between = [n / STEPS for n in range(STEPS) if n / STEPS > self._exported[-1]]
        self._shells, shared, own = {}, dict(self.module.named_parameters()), nn.ParameterDict()
        for width in sorted({*self._exported, *self._between}, reverse=True):
            shell = without_thin_strides(self._narrow(width).module)
            shapes = {name: parameter.shape for name, parameter in shell.named_parameters()}
            for name, parameter in list(shell.named_parameters()):
                # A plain stem keeps its 64 channels, so a narrow first stage needs a shortcut that the widest lacks.
                if name not in shared and _key(name) not in own:
                    own[_key(name)] = nn.init.dirac_(parameter) if parameter.ndim == 4 else parameter
                owner, _, leaf = name.rpartition(".")
                shell.get_submodule(owner).register_parameter(leaf, None)
            self._shells[width] = shell, shapes
        self.module.add_module(_OWN, own)
        self._widths: list[float] = []

    def begin(self, step: int) -> None:
        bits = draws.hashed(draws.Stream.WIDTH, self._seed, step, np.arange(len(self._between)))
        self._widths = [
            self._exported[-1],
            *(self._between[n] for n in bits.argsort()[: self._arguments.random_widths]),
        ]

    def loss(self, scene: Scene) -> Tensor:
        widest = scene.logits.detach().float().log_softmax(1) if self._arguments.from_widest else None
        return torch.stack([scene.judge(self.run(scene.student, w, scene.images), widest) for w in self._widths]).sum(0)

    def run(self, trained: nn.Module, width: float, images: Tensor) -> Tensor:
        weights = self._borrowed(dict(trained.named_parameters()), width)
        return torch.func.functional_call(self._shells[width][0].to(images.device), weights, images)

    def fold(self, trained: nn.Module) -> nn.Module:
        delattr(plain := copy.deepcopy(trained), _OWN)
        return plain

    def others(self, weights: Weights) -> dict[str, Model]:
        models = {}
        for width in self._exported:
            model = models[f"width-{width:g}"] = self._narrow(width)
            model.module.load_state_dict(model.module.state_dict() | self._borrowed(weights, width))
        return models

    def _borrowed(self, weights: Weights, width: float) -> Weights:
        return {
            name: weights[name if name in weights else f"{_OWN}.{_key(name)}"][tuple(map(slice, shape))]
            for name, shape in self._shells[width][1].items()
        }

    def _narrow(self, width: float) -> Model:
        def scaled(channels: int) -> int:
            return min(channels, max(4, round(channels * width / 4) * 4))

        model = self._model
        network: Any = model.module
        stages = [getattr(network, stage["module"])[-1] for stage in network.feature_info[1:]]
        full = [stage["num_chs"] // block.expansion for stage, block in zip(network.feature_info[1:], stages)]
        arguments: dict[str, Any] = {**model.arguments, "channels": [scaled(channels) for channels in full]}
        if isinstance(network.conv1, nn.Sequential):
            arguments["stem_width"] = scaled(network.feature_info[0]["num_chs"] // 2)
            if network.layer1[0].downsample is None:
                arguments["channels"][0] = 2 * arguments["stem_width"] // stages[0].expansion
        assert model.architecture and model.classes
        module = loading.create(model.architecture, {**arguments, "num_classes": len(model.classes)})
        return replace(model, module=module, arguments=arguments)


def _key(name: str) -> str:
    return name.replace(".", "_")


def _refuse(model: Model, config: TrainerConfig, arguments: Arguments) -> None:
    network: Any = model.module
    if type(network) is not resnet.ResNet or not model.architecture:
        reason = "it is not one of timm's ResNets, such as resnet10t, resnet18, resnet50d or seresnet50"
    elif type(network.layer1[0]) not in (resnet.BasicBlock, resnet.Bottleneck) or any(
        isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in network.modules()
    ):
        reason = "its blocks split their channels into groups, which would not line up between widths"
    elif not model.classes:
        reason = "narrow widths learn from logits or labels, and this run uses neither"
    elif config.freeze_bn or config.sync_bn or config.drop_path_ramp:
        reason = "freeze_bn, sync_bn and drop_path_ramp would reach the widest only, so they must be off"
    elif min(arguments.widths) == 1:
        reason = "transform_kwargs.widths has no width below 1"
    else:
        return
    raise ConfigError(f"{model.name} cannot be trained at several widths: {reason}.")
