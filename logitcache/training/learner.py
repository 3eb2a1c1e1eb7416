"""The student with its loss: one module, so that gradient sync and checkpoints see everything that learns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logitcache.config.training import TrainerConfig
from logitcache.data.names import canonical
from logitcache.errors import ConfigError
from logitcache.models import hooks
from logitcache.models.model import Model, Normalize
from logitcache.replay.batch import Batch
from logitcache.replay.plan import ViewSpec
from logitcache.runtime.ranks import World
from logitcache.targets.kind import TeacherOutput
from logitcache.training import extras
from logitcache.training.objectives import Lesson
from logitcache.training.scene import Scene
from logitcache.training.transforms import Plain


@dataclass(frozen=True)
class Targets:
    """The seam for what a teacher says: rebuilt from a cache, or computed live. The defaults are no teacher."""

    answer: Callable[[Batch, Sequence[str]], TeacherOutput] = lambda batch, layers: TeacherOutput(None)
    objective: nn.Module | None = None  # on its logits
    weight: float = 0.0
    embedding_size: int = 0
    live: Model | None = None  # a teacher whose inner layers `answer` can give
    specs: tuple[ViewSpec, ...] = ()  # what it needs rendered beside the student's view


class Learner(nn.Module):
    class_weights: Tensor

    def __init__(
        self,
        model: Model,
        transform: Plain,
        targets: Targets,
        config: TrainerConfig,
        class_weights: Tensor,
        world: World,
    ) -> None:
        """`model` holds the transform's module."""
        super().__init__()
        self.student, self.normalize, self.transform = model.module, Normalize(model.mean, model.std), transform
        self.objective, self.teacher_weight = targets.objective, targets.weight
        self.label_weight, self.smoothing, self.headless = config.label_weight, config.smoothing, model.headless
        self.forward_student: Callable[[Tensor], Any] = model.module.__call__
        self.register_buffer("class_weights", class_weights, persistent=False)

        setting, needs = (
            extras.Setting(model, targets.embedding_size, targets.live, world),
            extras.needs(config.extra_objectives),
        )
        made = {name: extras.create(name, given, setting) for name, given in config.extra_objectives.items()}
        self.extras = nn.ModuleDict(made)
        self._weighted = [(config.extra_objectives[name]["weight"], extra) for name, extra in made.items()]
        self._twins = "twins" in needs
        self._classifiers = hooks.classifiers(self.student) if "features" in needs and not model.headless else []
        self.student_layers = sorted(
            {*self._classifiers, *(n for extra in made.values() for n in extra.student_layers)}
        )
        self.teacher_layers = sorted({name for extra in made.values() for name in extra.teacher_layers})

        # Both heads vote at test time, so they are split only if each has something to learn from.
        wanted = getattr(self.objective, "uses_distillation_head", False) and self.label_weight > 0
        self._two_heads = wanted and hasattr(self.student, "set_distilled_training")
        if self._two_heads:
            self.student.set_distilled_training(True)  # type: ignore[operator]

    def aids(self) -> nn.Module:
        """All that is trained or checkpointed beside the student."""
        return nn.ModuleDict({"extras": self.extras} | ({"objective": self.objective} if self.objective else {}))

    def begin(self, step: int) -> None:
        self.transform.begin(step)
        for _, extra in self._weighted:
            extra.begin(self.student)

    def forward(self, batch: Batch, teacher: TeacherOutput) -> tuple[Tensor, Tensor]:
        """The mean loss, and the student's outputs."""
        images = self.normalize(batch.images)
        heads, seen = self._run(images)

        def features(others: Tensor | None) -> Tensor:
            outputs, layers = (heads, seen) if others is None else self._run(others)
            return hooks.features(layers, self._classifiers) if self._classifiers else outputs[0]

        def judge(logits: Tensor, log_probs: Tensor | None) -> Tensor:
            loss = self._logit_loss((logits,), teacher.log_probs if log_probs is None else log_probs, batch)
            if log_probs is None or self.objective is not None:
                return loss
            return loss + nn.functional.cross_entropy(logits.float(), log_probs.exp(), reduction="none")

        twins = self.normalize(batch.other_images[-1]) if self._twins else None
        scene = Scene(self.student, images, twins, heads[0], seen, features, teacher, judge)
        loss = self._logit_loss(heads, teacher.log_probs, batch) + self.transform.loss(scene)
        for weight, extra in self._weighted:
            loss = loss + weight * extra(scene)
        return loss.mean(), heads[0].detach()

    def _run(self, images: Tensor) -> tuple[tuple[Tensor, ...], hooks.Seen]:
        with hooks.watching(self.student, self.student_layers) as seen:
            outputs = self.forward_student(images)
        # Any other second output is one that only training has, such as Inception's.
        return outputs[: 1 + self._two_heads] if isinstance(outputs, tuple) else (outputs,), seen

    def _logit_loss(self, heads: tuple[Tensor, ...], teacher: Tensor | None, batch: Batch) -> Tensor:
        """Labels teach the first head, and the teacher the last."""
        with torch.autocast(batch.images.device.type, enabled=False):
            loss = batch.mix_ratio.new_zeros(len(batch))
            if self.label_weight:
                loss = loss + self.label_weight * self._label_loss(heads[0].float(), batch)
            if self.objective is not None and teacher is not None:
                taught = self.objective(Lesson(heads[-1].float(), teacher, batch))
                loss = loss + self.teacher_weight * self._view_weights(batch, teacher) * taught
        return loss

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
