"""The student with its loss: one module, so that gradient sync and checkpoints see everything that learns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logitcache.data.names import canonical
from logitcache.errors import ConfigError
from logitcache.models.model import Model, Normalize
from logitcache.replay.batch import Batch
from logitcache.replay.render import Frame
from logitcache.training.objectives import Lesson


@dataclass(frozen=True)
class Targets:
    """The seam for a teacher's log-probabilities: rebuilt from a cache, or computed live."""

    log_probs: Callable[[Batch], Tensor]
    objective: nn.Module
    teacher_weight: float
    label_weight: float
    frames: tuple[Frame, ...] = ()  # what it needs rendered beside the student's view


class Learner(nn.Module):
    class_weights: Tensor

    def __init__(self, model: Model, targets: Targets | None, smoothing: float, class_weights: Tensor) -> None:
        super().__init__()
        self.student, self.normalize = model.module, Normalize(model.mean, model.std)
        self.objective = targets.objective if targets else None
        self.teacher_weight = targets.teacher_weight if targets else 0.0
        self.label_weight = targets.label_weight if targets else 1.0
        self.smoothing = smoothing
        self.forward_student: Callable[[Tensor], Any] = model.module.__call__
        self.register_buffer("class_weights", class_weights, persistent=False)
        # Both heads vote at test time, so they are split only if each has something to learn from.
        two_heads = (
            getattr(self.objective, "uses_distillation_head", False) and self.label_weight and self.teacher_weight
        )
        self.taught_head = int(bool(two_heads) and hasattr(self.student, "set_distilled_training"))
        if self.taught_head:
            self.student.set_distilled_training(True)  # type: ignore[operator]

    def forward(self, batch: Batch, teacher: Tensor | None) -> tuple[Tensor, Tensor]:
        """The mean loss, and the student's logits."""
        outputs = self.forward_student(self.normalize(batch.images))
        heads = outputs if isinstance(outputs, tuple) else (outputs,)
        with torch.autocast(batch.images.device.type, enabled=False):
            loss = batch.mix_ratio.new_zeros(len(batch))
            if self.label_weight:
                loss = loss + self.label_weight * self._label_loss(heads[0].float(), batch)
            if self.objective is not None and teacher is not None and self.teacher_weight:
                taught = self.objective(Lesson(heads[self.taught_head].float(), teacher, batch))
                loss = loss + self.teacher_weight * self._view_weights(batch, teacher) * taught
        return loss.mean(), heads[0].detach()

    def _label_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        def loss(labels: Tensor) -> Tensor:
            each = nn.functional.cross_entropy(
                logits, labels, reduction="none", ignore_index=-1, label_smoothing=self.smoothing
            )
            return each * self.class_weights[labels]

        return torch.lerp(loss(batch.partner_labels), loss(batch.labels), batch.mix_ratio)

    def _view_weights(self, batch: Batch, teacher: Tensor) -> Tensor:
        def weight(labels: Tensor) -> Tensor:
            return self.class_weights[torch.where(labels >= 0, labels, guessed)]

        guessed = teacher.argmax(1)
        return torch.lerp(weight(batch.partner_labels), weight(batch.labels), batch.mix_ratio)


def class_weights(setting: Any, labels: np.ndarray, index: dict[str, int], classes: int) -> Tensor:
    """Scaled to a mean of 1 over the labelled images, so that the learning rate keeps its meaning."""
    counts, weights = np.bincount(labels[labels >= 0], minlength=classes), np.ones(classes)
    if setting == "balanced":
        if not counts.any():
            raise ConfigError("class_weights=balanced needs labelled images.")
        weights = 1 / np.where(counts > 0, counts, counts[counts > 0].mean())
    elif setting:
        for name, weight in setting.items():
            if canonical(str(name)) not in index:
                raise ConfigError(f"class_weights names '{name}', which is not one of the classes.")
            weights[index[canonical(str(name))]] = weight
    mean = np.average(weights, weights=counts if counts.any() else None)
    if not mean:
        raise ConfigError("class_weights gives every image the weight 0.")
    return torch.tensor(weights / mean, dtype=torch.float32)
