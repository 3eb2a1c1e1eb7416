"""Match the teacher's embedding with a linear projection of the student's features."""

from typing import Literal

from torch import Tensor, nn

from logitcache.config.settings import Settings
from logitcache.errors import ConfigError
from logitcache.models import hooks
from logitcache.training.method import Losses, Method, Setup, StepContext


class EmbeddingMatch(Method):
    class Config(Settings):
        loss: Literal["cosine", "mse", "centred"] = "cosine"

    needs = ("features", "embeddings")
    centre: Tensor
    spread: Tensor

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.projection = nn.Linear(hooks.feature_size(setup.student), setup.embedding_size)
        if config.loss == "centred":  # so that one weight suits every teacher (Ranzinger et al., 2024)
            if (sample := setup.stored_embeddings) is None:
                raise ConfigError("loss=centred takes the mean of stored embeddings. With --live, use cosine or mse.")
            self.register_buffer("centre", sample.mean(0))
            self.register_buffer("spread", (sample - self.centre).square().mean().sqrt().clamp(min=1e-12))

    def losses(self, context: StepContext) -> Losses:
        student, teacher = self.projection(context.features(None)).float(), context.teacher.embeddings
        assert teacher is not None
        if self.config.loss == "centred":
            teacher = (teacher - self.centre) / self.spread
        if self.config.loss != "cosine":
            return {"embeddings": (student - teacher).square().mean(1)}
        return {"embeddings": 1 - nn.functional.cosine_similarity(student, teacher)}
