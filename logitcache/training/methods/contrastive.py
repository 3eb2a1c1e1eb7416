"""Pick a view's teacher embedding among those of the batch, and of a queue of earlier batches."""

from typing import Annotated

import torch
from pydantic import Field
from torch import nn

from logitcache.config.settings import Settings
from logitcache.models import hooks
from logitcache.training.methods.parts import contrast
from logitcache.training.methods.parts.contract import Losses, Method, Setup, StepContext


class Contrastive(Method):
    class Config(Settings):
        temperature: contrast.Temperature = 0.1
        queue: Annotated[int, Field(ge=0, le=1 << 20)] = 0

    needs = ("features", "embeddings")
    gathers_from_ranks = True

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.world = setup.world
        self.graph_obstacle = contrast.graph_obstacle(setup.world)
        self.projection = nn.Linear(hooks.feature_size(setup.student), setup.embedding_size)
        self.queue = contrast.Queue(config.queue, setup.embedding_size)

    def losses(self, context: StepContext) -> Losses:
        assert context.teacher.embeddings is not None
        queries = contrast.unit(self.projection(context.features(None)))
        keys, own = contrast.gathered(contrast.unit(context.teacher.embeddings), self.world)
        scores = contrast.similarities(queries, torch.cat([keys, self.queue.keys]), self.config.temperature)
        self.queue.push(keys)
        return {"contrastive": nn.functional.cross_entropy(scores, own, reduction="none")}
