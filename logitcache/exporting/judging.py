"""Holds a file against its float model, on all the images that there are and class by class."""

import itertools
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from logitcache.config.runtime import RuntimeConfig
from logitcache.config.shipping import ExportConfig
from logitcache.errors import ConfigError, some
from logitcache.models import sigmoids
from logitcache.models.model import Model
from logitcache.models.output_kinds import Softmax
from logitcache.runtime.devices import Compute
from logitcache.scoring import forward, metrics
from logitcache.scoring.chance import at_most
from logitcache.scoring.image_finder import Images

FEWEST_IMAGES = 20
ENOUGH_LABELS = 200  # with fewer, the loss must also be within the limit on all the images, with no labels
JUDGED = 1024  # images, and as many again by turns of class
SEARCHED, PER_CLASS = 20_000, 40  # the float model sees up to so many images, until it has found each class so often
CLASS_LOSS = 10  # a class may lose this many times `max_loss` of its images
LUCK = 0.05
COLLAPSE = 0.25  # a fall in the mean probability of a class on its own images that no near-tie explains


@dataclass(frozen=True)
class Comparison:
    """A file beside its float model, in percent and points."""

    images: int
    loss: float
    top1: float | None = None
    float_top1: float | None = None
    agreement: float | None = None
    map: float | None = None
    float_map: float | None = None


@dataclass(frozen=True)
class Verdict:
    comparison: Comparison
    excess: float  # the points by which the worst loss passes its limit
    faults: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return ", and ".join(self.faults)


