"""Match the teacher's embedding with a linear projection of the student's features."""

from typing import Literal

from torch import nn

from logitcache.config.settings import Settings
from logitcache.models import hooks
from logitcache.training.method import Losses, Method, Setup, StepContext


class EmbeddingMatch(Method):
    class Config(Settings):
        loss: Literal["cosine", "mse"] = "cosine"

    needs = ("features", "embeddings")

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.projection = nn.Linear(hooks.feature_size(setup.student), setup.embedding_size)

    def losses(self, context: StepContext) -> Losses:
        student, teacher = self.projection(context.features(None)).float(), context.teacher.embeddings
        assert teacher is not None
        if self.config.loss == "mse":
            return {"embeddings": (student - teacher).square().mean(1)}
        return {"embeddings": 1 - nn.functional.cosine_similarity(student, teacher)}
