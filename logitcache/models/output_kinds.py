"""What a model's outputs mean: one softmax, a sigmoid for each class, or features."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from logitcache.targets.kind import TeacherOutput
from logitcache.targets.topk_sigmoid import chosen, mean_log_odds, overlap, two_outcome_kl
from logitcache.targets.topk_softmax import soften


@dataclass(frozen=True)
class OutputKind(ABC):
    name: ClassVar[str]  # of an exported file's output
    task: ClassVar[str] = "single"  # as the settings and the manifest spell it
    metric: ClassVar[str] = "top1"  # the score that ranks such models
    multi_label: ClassVar[bool] = False

    @abstractmethod
    def read_as(self, kind: "ClassScores") -> "OutputKind":
        """The same outputs, once the data or the user has settled how logits are read."""

    @abstractmethod
    def as_teacher(self, outputs: Tensor) -> TeacherOutput:
        """What these outputs of a student would say as a teacher's."""

    @abstractmethod
    def estimated_loss(self, outputs: Tensor, expected: Tensor) -> float:
        """The points of accuracy that `outputs` lose, if the `expected` ones are the truth."""

    @abstractmethod
    def describe(self, classes: int) -> str: ...


class Features(OutputKind):
    name = "embeddings"

    def read_as(self, kind: "ClassScores") -> OutputKind:
        return self

    def as_teacher(self, outputs: Tensor) -> TeacherOutput:
        return TeacherOutput(embeddings=outputs)

    def estimated_loss(self, outputs: Tensor, expected: Tensor) -> float:
        return 100 * float(1 - nn.functional.cosine_similarity(outputs, expected).mean())

    def describe(self, classes: int) -> str:
        return "features; scored by nearest neighbours"


class Projection:
    """From a teacher's outputs to a cache's classes. `labels` has each output's class, or -1."""

    def __init__(self, labels: list[int], classes: int, device: torch.device) -> None:
        every = torch.tensor(labels, device=device)
        self._kept = torch.nonzero(every >= 0)[:, 0]
        self._labels = every[self._kept]
        self._classes = classes

    def largest(self, logits: Tensor) -> Tensor:
        """For each class, the largest of the outputs that stand for it."""
        peak = logits.new_full((len(logits), self._classes), -torch.inf)
        peak.scatter_reduce_(1, self._labels.expand(len(logits), -1), logits[:, self._kept], "amax")
        return peak + 0 * logits[:, :1]  # which keeps a NaN, as amax need not

    def log_sum(self, logits: Tensor) -> Tensor:
        """For each class, the logsumexp of those outputs."""
        peak, labels = self.largest(logits), self._labels.expand(len(logits), -1)
        total = torch.zeros_like(peak).scatter_add_(1, labels, (logits[:, self._kept] - peak.gather(1, labels)).exp())
        return peak + total.log()


