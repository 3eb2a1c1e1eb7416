"""SimCLR (Chen et al., 2020): pick the other view of the same image among all other views of the batch."""

import torch
from torch import nn

from logitcache.config.fields import Count
from logitcache.config.settings import Settings
from logitcache.models import hooks
from logitcache.training.methods.parts import contrast
from logitcache.training.methods.parts.contract import Losses, Method, Setup, StepContext


class SimCLR(Method):
    class Config(Settings):
        temperature: contrast.Temperature = 0.2
        width: Count = 128

    needs = ("features", "twins")
    gathers_from_ranks = True

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.world = setup.world
        self.graph_obstacle = contrast.graph_obstacle(setup.world)
        self.projection = contrast.projector(hooks.feature_size(setup.student), config.width)

    def losses(self, context: StepContext) -> Losses:
        views = contrast.unit(self.projection(torch.cat([context.features(None), context.features(context.twins)])))
        everyone, own = contrast.gathered(views, self.world)
        scores = contrast.similarities(views, everyone, self.config.temperature).scatter(1, own[:, None], -torch.inf)
        both_ways = nn.functional.cross_entropy(scores, own.roll(len(context.batch)), reduction="none")
        return {"simclr": both_ways.view(2, -1).mean(0)}
