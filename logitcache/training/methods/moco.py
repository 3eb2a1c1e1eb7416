"""MoCo (He et al., 2020): pick a momentum encoder's key for the other view, against a queue of earlier keys."""

import copy
from typing import Annotated

import torch
from pydantic import Field
from torch import nn

from logitcache.config.fields import Count, Fraction
from logitcache.config.settings import Settings
from logitcache.models import hooks
from logitcache.training.methods.parts import contrast
from logitcache.training.methods.parts.contract import Losses, Method, Setup, StepContext


class MoCo(Method):
    class Config(Settings):
        temperature: contrast.Temperature = 0.07
        momentum: Fraction = 0.999
        queue: Annotated[int, Field(ge=1, le=1 << 20)] = 4096
        width: Count = 128

    needs = ("features", "twins")
    copies_student = True
    gathers_from_ranks = True

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.world = setup.world
        self.graph_obstacle = contrast.graph_obstacle(setup.world)
        self.projection = contrast.projector(hooks.feature_size(setup.student), config.width)
        self.queue = contrast.Queue(config.queue, config.width)
        self.key_encoder = copy.deepcopy(hooks.features_alone(setup.student).module).requires_grad_(False)
        self.key_projection = copy.deepcopy(self.projection).requires_grad_(False)

    @torch.no_grad()
    def update(self, student: nn.Module) -> None:
        # BatchNorm's statistics are averaged like weights. Those of the batch would give away which key belongs to it.
        self.key_encoder.eval()
        slow, fast = (
            [tensor for module in modules for tensor in module.state_dict().values() if tensor.is_floating_point()]
            for modules in ((self.key_encoder, self.key_projection), (student, self.projection))
        )
        torch._foreach_lerp_(slow, fast, 1 - self.config.momentum)

    def losses(self, context: StepContext) -> Losses:
        queries = contrast.unit(self.projection(context.features(None)))
        with torch.no_grad():
            keys = contrast.unit(self.key_projection(self.key_encoder(context.twins)))
        positive = (queries * keys).sum(1, keepdim=True) / self.config.temperature
        negatives = self.queue.keys.clone()  # the backward pass needs them as they are now
        scores = torch.cat([positive, contrast.similarities(queries, negatives, self.config.temperature)], 1)
        self.queue.push(contrast.gathered(keys, self.world)[0])
        return {"moco": -scores.log_softmax(1)[:, 0]}
