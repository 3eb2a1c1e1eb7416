"""Cross-entropy with the softened teacher: the gradients of `kl`, with the teacher's entropy added to the loss."""

from torch import Tensor, nn

from logitcache.targets.topk_softmax import soften
from logitcache.training.objectives import Lesson


class Objective(nn.Module):
    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, lesson: Lesson) -> Tensor:
        target = soften(lesson.teacher, self.temperature).exp()
        return self.temperature**2 * nn.functional.cross_entropy(
            lesson.logits / self.temperature, target, reduction="none"
        )
