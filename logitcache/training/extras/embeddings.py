"""Match the teacher's embedding with a linear projection of the student's features."""

from typing import Literal

from torch import Tensor, nn

from logitcache.config.settings import Settings
from logitcache.models import hooks
from logitcache.training.extras import Extra, Setting
from logitcache.training.scene import Scene


class Arguments(Settings):
    loss: Literal["cosine", "mse"] = "cosine"


class Objective(Extra):
    needs = ("features", "embeddings")

    def __init__(self, setting: Setting, arguments: Arguments) -> None:
        super().__init__()
        self.loss, self.projection = (
            arguments.loss,
            nn.Linear(hooks.feature_size(setting.student), setting.embedding_size),
        )

    def forward(self, scene: Scene) -> Tensor:
        student, teacher = self.projection(scene.features(None)).float(), scene.teacher.embeddings
        assert teacher is not None
        if self.loss == "mse":
            return (student - teacher).square().mean(1)
        return 1 - nn.functional.cosine_similarity(student, teacher)
