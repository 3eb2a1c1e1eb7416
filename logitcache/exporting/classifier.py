"""An image classifier in the form that apps take: pixels with the channels last, to probabilities with names."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from logitcache.models.model import Model
from logitcache.models.output_kinds import REGRESSION
from logitcache.models.teachers import ensemble

EPSILON = torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Classifier:
    """How `predict` reads a model's logits."""

    classes: list[str]
    multi_label: bool

    @staticmethod
    def of(model: Model) -> "Classifier | None":
        if model.clip or model.headless or model.output == REGRESSION:
            return None
        model = replace(model)  # `examine` gives one with a lone logit two classes
        names = ensemble.examine(model)[0].named()
        return Classifier(names, model.output.multi_label)


class ForApps(nn.Module):
    """Its argument and its keys name the file's input and outputs. MediaPipe applies no softmax of its own."""

    tilt: Tensor | None

    def __init__(self, network: nn.Module, classifier: Classifier, int8: bool) -> None:
        super().__init__()
        self.network = network
        self.multi_label = classifier.multi_label
        # Int8 logits often tie. `predict` takes the first class, and MediaPipe any, so later ones lose a little.
        self.register_buffer("tilt", 1 - EPSILON * torch.arange(len(classifier.classes)) if int8 else None)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        logits = self.network(images.permute(0, 3, 1, 2))
        scores = nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
        scores = scores.sigmoid() if self.multi_label else scores.softmax(1)
        return {"probabilities": scores if self.tilt is None else scores * self.tilt, "logits": logits}
