"""Match the teacher's embedding with a linear projection of the student's features."""

from typing import Literal

from torch import Tensor, nn

from logitcache.config.settings import Settings
from logitcache.models import hooks
from logitcache.training.methods.parts.contract import Losses, Method, Setup, StepContext

LEAST_SPREAD = 0.1  # of the embeddings' size; a few images that are nearly the same understate it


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
            assert setup.some_embeddings
            sample = setup.some_embeddings()
            self.register_buffer("centre", sample.mean(0))
            spread, size = ((each.square().mean() + 1e-24).sqrt() for each in (sample - self.centre, sample))
            self.register_buffer("spread", spread.maximum(LEAST_SPREAD * size))

    def losses(self, context: StepContext) -> Losses:
        student, teacher = self.projection(context.features(None)).float(), context.teacher.embeddings
        assert teacher is not None
        if self.config.loss == "centred":
            teacher = (teacher - self.centre) / self.spread
        if self.config.loss != "cosine":
            return {"embeddings": (student - teacher).square().mean(1)}
        return {"embeddings": 1 - nn.functional.cosine_similarity(student, teacher)}
