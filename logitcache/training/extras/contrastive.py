"""Pick a view's teacher embedding among those of the batch, and of a queue of earlier batches."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from logitcache.config.settings import Settings
from logitcache.models import hooks
from logitcache.training import contrast
from logitcache.training.extras import Extra, Setting
from logitcache.training.scene import Scene


class Arguments(Settings):
    temperature: contrast.Temperature = 0.1
    queue: Annotated[int, Field(ge=0, le=1 << 20)] = 0


class Objective(Extra):
    needs = ("features", "embeddings")

    def __init__(self, setting: Setting, arguments: Arguments) -> None:
        super().__init__()
        self.world, self.temperature = setting.world, arguments.temperature
        self.projection = nn.Linear(hooks.feature_size(setting.student), setting.embedding_size)
        self.queue = contrast.Queue(arguments.queue, setting.embedding_size)

    def forward(self, scene: Scene) -> Tensor:
        assert scene.teacher.embeddings is not None
        queries = contrast.unit(self.projection(scene.features(None)))
        keys, own = contrast.gathered(contrast.unit(scene.teacher.embeddings), self.world)
        scores = contrast.similarities(queries, torch.cat([keys, self.queue.keys]), self.temperature)
        self.queue.push(keys)
        return nn.functional.cross_entropy(scores, own, reduction="none")
