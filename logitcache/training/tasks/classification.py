"""One class per image: cross-entropy with the mixed labels, scored by top-1."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from logitcache.config.training import LossConfig
from logitcache.data.class_names import canonical
from logitcache.errors import ConfigError
from logitcache.models import hooks
from logitcache.models.model import Model
from logitcache.replay.batch import Batch
from logitcache.replay.train_data import TrainData
from logitcache.targets.kind import TeacherOutput
from logitcache.training.tasks import Task


class Classification(Task):
    learns_from_outputs = True
    class_weights: Tensor

    def __init__(self, feature_layers: list[str], smoothing: float, weights: Tensor) -> None:
        super().__init__()
        self.feature_layers = feature_layers
        self.smoothing = smoothing
        self.register_buffer("class_weights", weights, persistent=False)

    @classmethod
    def of(cls, model: Model, config: LossConfig, data: TrainData) -> Self | None:
        if not model.classes or model.output.multi_label:
            return None
        weights = class_weights(config.class_weights, data.labels(), data.loader.label_index, len(model.classes))
        return cls(hooks.classifiers(model.module), config.smoothing, weights)

    def label_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        def loss(labels: Tensor) -> Tensor:
            each = nn.functional.cross_entropy(
                outputs, labels, reduction="none", ignore_index=-1, label_smoothing=self.smoothing
            )
            return each * self.class_weights[labels]

        return torch.lerp(loss(batch.partner_labels), loss(batch.labels), batch.mix_ratio)

    def view_weights(self, batch: Batch, teacher: TeacherOutput) -> Tensor | float:
        """An image with no label counts as the teacher's top class."""
        if teacher.log_probs is None:
            return 1.0
        guessed = teacher.log_probs.argmax(1)

        def weight(labels: Tensor) -> Tensor:
            return self.class_weights[torch.where(labels >= 0, labels, guessed)]

        return torch.lerp(weight(batch.partner_labels), weight(batch.labels), batch.mix_ratio)

    def hits(self, outputs: Tensor, batch: Batch, teacher: TeacherOutput) -> dict[str, tuple[Tensor, Tensor]]:
        labels, chosen = batch.main_labels, outputs.argmax(1)
        labelled = labels >= 0
        hits = {"student_acc": (chosen == labels, labelled)}
        if teacher.log_probs is not None:
            taught = teacher.log_probs.argmax(1)
            hits["teacher_acc"] = (taught == labels, labelled)
            hits["agreement"] = (chosen == taught, torch.ones_like(labelled))
        return hits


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
