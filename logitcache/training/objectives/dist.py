"""DIST (Huang et al., 2022): correlate with the teacher across classes and across the batch."""

from torch import Tensor, nn

from logitcache.targets.topk_softmax import soften
from logitcache.training.objectives import Lesson


def _correlation(a: Tensor, b: Tensor, dim: int) -> Tensor:
    return nn.functional.cosine_similarity(a - a.mean(dim, keepdim=True), b - b.mean(dim, keepdim=True), dim)


class Objective(nn.Module):
    def __init__(self, temperature: float, beta: float = 1.0, gamma: float = 1.0) -> None:
        super().__init__()
        self.temperature, self.beta, self.gamma = temperature, beta, gamma

    def forward(self, lesson: Lesson) -> Tensor:
        teacher, student = soften(lesson.teacher, self.temperature).exp(), (lesson.logits / self.temperature).softmax(1)
        rows, columns = _correlation(student, teacher, 1), _correlation(student, teacher, 0).mean()
        return self.temperature**2 * (self.beta * (1 - rows) + self.gamma * (1 - columns))
