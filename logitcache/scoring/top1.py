"""Scores a classifier on whole images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logitcache import console, files
from logitcache.data.class_names import canonical
from logitcache.data.listing import Root
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError, some
from logitcache.models.model import Model
from logitcache.runtime.ranks import World
from logitcache.scoring.chance import Standing, by_recall
from logitcache.scoring.inputs import Pictures
from logitcache.scoring.outcomes import Choices, Outcomes


@dataclass(frozen=True)
class Scores:
    top1: float
    top5: float
    balanced: float
    loss: float
    recall: dict[str, float]


def image_hashes(samples: Samples) -> Tensor:
    return torch.from_numpy(samples.rows["hash"].astype(np.int64))


class Validation:
    neighbours: int | None = None  # how many vote, where there is no classifier
    multi_label = False

    def __init__(
        self,
        samples: Samples,
        roots: Sequence[Root],
        index: dict[str, int],
        model: Model,
        restrict: bool,
    ) -> None:
        """`index` gives the model's output for each canonical class name."""
        assert model.classes is not None
        if samples.is_tagged:
            raise ConfigError(
                f"The validation images are multi-label, and {model.name} picks one class. Give each of them one "
                "label, or set task=multilabel from the start."
            )
        labels = samples.labels(index)
        if not (labels >= 0).any():
            raise ConfigError(
                f"No validation image has one of the model's classes ({some(model.classes, 3)}); the data has "
                f"{some(samples.classes, 3) or 'no labels'}. Name the folders after the model's classes."
            )
        if (labels < 0).any():
            strangers = [name for name in samples.classes if canonical(name) not in index]
            what = f"the model has no class {some(strangers)}" if strangers else "they have no label"
            console.warn(f"{np.count_nonzero(labels < 0):,} validation image(s) are not scored: {what}.")
        self.samples, self.labels = samples.take(labels >= 0), torch.from_numpy(labels[labels >= 0])
        self.classes, self._pictures = model.classes, Pictures(self.samples, roots, model)
        self._others = torch.bincount(self.labels, minlength=len(self.classes)) == 0 if restrict else None
        self.predictions: list[tuple[int, int, float]] = []  # position, class and confidence, from this rank

    @property
    def expected(self) -> tuple[Pictures, Tensor]:
        """The inputs, and the right class for each."""
        return self._pictures, self.labels

    def digest(self) -> str:
        return files.checksum(self.samples.digest().encode() + self.labels.numpy().tobytes())

    def state_dict(self) -> dict[str, Any]:
        return {"validation_images": image_hashes(self.samples)}

    def standing(self, scores: dict[str, Any]) -> Standing:
        return by_recall(scores["balanced"] / 100, self.labels.unique(return_counts=True)[1].tolist())

    def outcomes(self, world: World) -> Outcomes:
        """What the last scoring predicted for each image. All ranks must call it."""
        rows = sorted(row for rows in world.gather(self.predictions) for row in rows)
        _, given, confidence = map(np.array, zip(*rows))
        return Choices(self.samples, self._pictures.roots, self.classes, self.labels.numpy(), given, confidence)

    def _classifier(
        self, network: Callable[[Tensor], Tensor], device: torch.device, world: World, batch_size: int
    ) -> Callable[[Tensor, range], Tensor]:
        """Gives logits from the network's outputs for some positions."""
        return lambda outputs, _: outputs.float()

    @torch.no_grad()
    def score(self, network: Callable[[Tensor], Tensor], device: torch.device, world: World, batch_size: int) -> Scores:
        """`network` takes uint8. Each image is scored once, by one rank."""
        classify, count = self._classifier(network, device, world, batch_size), len(self.classes)
        mine, rows = list[int](), [torch.zeros(0, 4, device=device)]
        # These go to the device once, since every copy from the host would wait for it.
        all_labels = self.labels.to(device)
        others = None if self._others is None else self._others.to(device)
        for part, outputs in self._pictures.share(network, world, batch_size, "validating", device):
            logits, labels = classify(outputs, part), all_labels[part.start : part.stop]
            if others is not None:
                logits = logits.masked_fill(others, -torch.inf)
            log_probs = logits.log_softmax(1)
            in_top5 = (log_probs.topk(min(5, count)).indices == labels[:, None]).any(1)
            loss = -log_probs.gather(1, labels[:, None])[:, 0]
            rows.append(torch.stack([logits.argmax(1), log_probs.amax(1).exp(), in_top5, loss], 1))
            mine += part
        predicted, confidence, top5, losses = torch.cat(rows).cpu().double().numpy().T
        truth = self.labels[mine].numpy()
        self.predictions = list(zip(mine, predicted.astype(int).tolist(), confidence.tolist()))
        *right, top5_sum, loss_sum = world.sum(
            [*np.bincount(truth[predicted == truth], minlength=count), top5.sum(), losses.sum()]
        )
        seen, total = np.bincount(self.labels.numpy(), minlength=count), len(self.labels)
        recall = {name: float(100 * hits / n) for name, hits, n in zip(self.classes, right, seen) if n}
        balanced = sum(recall.values()) / len(recall)
        return Scores(
            float(100 * sum(right) / total), float(100 * top5_sum / total), balanced, float(loss_sum / total), recall
        )