class Answers:
    """The float model's, for some images."""

    def __init__(self, model: Model, parts: list[Images], compute: Compute) -> None:
        self._compute = compute
        self.kind, self.other = model.output, model.notes.get("other")
        found = [self._on(model, part.first(JUDGED)) for part in parts]
        self.classes = [] if model.headless else model.classes or list(map(str, range(found[0].shape[1])))
        stated = sigmoids.thresholds(model, self.classes)
        self._thresholds = 0.5 if stated is None else stated
        for number, part in enumerate(parts):
            while (done := len(found[number])) < min(len(part), SEARCHED) and self._lacks_a_class(found[: number + 1]):
                more = part.samples.take(np.arange(done, min(len(part), SEARCHED, 2 * done)))
                found[number] = torch.cat([found[number], self._on(model, replace(part, samples=more))])
        self.parts, self.outputs = [part.first(len(own)) for part, own in zip(parts, found)], torch.cat(found)

    def _lacks_a_class(self, found: list[Tensor]) -> bool:
        return bool(self.classes) and int(self.given(torch.cat(found))[0].sum(0).min()) < PER_CLASS

    def _on(self, model: Model, part: Images) -> Tensor:
        return two_or_more(
            forward.outputs_on(model, part.samples, part.roots, RuntimeConfig(), self._compute, "judging")
        )

    def of(self, model: Model, chosen: np.ndarray) -> Tensor:
        """For the images at these sorted positions."""
        return torch.cat([self._on(model, part) for part in self.take(chosen)])

    def take(self, chosen: np.ndarray) -> list[Images]:
        starts = np.cumsum([0, *map(len, self.parts)])
        places = [chosen[(start <= chosen) & (chosen < end)] - start for start, end in itertools.pairwise(starts)]
        return [replace(part, samples=part.samples.take(own)) for part, own in zip(self.parts, places) if len(own)]

    def given(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """[N, C] each: which classes these outputs give, and their probabilities."""
        if self.kind.multi_label:
            return outputs.double().sigmoid() >= self._thresholds, outputs.sigmoid()
        return nn.functional.one_hot(outputs.argmax(1), outputs.shape[1]) > 0, outputs.softmax(1)

    def by_class(self) -> list[np.ndarray]:
        """The positions of the images that the model gives each class. Those with no class count as one more."""
        if not self.classes:
            return [np.arange(len(self.outputs))]
        given = self.given(self.outputs)[0].numpy()
        return [own for own in map(np.flatnonzero, [*given.T, ~given.any(1)]) if len(own)]


def two_or_more(outputs: Tensor) -> Tensor:
    """One logit means two classes."""
    return nn.functional.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs


def by_turns(by_class: list[np.ndarray], count: int, repeat: bool) -> np.ndarray:
    """The classes take turns to give a position. With `repeat`, one that has run out starts again."""
    turns = (own[n % len(own)] for n in range(max(map(len, by_class))) for own in by_class if repeat or n < len(own))
    return np.fromiter(itertools.islice(turns, count), np.int64)


class Judge:
    def __init__(
        self, model: Model, answers: Answers, held_out: Images | None, config: ExportConfig, compute: Compute
    ) -> None:
        self._answers, self._config, self._compute = answers, config, compute
        self._labelled = held_out if held_out and held_out.has_labels else None
        self._float = self._labelled and metrics.accuracy(model, self._labelled, config, compute, None)
        by_class = answers.by_class()
        # A random part estimates the loss, and the rest makes sure that each class is there.
        self._random = np.arange(min(JUDGED, len(answers.outputs)))
        self._chosen = np.union1d(self._random, by_turns(by_class, max(JUDGED, 10 * len(by_class)), repeat=False))

    def require_enough(self) -> None:
        answers, way_out = self._answers, "Give more images, which need no labels; or --set allow_unjudged=true"
        if len(answers.outputs) < FEWEST_IMAGES:
            raise ConfigError(
                f"int8 cannot be judged on {len(answers.outputs)} images, fewer than {FEWEST_IMAGES}. {way_out}"
            )
        found = answers.given(answers.outputs)[0].any(0).tolist() if answers.classes else []
        if lacking := [
            name for name, is_found in zip(answers.classes, found) if not is_found and name != answers.other
        ]:
            raise ConfigError(
                f"The model finds {some(lacking)} in none of the {len(answers.outputs):,} images, so int8 could lose "
                f"that unnoticed. {way_out}"
            )

    def __call__(self, file: Model) -> Verdict:
        limit, losses = self._config.max_loss, {}
        outputs, expected = self._answers.of(file, self._chosen), self._answers.outputs[self._chosen]
        own, theirs = outputs[self._random], expected[self._random]
        agreement = 100 * float((own.argmax(1) == theirs.argmax(1)).float().mean())
        estimate = file.output.estimated_loss(own, theirs)
        comparison = Comparison(len(own), estimate, agreement=agreement if isinstance(file.output, Softmax) else None)
        if not self._float or self._float.images < ENOUGH_LABELS:
            losses[f"the estimated loss is {estimate:.2f} points on {len(own):,} images"] = estimate - limit
        if self._labelled and self._float:
            old, now = self._float, metrics.accuracy(file, self._labelled, self._config, self._compute, None)
            comparison = Comparison(now.images, old.percent - now.percent, now.top1, old.top1, None, now.map, old.map)
            name = "top-1" if old.map is None else "mAP"
            fall = f"{name} falls from {old.percent:.2f} to {now.percent:.2f} on {now.images:,} images"
            losses[fall] = comparison.loss - max(limit, 100 / comparison.images)  # one image says nothing
        if self._answers.classes:
            losses |= self._by_class(outputs, expected)
        return Verdict(comparison, max(losses.values()), [fault for fault, over in losses.items() if over > 1e-9][:3])

    def _by_class(self, outputs: Tensor, expected: Tensor) -> dict[str, float]:
        """The classes that the file plainly finds less often than the float model does."""
        (now, chances), (before, float_chances) = self._answers.given(outputs), self._answers.given(expected)
        totals, lost, gained = (mask.sum(0).tolist() for mask in (before, before & ~now, now & ~before))
        falls = (((float_chances - chances) * before).sum(0) / before.sum(0).clamp(min=1)).tolist()
        losses = {}
        for name, total, gone, new, fall in zip(self._answers.classes, totals, lost, gained, falls):
            is_lucky = gone <= new or at_most(new, gone + new, 0.5) >= LUCK / len(totals)
            if gone and (fall > COLLAPSE or not is_lucky):
                share = 100 * (gone if fall > COLLAPSE else gone - new) / total
                losses[f"it loses {gone:,} of the {total:,} images of {name}"] = (
                    share / CLASS_LOSS - self._config.max_loss
                )
        return losses
