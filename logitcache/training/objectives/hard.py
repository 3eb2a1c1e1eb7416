"""The teacher's top class as a label (DeiT; Touvron et al., 2021). The temperature plays no part."""

from torch import Tensor, nn

from logitcache.training.objectives import Lesson


class Objective(nn.Module):
    uses_distillation_head = True

    def __init__(self, temperature: float) -> None:
        super().__init__()

    def forward(self, lesson: Lesson) -> Tensor:
        return nn.functional.cross_entropy(lesson.logits, lesson.teacher.argmax(1), reduction="none")
