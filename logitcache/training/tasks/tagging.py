"""Any number of classes per image: binary cross-entropy with the mixed tags, scored by mean average precision."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from logitcache.config.training import LossConfig
from logitcache.models import hooks
from logitcache.models.model import Model
from logitcache.replay.batch import Batch
from logitcache.replay.train_data import TrainData
from logitcache.targets.kind import TeacherOutput
from logitcache.targets.topk_sigmoid import chosen, overlap
from logitcache.training.tasks import Task
from logitcache.training.tasks.classification import class_weights


class Tagging(Task):
    learns_from_outputs = True
    class_weights: Tensor
    in_data: Tensor  # the labels say nothing about a class of the teacher's that the data does not name

    def __init__(self, feature_layers: list[str], smoothing: float, weights: Tensor, in_data: Tensor) -> None:
        super().__init__()
        self.feature_layers = feature_layers
        self.smoothing = smoothing
        self.register_buffer("class_weights", weights, persistent=False)
        self.register_buffer("in_data", in_data, persistent=False)

    @classmethod
    def of(cls, model: Model, config: LossConfig, data: TrainData) -> Self | None:
        if not model.classes or not model.output.multi_label:
            return None
        samples, index = data.loader.samples, data.loader.label_index
        tags = samples.tags(index)[~data.excluded].ravel()
        weights = class_weights(config.class_weights, tags, index, len(model.classes))
        in_data = torch.from_numpy(np.isin(np.arange(len(model.classes)), samples.class_places(index)))
        return cls(hooks.classifiers(model.module), config.smoothing, weights, in_data)

    def label_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        def loss(labels: Tensor) -> Tensor:
            # Smoothing takes from the tags and spreads that over all classes, as it does for a single label.
            target = (labels > 0) * (1 - self.smoothing) + self.smoothing / labels.shape[1]
            each = nn.functional.binary_cross_entropy_with_logits(outputs, target, reduction="none")
            return (each * self.in_data * (labels >= 0)).sum(1) * self._weight(labels > 0)

        return torch.lerp(loss(batch.partner_labels), loss(batch.labels), batch.mix_ratio)

    def view_weights(self, batch: Batch, teacher: TeacherOutput) -> Tensor | float:
        """An image with no label has the teacher's tags."""
        if teacher.log_odds is None:
            return 1.0
        guessed = chosen(teacher.log_odds)

        def weight(labels: Tensor) -> Tensor:
            return self._weight(torch.where(labels >= 0, labels > 0, guessed))

        return torch.lerp(weight(batch.partner_labels), weight(batch.labels), batch.mix_ratio)

    def _weight(self, tags: Tensor) -> Tensor:
        """The mean weight of each image's tags, or 1 if it has none."""
        count = tags.sum(1)
        return torch.where(count > 0, (tags * self.class_weights).sum(1) / count.clamp(min=1), 1)

    def hits(self, outputs: Tensor, batch: Batch, teacher: TeacherOutput) -> dict[str, tuple[Tensor, Tensor]]:
        """Each figure is the tags that both sides have, out of those that either has."""
        labels, own = batch.main_labels, chosen(outputs)
        stated = (labels >= 0) & self.in_data
        hits = {"student_acc": overlap(own & stated, labels > 0)}
        if teacher.log_odds is not None:
            taught = chosen(teacher.log_odds)
            hits["teacher_acc"] = overlap(taught & stated, labels > 0)
            hits["agreement"] = overlap(own, taught)
        return hits
