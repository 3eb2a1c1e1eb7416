"""The sandwich rule (Yu and Huang, 2019): one network's weights, trained at several widths in each step.

A narrow width is a model that borrows the leading channels of every weight. timm builds it where its constructor takes
the widths, as that of a ResNet does, so that plain timm loads the export. Otherwise it is cut like a pruned one.
"""

import copy
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from timm.models import resnet
from torch import Tensor, nn

from logitcache import console
from logitcache.config.settings import Settings
from logitcache.config.training import StepConfig
from logitcache.errors import ConfigError
from logitcache.models import loading
from logitcache.models.model import Model
from logitcache.models.narrowing import pruned
from logitcache.models.narrowing.channels import Channels
from logitcache.replay import draws
from logitcache.runtime.devices import without_thin_strides
from logitcache.training import methods
from logitcache.training.methods.parts.contract import Losses, Setup, StepContext, Transform

STEPS = 16  # random widths are sixteenths
MOSTLY_WHOLE = 0.5  # of the MACs: a network that cannot get below it is refused
_OWN = "narrow_only"


class Sandwich(Transform):
    class Config(Settings):
        widths: Annotated[tuple[Annotated[float, Field(gt=0, le=1)], ...], Field(min_length=1)] = (0.25, 0.5, 0.75)
        random_widths: Annotated[int, Field(ge=0, le=STEPS)] = 2
        from_widest: bool = False

    recalibration = 32
    leaves_parameters_unused = True
    must_be_last = True

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        _refuse(setup.student, setup.step_config, config)
        self.widths: list[float] = []  # the narrow ones of this step
        self.graph_obstacle = "sandwich draws other widths at every step" if config.random_widths else None
        self._setup = setup
        self._exported = sorted(set(config.widths) - {1}, reverse=True)
        self._between = [n / STEPS for n in range(STEPS) if n / STEPS > self._exported[-1]]
        self._shells: dict[float, tuple[nn.Module, dict[str, torch.Size]]] = {}  # networks with no weights of their own
        self._channels: Channels | None = None
        if not _timm_narrows(setup.student):
            self._plain = methods.exported(setup.transforms, setup.student)
            self._channels = _traced(self._plain)

    def prepare(self, model: Model) -> Model:
        module = copy.deepcopy(model.module)
        shared, own = dict(module.named_parameters()), nn.ParameterDict()
        for width in sorted({*self._exported, *self._between}, reverse=True):
            shell = without_thin_strides(self._narrow(width).module)
            shapes = {name: parameter.shape for name, parameter in shell.named_parameters()}
            for name, parameter in list(shell.named_parameters()):
                # A plain stem keeps its 64 channels, so a narrow first stage needs a shortcut that the widest lacks.
                if name not in shared and _key(name) not in own:
                    own[_key(name)] = nn.init.dirac_(parameter) if parameter.ndim == 4 else parameter
                owner, _, leaf = name.rpartition(".")
                shell.get_submodule(owner).register_parameter(leaf, None)
            self._shells[width] = shell.train(), shapes
        if not self._channels:  # an nn.Sequential would call it as a layer
            module.add_module(_OWN, own)
        return replace(model, module=module)

    def begin(self, step: int) -> None:
        bits = draws.hashed(draws.Stream.WIDTH, self._setup.seed, step, np.arange(len(self._between)))
        drawn = [self._between[n] for n in bits.argsort()[: self.config.random_widths]]
        self.widths = [self._exported[-1], *drawn]

    def losses(self, context: StepContext) -> Losses:
        widest = context.logits.detach() if self.config.from_widest else None
        each = [
            context.loss_of_logits(self.run(context.student, width, context.images), widest) for width in self.widths
        ]
        return {"sandwich": torch.stack(each).sum(0)}

    def run(self, trained: nn.Module, width: float, images: Tensor) -> Tensor:
        weights = self._borrowed(trained, width)
        return torch.func.functional_call(self._shells[width][0].to(images.device), weights, images)

    def export(self, model: Model) -> Model:
        plain = copy.deepcopy(model.module)
        if not self._channels:
            delattr(plain, _OWN)
        return replace(model, module=plain)

    def variants(self, model: Model) -> dict[str, Model]:
        models = {}
        for width in self._exported:
            narrow = models[f"width-{width:g}"] = self._narrow(width)
            narrow.module.load_state_dict(narrow.module.state_dict() | self._borrowed(model.module, width))
        return models

    def _borrowed(self, trained: nn.Module, width: float) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = dict(trained.named_parameters())
        if self._channels:  # behind a concatenation, the kept channels are not all at the front
            counts = self._channels.rounded(width)
            weights = {name: self._channels.sliced(name, weight, counts) for name, weight in weights.items()}
        return {
            name: weights[name if name in weights else f"{_OWN}.{_key(name)}"][tuple(map(slice, shape))]
            for name, shape in self._shells[width][1].items()
        }

    def _narrow(self, width: float) -> Model:
        if self._channels:
            narrow = self._channels.narrowed(self._plain, self._channels.rounded(width))
        else:
            narrow = _narrow_resnet(self._setup.student, width)
        for transform in self._setup.transforms:  # so that its weights have the names of the widest one's
            narrow = transform.prepare(narrow)
        return narrow


def _traced(model: Model) -> Channels:
    channels = Channels(model)
    if channels.obstacles and channels.macs(channels.units) > MOSTLY_WHOLE * channels.macs(channels.full):
        raise ConfigError(f"{model.name} can hardly be narrowed. {channels.obstacles_text()}")
    if channels.obstacles:
        console.say(channels.obstacles_text())
    return channels


def _timm_narrows(model: Model) -> bool:
    network: Any = model.module
    if type(network) is not resnet.ResNet or not model.architecture or pruned.KEY in model.arguments:
        return False
    grouped = any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in network.modules())
    return type(network.layer1[0]) in (resnet.BasicBlock, resnet.Bottleneck) and not grouped


def _narrow_resnet(model: Model, width: float) -> Model:
    def scaled(channels: int) -> int:
        return min(channels, max(4, round(channels * width / 4) * 4))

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


def _refuse(model: Model, config: StepConfig, arguments: Sandwich.Config) -> None:
    if not model.classes:
        reason = "narrow widths learn from logits or labels, and this run uses neither"
    elif config.freeze_bn or config.sync_bn or config.drop_path_ramp:
        reason = "freeze_bn, sync_bn and drop_path_ramp would reach the widest only, so they must be off"
    elif min(arguments.widths) == 1:
        reason = "transform_kwargs.widths has no width below 1"
    else:
        return
    raise ConfigError(f"{model.name} cannot be trained at several widths: {reason}.")
