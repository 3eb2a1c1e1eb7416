"""Compares a teacher that is rounded, resized or shown mirrored views with its plain self, on a few images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from logitcache.config.teacher import TeacherConfig
from logitcache.data.listing import Root
from logitcache.data.samples import Samples
from logitcache.errors import LogitcacheError
from logitcache.models import arithmetic
from logitcache.models.classes.matching import ClassPlan
from logitcache.models.model import Model
from logitcache.models.teachers.cache_teachers import Teachers
from logitcache.models.teachers.ensemble import Ensemble, examine
from logitcache.runtime.devices import Compute
from logitcache.stages.save.beats_chance import answers_on, logits_on
from logitcache.targets.kind import TeacherOutput

MOST_IMAGES = 64  # at most; a teacher that plainly keeps its answers is let go after the first few
FEWEST_IMAGES = 16
SURELY_KEPT, FAR_WORSE = 0.9, 0.75  # shares of the teacher's accuracy as it is
FEW_TAGS = 64  # up to here all are kept
FAINT = -2.0  # log-odds from which a tag is worth keeping


@dataclass(frozen=True)
class Trial:
    teachers: Teachers
    plan: ClassPlan
    config: TeacherConfig
    samples: Samples  # in order of their hashes, so the first are a random choice
    roots: tuple[Root, ...]

    def faithful(self, options: list[Compute], embeds: bool) -> Compute:
        chosen = np.arange(min(arithmetic.TRIAL_IMAGES, len(self.samples)))

        def answers(compute: Compute) -> TeacherOutput:
            teacher = self._ensemble(self.teachers.models, self.plan.projections, compute, embeds)
            return next(answers_on(teacher, self.samples, self.roots, chosen))

        return arithmetic.first_faithful(options, self.plan.output, answers)

    def teacher(self, compute: Compute) -> Ensemble:
        """For its classes alone."""
        return self._ensemble(self.teachers.models, self.plan.projections, compute)

    def minds_mirroring(self, compute: Compute) -> bool:
        """Whether left and right decide many of its answers."""
        if self.teachers.models[0].headless:
            return False
        teacher, chosen = self.teacher(compute), np.arange(min(MOST_IMAGES, len(self.samples)))
        answers = (logits_on(teacher, self.samples, self.roots, chosen, mirrored) for mirrored in (True, False))
        return self._kept_accuracy(np.full(len(chosen), -1), *answers)[1] < FAR_WORSE

    def room_for_tags(self, compute: Compute) -> int:
        """A `topk` that holds the tags of two mixed images, by the labels and by the teacher."""
        if len(self.plan.classes) <= FEW_TAGS:
            return len(self.plan.classes)
        chosen = np.arange(min(MOST_IMAGES, len(self.samples)))
        said = [
            int((part > FAINT).sum(1).max())
            for part in logits_on(self.teacher(compute), self.samples, self.roots, chosen)
        ]
        stated = 0 if self.samples.tag_sets is None else self.samples.tag_sets.shape[1]
        return 2 * max(*said, stated, 10)

    def require_size(self, labels: np.ndarray, compute: Compute) -> None:
        """Stops a teacher that is far worse than at its own size. `labels` has -1 for an image with none."""
        for model, projection in zip(self.teachers.models, self.plan.projections):
            if model.unresized and len(self.samples) >= FEWEST_IMAGES:
                if model.unresized.module is not model.module:
                    examine(model.unresized)
                both = [self._ensemble([each], [projection], compute) for each in (model, model.unresized)]
                chosen = np.argsort(labels < 0, kind="stable")[:MOST_IMAGES]
                answers = (logits_on(teacher, self.samples, self.roots, chosen) for teacher in both)
                count, kept = self._kept_accuracy(labels[chosen], *answers)
                if kept < FAR_WORSE:
                    given, own = ("x".join(map(str, each.size)) for each in (model, model.unresized))
                    raise LogitcacheError(
                        f"{model.name} is far worse at {given} than at its own {own}: on {count} images it keeps "
                        f"{kept:.0%} of its right answers. Give an --img-size nearer its own, or none; the student can "
                        "still be small. To save its outputs anyway: --set trust_teacher=true"
                    )

    def _kept_accuracy(
        self, labels: np.ndarray, changed: Iterator[np.ndarray], plain: Iterator[np.ndarray]
    ) -> tuple[int, float]:
        """An answer to an image with no label is as right as the plain teacher believes it to be."""
        count, right = 0, np.zeros(2)
        for other, own in zip(changed, plain):
            truth = self.plan.output.probabilities(torch.from_numpy(own)).numpy()
            stated = labels[count : count + len(own)]
            truth[stated >= 0] = stated[stated >= 0, None] == np.arange(truth.shape[1])
            right += [truth[np.arange(len(own)), logits.argmax(1)].sum() for logits in (other, own)]
            count += len(own)
            if right[0] >= SURELY_KEPT * right[1]:
                break
        # One more right answer on each side, so that a teacher which is rarely right is not judged by a lucky few.
        return count, float((right[0] + 1) / (right[1] + 1))

    def _ensemble(
        self, models: Sequence[Model], projections: Sequence[list[int] | None], compute: Compute, embeds: bool = False
    ) -> Ensemble:
        plan = self.plan
        return Ensemble(models, projections, len(plan.classes), embeds, self.config, compute, plan.output)
