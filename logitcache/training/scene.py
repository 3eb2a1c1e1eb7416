"""What the extra objectives and the transforms are shown of a step."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from logitcache.models.hooks import Seen
from logitcache.targets.kind import TeacherOutput


@dataclass(frozen=True)
class Scene:
    student: nn.Module
    images: Tensor  # normalised
    twins: Tensor | None  # the same images, augmented independently
    logits: Tensor
    layers: Seen  # of the student
    features: Callable[[Tensor | None], Tensor]  # the student's pooled features of `images` (None), or of others
    teacher: TeacherOutput
    # (logits, log-probabilities in place of the teacher's): each view's loss by the labels and the `objective`
    judge: Callable[[Tensor, Tensor | None], Tensor]
