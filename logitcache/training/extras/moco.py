"""MoCo (He et al., 2020): pick a momentum encoder's key for the other view, against a queue of earlier keys."""

import copy
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from logitcache.config.fields import Count, Fraction
from logitcache.config.settings import Settings
from logitcache.models import hooks
from logitcache.training import contrast
from logitcache.training.extras import Extra, Setting
from logitcache.training.scene import Scene


class Arguments(Settings):
    temperature: contrast.Temperature = 0.07
    momentum: Fraction = 0.999
    queue: Annotated[int, Field(ge=1, le=1 << 20)] = 4096
    width: Count = 128


class Objective(Extra):
    needs = ("features", "twins")

    def __init__(self, setting: Setting, arguments: Arguments) -> None:
        super().__init__()
        self.world, self.temperature, self.momentum = setting.world, arguments.temperature, arguments.momentum
        self.projection = contrast.projector(hooks.feature_size(setting.student), arguments.width)
        self.queue = contrast.Queue(arguments.queue, arguments.width)
        self.key_encoder = copy.deepcopy(hooks.features_alone(setting.student).module).requires_grad_(False)
        self.key_projection = copy.deepcopy(self.projection).requires_grad_(False)

    @torch.no_grad()
    def begin(self, student: nn.Module) -> None:
        # BatchNorm's statistics are averaged like weights. Those of the batch would give away which key belongs to it.
        self.key_encoder.eval()
        slow, fast = (
            [tensor for module in modules for tensor in module.state_dict().values() if tensor.is_floating_point()]
            for modules in ((self.key_encoder, self.key_projection), (student, self.projection))
        )
        torch._foreach_lerp_(slow, fast, 1 - self.momentum)

    def forward(self, scene: Scene) -> Tensor:
        queries = contrast.unit(self.projection(scene.features(None)))
        with torch.no_grad():
            keys = contrast.unit(self.key_projection(self.key_encoder(scene.twins)))
        positive = (queries * keys).sum(1, keepdim=True) / self.temperature
        scores = torch.cat([positive, contrast.similarities(queries, self.queue.keys, self.temperature)], 1)
        self.queue.push(contrast.gathered(keys, self.world)[0])
        return -scores.log_softmax(1)[:, 0]
