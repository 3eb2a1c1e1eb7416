"""How a student learns from labels. A task owns the label loss and the metrics, and each is one file here."""

from abc import ABC, abstractmethod
from typing import Self

from torch import Tensor, nn

from logitcache import plugins
from logitcache.config.training import LossConfig, ValidationConfig
from logitcache.data.holdout import HeldOut
from logitcache.models.model import Model
from logitcache.replay.batch import Batch
from logitcache.replay.train_data import TrainData
from logitcache.scoring import scorers
from logitcache.scoring.top1 import Validation
from logitcache.targets.kind import TeacherOutput


class Task(nn.Module, ABC):
    feature_layers: list[str]
    """The layers whose input is the student's pooled features. Empty if its outputs are those features."""
    learns_from_outputs: bool
    """Whether labels and logits reach the student's outputs. If not, only extra objectives teach it."""

    @classmethod
    @abstractmethod
    def of(cls, model: Model, config: LossConfig, data: TrainData) -> Self | None:
        """None if this is not the model's task."""

    @abstractmethod
    def label_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The loss of each view [B]."""

    @abstractmethod
    def view_weights(self, batch: Batch, teacher: TeacherOutput) -> Tensor | float:
        """How much each view counts in the teacher's loss."""

    @abstractmethod
    def hits(self, outputs: Tensor, batch: Batch, teacher: TeacherOutput) -> dict[str, tuple[Tensor, Tensor]]:
        """For each percentage in the log, two masks or counts [B]: what scores in each view, and out of how much."""

    def validation(self, held_out: HeldOut, model: Model, data: TrainData, config: ValidationConfig) -> Validation:
        """What scores the model on labelled images."""
        return scorers.by_class_names(model, held_out, config.restrict_classes, data.loader.label_index)


def task_of(model: Model, config: LossConfig, data: TrainData) -> Task:
    return next(task for kind in plugins.discover(__name__, Task).values() if (task := kind.of(model, config, data)))
