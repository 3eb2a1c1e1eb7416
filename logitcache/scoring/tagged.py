"""Scores a multi-label model on whole images, by mean average precision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logitcache import console, files
from logitcache.data.class_names import canonical
from logitcache.data.listing import Root
from logitcache.data.samples import Samples, several_hot
from logitcache.errors import ConfigError, some
from logitcache.models import sigmoids
from logitcache.models.model import Model
from logitcache.runtime.ranks import World
from logitcache.scoring import average_precision
from logitcache.scoring.chance import Standing
from logitcache.scoring.inputs import Pictures
from logitcache.scoring.outcomes import Outcomes, Taggings
from logitcache.scoring.top1 import Scores, Validation

MAX_LOG_ODDS = 30  # of a threshold, which is stored as a probability


@dataclass(frozen=True)
class TagScores(Scores):
    """`top1` and `top5` count any of an image's tags as right. `recall` and `f1` are at the thresholds."""

    map: float
    f1: float
    average_precision: dict[str, float]
    thresholds: dict[str, float]


class TagValidation(Validation):
    multi_label = True

    def __init__(
        self, samples: Samples, roots: Sequence[Root], index: dict[str, int], model: Model, restrict: bool
    ) -> None:
        """The model's own thresholds are used if it has any. Otherwise each scoring chooses them."""
        assert model.classes is not None
        labelled = samples.labelled(index)
        self.samples = samples.take(labelled)
        self.classes = model.classes
        self.truth = several_hot(self.samples.tags(index), len(self.classes)) > 0
        if not self.truth.any():
            raise ConfigError(
                f"No validation image has one of the model's classes ({some(model.classes, 3)}); the data has "
                f"{some(samples.classes, 3) or 'no labels'}. Name the tags after the model's classes."
            )
        if not labelled.all():
            console.warn(
                f"{np.count_nonzero(~labelled):,} validation image(s) are not scored: they have no known label."
            )
        if strangers := [name for name in samples.classes if canonical(name) not in index]:
            console.warn(f"The model has no class {some(strangers)}, so those tags are not scored.")
        self.stated_thresholds = sigmoids.thresholds(model, self.classes)
        self._restrict = restrict
        self._pictures = Pictures(self.samples, roots, model)
        self._predicted, self._logits = np.zeros_like(self.truth), torch.zeros(0)

    def digest(self) -> str:
        return files.checksum(self.samples.digest().encode() + np.packbits(self.truth).tobytes())

    def standing(self, scores: dict[str, Any]) -> Standing:
        """A random order's average precision is about the tag's share of the images."""
        return Standing("mAP", scores["map"] / 100, float(self.truth[:, self.truth.any(0)].mean()), len(self.truth))

    @torch.no_grad()
    def score(
        self, network: Callable[[Tensor], Tensor], device: torch.device, world: World, batch_size: int
    ) -> TagScores:
        """Only the classes that some image has are scored."""
        classify = self._classifier(network, device, world, batch_size)
        mine = [torch.zeros(0, len(self.classes), device=device)]
        mine += [
            classify(outputs, part)
            for part, outputs in self._pictures.share(network, world, batch_size, "validating", device)
        ]
        logits = torch.cat(world.gather(torch.cat(mine).cpu()))
        truth, present = torch.from_numpy(self.truth), torch.from_numpy(self.truth.any(0))
        precisions = average_precision.by_class(logits.numpy(), self.truth)
        thresholds = self._thresholds(logits, list(precisions))
        predicted = logits.double().sigmoid() >= thresholds
        self._predicted, self._logits = predicted.numpy(), logits

        right, positives = (predicted & truth).sum(0), truth.sum(0)
        recall = {self.classes[place]: float(100 * right[place] / positives[place]) for place in precisions}
        ranked = logits.masked_fill(~present, -torch.inf) if self._restrict else logits
        in_top5 = truth.gather(1, ranked.topk(min(5, len(self.classes))).indices)[truth.any(1)].double()
        losses = nn.functional.binary_cross_entropy_with_logits(logits, truth.float(), reduction="none")
        return TagScores(
            top1=float(100 * in_top5[:, 0].mean()),
            top5=float(100 * in_top5.amax(1).mean()),
            balanced=sum(recall.values()) / len(recall),
            loss=float(losses[:, present].sum(1).mean()),
            recall=recall,
            map=sum(precisions.values()) / len(precisions),
            f1=float((200 * right / (predicted.sum(0) + positives))[present].mean()),
            average_precision={self.classes[place]: value for place, value in precisions.items()},
            thresholds=dict(zip(self.classes, thresholds.tolist())),
        )

    def outcomes(self, world: World) -> Outcomes:
        answers = self.truth, self._predicted, self._logits.sigmoid().numpy()
        return Taggings(self.samples, self._pictures.roots, self.classes, *answers, judged=self.truth.sum(0) > 0)

    def _thresholds(self, logits: Tensor, present: list[int]) -> Tensor:
        """As probabilities. A class that no image has gets 0.5."""
        if self.stated_thresholds is not None:
            return self.stated_thresholds
        chosen = torch.zeros(len(self.classes), dtype=torch.float64)
        for place in present:
            chosen[place] = average_precision.best_threshold(logits[:, place].double().numpy(), self.truth[:, place])
        return chosen.clamp(max=MAX_LOG_ODDS).sigmoid()
