"""SimCLR (Chen et al., 2020): pick the other view of the same image among all other views of the batch."""

import torch
from torch import Tensor, nn

from logitcache.config.fields import Count
from logitcache.config.settings import Settings
from logitcache.models import hooks
from logitcache.training import contrast
from logitcache.training.extras import Extra, Setting
from logitcache.training.scene import Scene


class Arguments(Settings):
    temperature: contrast.Temperature = 0.2
    width: Count = 128


class Objective(Extra):
    needs = ("features", "twins")

    def __init__(self, setting: Setting, arguments: Arguments) -> None:
        super().__init__()
        self.world, self.temperature = setting.world, arguments.temperature
        self.projection = contrast.projector(hooks.feature_size(setting.student), arguments.width)

    def forward(self, scene: Scene) -> Tensor:
        views = contrast.unit(self.projection(torch.cat([scene.features(None), scene.features(scene.twins)])))
        everyone, own = contrast.gathered(views, self.world)
        scores = contrast.similarities(views, everyone, self.temperature).scatter(1, own[:, None], -torch.inf)
        return nn.functional.cross_entropy(scores, own.roll(len(scene.images)), reduction="none").view(2, -1).mean(0)
