"""The student with its loss: one module, so that gradient sync and checkpoints see everything that learns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logitcache.config.training import LossConfig
from logitcache.errors import ConfigError
from logitcache.models import fronts, hooks
from logitcache.models.model import Model
from logitcache.replay.batch import Batch
from logitcache.replay.plan import ViewSpec
from logitcache.targets.kind import TeacherOutput
from logitcache.training import methods
from logitcache.training.methods.parts.contract import Method, Objective, Setup, StepContext
from logitcache.training.step import cpu_forward
from logitcache.training.tasks import Task


@dataclass(frozen=True)
class TargetSource:
    """Where a teacher's output comes from: a cache's records, or the teacher itself. The defaults are no teacher."""

    output: Callable[[Batch, Sequence[str]], TeacherOutput] = lambda batch, layers: TeacherOutput()
    objective: str | None = None  # on its logits
    objective_kwargs: dict[str, Any] = field(default_factory=dict)
    weight: float = 0.0
    temperature: float = 1.0
    embedding_size: int = 0
    some_embeddings: Callable[[], Tensor] | None = None  # of some training views
    live: Model | None = None  # a teacher whose inner layers `output` can give
    specs: tuple[ViewSpec, ...] = ()  # what it needs rendered beside the student's view


class StepOutput(NamedTuple):
    loss: Tensor  # the mean over the views
    parts: dict[str, Tensor]  # its weighted parts by name, detached
    outputs: Tensor  # the student's, detached


class StudentLoss(nn.Module):
    def __init__(self, setup: Setup, task: Task, source: TargetSource, config: LossConfig) -> None:
        """`setup` holds the transforms, and the student as they have prepared it."""
        super().__init__()
        model = setup.student
        self.student = model.module
        self.forward_student = cpu_forward.of(model.module, model.architecture)
        self.normalize = model.front()
        self._has_frames = model.frames > 1
        self._output_kind = model.output
        self.task = task
        self.label_weight = config.label_weight
        self.teacher_weight = source.weight

        self.objective: Objective | None = None
        self._weighted: list[tuple[float, Method]] = []
        if source.objective:
            self.objective = methods.create("objective", source.objective, source.objective_kwargs, setup)
            self._weighted.append((source.weight, self.objective))
        self.transforms = nn.ModuleDict({transform.name: transform for transform in setup.transforms})
        self._weighted += [(1.0, transform) for transform in setup.transforms]
        self.extras = nn.ModuleDict()
        for name, given in config.extra_objectives.items():
            if (extra := methods.create_extra(name, given, setup)) is not None:
                self.extras[name] = extra
                self._weighted.append((given["weight"], extra))
        if not task.learns_from_outputs and not self.extras:
            advice = "Add -c embeddings or -c contrastive." if source.embedding_size else "Give one of them a weight."
            raise ConfigError(
                "Nothing would be learnt: there are no logits to use, label_weight is 0 and extra_objectives is "
                f"empty. {advice}"
            )

        self.methods = [method for _, method in self._weighted]
        self.needs = {need for method in self.methods for need in method.needs}
        self._feature_layers = task.feature_layers if "features" in self.needs else []
        inner = {name for method in self.methods for name in method.student_layers}
        self.student_layers = sorted({*self._feature_layers, *inner})
        self.teacher_layers = sorted({name for method in self.methods for name in method.teacher_layers})

        # Both heads vote at test time, so they are split only if each has something to learn from.
        wanted = self.objective is not None and self.objective.uses_distillation_head and self.label_weight > 0
        self._two_heads = wanted and hasattr(self.student, "set_distilled_training")
        if self._two_heads:
            self.student.set_distilled_training(True)  # type: ignore[operator]

    def auxiliary_modules(self) -> nn.Module:
        """All that is trained or checkpointed beside the student. These keys are part of a checkpoint."""
        modules = nn.ModuleDict({"extras": self.extras})
        if self.objective is not None:
            modules["objective"] = self.objective
        modules["transforms"] = self.transforms
        return modules

    @property
    def leaves_parameters_unused(self) -> bool:
        outputs_unused = not self.task.learns_from_outputs and "features" not in self.needs
        return outputs_unused or any(method.leaves_parameters_unused for method in self.methods)

    def forward(self, batch: Batch, teacher: TeacherOutput) -> StepOutput:
        context = self._context(batch, teacher)
        loss, parts = batch.mix_ratio.new_zeros(len(batch)), {}
        if self.label_weight:
            parts["labels"] = loss = self._label_loss(context.logits, batch)
        for weight, method in self._weighted:
            named = method.losses(context)
            if named:
                loss = loss + weight * sum(named.values())
            for name, values in named.items():
                parts[name if name == method.name else f"{method.name}.{name}"] = weight * values.detach()
        means = {name: values.detach().float().mean() for name, values in parts.items()}
        return StepOutput(loss.mean(), means, context.logits.detach())

    def _context(self, batch: Batch, teacher: TeacherOutput) -> StepContext:
        """Runs the student."""
        images = cpu_forward.normalized(self.normalize, batch.images)
        heads, seen = self._run(images)

        def by_view(rows: Tensor) -> Tensor:
            """The student sees a video's frames one by one, and their outputs are averaged."""
            return fronts.pooled(rows, len(batch)) if self._has_frames else rows

        def features(others: Tensor | None) -> Tensor:
            outputs, layers = (heads, seen) if others is None else self._run(others)
            return by_view(hooks.features(layers, self._feature_layers) if self._feature_layers else outputs[0])

        def loss_of_logits(logits: Tensor, others: Tensor | None) -> Tensor:
            """For further heads and widths. The main loss does not pass here, but through each method's `losses`."""
            logits = by_view(logits)
            loss = self._label_loss(logits, batch) if self.label_weight else batch.mix_ratio.new_zeros(len(batch))
            target = teacher if others is None else self._output_kind.as_teacher(by_view(others.float()))
            if target.logits is None:
                return loss
            if self.objective is None:
                return loss if others is None else loss + _soft_cross_entropy(logits.float(), target)
            with torch.autocast(images.device.type, enabled=False):
                taught = self.objective.loss(logits.float(), target, batch)
                return loss + self.teacher_weight * self.task.view_weights(batch, target) * taught

        return StepContext(
            batch=batch,
            student=self.student,
            images=images,
            twins=cpu_forward.normalized(self.normalize, batch.other_images[-1]) if "twins" in self.needs else None,
            logits=by_view(heads[0]),
            distillation_logits=by_view(heads[-1]),
            layers=seen,
            teacher=teacher,
            view_weights=self.task.view_weights(batch, teacher),
            features=features,
            loss_of_logits=loss_of_logits,
        )

    def _run(self, images: Tensor) -> tuple[tuple[Tensor, ...], hooks.Seen]:
        with hooks.watching(self.student, self.student_layers) as seen:
            outputs = self.forward_student(images)
        if not isinstance(outputs, tuple):
            return (outputs,), seen
        # Any other second output is one that only training has, such as Inception's.
        return outputs[: 2 if self._two_heads else 1], seen

    def _label_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            return self.label_weight * self.task.label_loss(logits.float(), batch)


def _soft_cross_entropy(logits: Tensor, target: TeacherOutput) -> Tensor:
    if target.log_odds is not None:
        each = nn.functional.binary_cross_entropy_with_logits(logits, target.log_odds.sigmoid(), reduction="none")
        return each.sum(1)
    assert target.log_probs is not None
    return nn.functional.cross_entropy(logits, target.log_probs.exp(), reduction="none")