class ClassScores(OutputKind):
    """A logit for each class. A teacher's are the `logits` of its `TeacherOutput`."""

    name = "logits"
    agreement_text: ClassVar[str]  # takes a percentage, and goes on with the images

    def read_as(self, kind: "ClassScores") -> OutputKind:
        return self if self.task == kind.task else kind

    def as_teacher(self, outputs: Tensor) -> TeacherOutput:
        return self.teacher_output(self.normalized(outputs))

    @abstractmethod
    def normalized(self, logits: Tensor) -> Tensor:
        """As a teacher gives them."""

    @abstractmethod
    def teacher_output(self, normalized: Tensor | None, embeddings: Tensor | None = None) -> TeacherOutput: ...

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def project(self, logits: Tensor, projection: Projection) -> Tensor: ...

    @abstractmethod
    def mean(self, teachers: Tensor) -> Tensor:
        """From [teachers, B, C] to the logits of their mean probabilities."""

    @abstractmethod
    def divergence(self, teacher: Tensor, rebuilt: Tensor) -> Tensor:
        """Each class's part [B, C] of the KL divergence, between a teacher's finite logits and their stored form."""

    @abstractmethod
    def answers(self, logits: Tensor) -> Tensor:
        """The top class [B], or the tags as bool [B, C]."""

    @abstractmethod
    def renumbered(self, answers: Tensor, places: Tensor, classes: int) -> Tensor:
        """The answers among other classes. `places` has each class's number there, or -1."""

    @abstractmethod
    def agreeing(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """For each pair of answers: how much of them is the same, and out of how much."""

    @abstractmethod
    def chance_agreement(self, answers: Tensor) -> float:
        """The share that agrees if these answers are given to the wrong images."""


class Softmax(ClassScores):
    """One class for each image. It is how the logits of a model that states nothing are read."""

    agreement_text = "it gives the teacher's top class for {:.2f}% of"

    def normalized(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)

    def teacher_output(self, normalized: Tensor | None, embeddings: Tensor | None = None) -> TeacherOutput:
        return TeacherOutput(log_probs=normalized, embeddings=embeddings)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def project(self, logits: Tensor, projection: Projection) -> Tensor:
        """Outputs that stand for one class add their probabilities."""
        return projection.log_sum(logits)

    def mean(self, teachers: Tensor) -> Tensor:
        return teachers.logsumexp(0) - math.log(len(teachers))

    def divergence(self, teacher: Tensor, rebuilt: Tensor) -> Tensor:
        return teacher.exp() * (teacher - soften(rebuilt, 1))

    def answers(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def renumbered(self, answers: Tensor, places: Tensor, classes: int) -> Tensor:
        return places[answers]

    def agreeing(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return first == second, torch.ones_like(first, dtype=torch.bool)

    def chance_agreement(self, answers: Tensor) -> float:
        return float((answers.unique(return_counts=True)[1] / len(answers)).square().sum())

    def estimated_loss(self, outputs: Tensor, expected: Tensor) -> float:
        """A swap of two classes that were nearly tied costs next to nothing."""
        chances = expected.softmax(1)
        return 100 * float((chances.amax(1) - chances.gather(1, outputs.argmax(1, keepdim=True))[:, 0]).mean())

    def describe(self, classes: int) -> str:
        return f"{classes:,} classes"


class Sigmoids(ClassScores):
    """Each class stands alone, so a softmax over them means nothing."""

    task = "multilabel"
    metric = "map"
    multi_label = True
    agreement_text = "it shares {:.2f}% of its tags with the teacher on"

    def normalized(self, logits: Tensor) -> Tensor:
        return logits

    def teacher_output(self, normalized: Tensor | None, embeddings: Tensor | None = None) -> TeacherOutput:
        return TeacherOutput(log_odds=normalized, embeddings=embeddings)

    def probabilities(self, logits: Tensor) -> Tensor:
        """In float32, a sure class and its threshold could both round to 1."""
        return logits.double().sigmoid()

    def project(self, logits: Tensor, projection: Projection) -> Tensor:
        return projection.largest(logits)

    def mean(self, teachers: Tensor) -> Tensor:
        return mean_log_odds(teachers, 0)

    def divergence(self, teacher: Tensor, rebuilt: Tensor) -> Tensor:
        return two_outcome_kl(teacher, rebuilt)

    def answers(self, logits: Tensor) -> Tensor:
        return chosen(logits)

    def renumbered(self, answers: Tensor, places: Tensor, classes: int) -> Tensor:
        tags = torch.zeros(len(answers), classes, dtype=torch.bool)
        tags[:, places[places >= 0]] = answers[:, places >= 0]
        return tags

    def agreeing(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return overlap(first, second)

    def chance_agreement(self, answers: Tensor) -> float:
        shares = answers.double().mean(0)
        return float(shares.square().sum() / (2 * shares - shares.square()).sum().clamp(min=1e-9))

    def estimated_loss(self, outputs: Tensor, expected: Tensor) -> float:
        chances, swapped = expected.sigmoid(), (outputs > 0) != (expected > 0)
        return 100 * float(((2 * chances - 1).abs() * swapped).sum() / chances.sum())

    def describe(self, classes: int) -> str:
        return f"{classes:,} logits, one for each tag's own sigmoid"


class TrainedSoftmax(Softmax):
    """The model is known to have been trained with one, so the sigmoids of its logits are no probabilities."""


class Regression(Sigmoids):
    """The model states that its outputs are measurements. They pass for logits only if the user says so."""


FEATURES, SOFTMAX, SIGMOIDS = Features(), Softmax(), Sigmoids()
TRAINED_SOFTMAX, REGRESSION = TrainedSoftmax(), Regression()


def of_labels(multi_label: bool) -> ClassScores:
    return SIGMOIDS if multi_label else SOFTMAX
