"""KL divergence from the softened teacher (Hinton, Vinyals and Dean, 2015)."""

from torch import Tensor, nn

from logitcache.targets.topk_softmax import soften
from logitcache.training.objectives import Lesson


class Objective(nn.Module):
    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, lesson: Lesson) -> Tensor:
        teacher, student = soften(lesson.teacher, self.temperature), (lesson.logits / self.temperature).log_softmax(1)
        return self.temperature**2 * (teacher.exp() * (teacher - student)).sum(1)
