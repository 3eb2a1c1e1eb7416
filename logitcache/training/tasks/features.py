"""A student with no head: extra objectives teach its features, and nearest neighbours score them."""

from typing import Self

from torch import Tensor

from logitcache.config.training import LossConfig, ValidationConfig
from logitcache.data.holdout import HeldOut
from logitcache.models.model import Model
from logitcache.replay.batch import Batch
from logitcache.replay.train_data import TrainData
from logitcache.scoring import scorers
from logitcache.scoring.top1 import Validation
from logitcache.targets.kind import TeacherOutput
from logitcache.training.tasks import Task


class Features(Task):
    learns_from_outputs = False

    def __init__(self) -> None:
        super().__init__()
        self.feature_layers = []

    @classmethod
    def of(cls, model: Model, config: LossConfig, data: TrainData) -> Self | None:
        return None if model.classes else cls()

    def label_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return batch.mix_ratio.new_zeros(len(batch))

    def view_weights(self, batch: Batch, teacher: TeacherOutput) -> Tensor | float:
        return 1.0

    def hits(self, outputs: Tensor, batch: Batch, teacher: TeacherOutput) -> dict[str, tuple[Tensor, Tensor]]:
        if teacher.log_probs is None:
            return {}
        labels = batch.main_labels
        return {"teacher_acc": (teacher.log_probs.argmax(1) == labels, labels >= 0)}

    def validation(self, held_out: HeldOut, model: Model, data: TrainData, config: ValidationConfig) -> Validation:
        samples = data.loader.samples
        voters = samples.take(~data.excluded) if data.excluded.any() else samples
        return scorers.by_neighbours(model, held_out, (voters, data.loader.roots), tagged=data.loader.tag_classes > 0)
