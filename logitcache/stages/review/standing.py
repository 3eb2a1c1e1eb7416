"""How the photos stand at one moment: their classes, the page's lists of them, and the head's accuracy."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from logitcache.data.class_names import canonical
from logitcache.data.tables.label_file import REVIEWED, UNUSABLE, Mark
from logitcache.report.mistakes.intervals import wilson
from logitcache.stages.review import choosing
from logitcache.training import logistic

GUESSES = 3


@dataclass(frozen=True)
class Sorting:
    """What one head says about all the photos."""

    names: list[str]
    guesses: np.ndarray  # [N, GUESSES]: places in `names`
    chances: np.ndarray
    queue: list[int]

    @functools.cached_property
    def classes(self) -> np.ndarray:
        """Each photo's, by name; empty while the head knows none."""
        return np.where(self.chances[:, 0] > 0, np.array(self.names or [""], object)[self.guesses[:, 0]], "")


@dataclass(frozen=True)
class Tuning:
    """What cross-validation has found."""

    penalty: float = logistic.UNTESTED_PENALTY
    temperature: float = 1.0
    answers: dict[int, tuple[str, float]] = field(default_factory=dict)  # by a head that had not seen the photo's label


@dataclass(frozen=True)
class Standing:
    sorting: Sorting
    tuning: Tuning
    marks: Mapping[int, Mark]
    first: np.ndarray  # each photo's class before any label
    moved_at: np.ndarray  # the version at which its class last changed

    def listed(self, view: str) -> Any:
        """The photos of one of the page's lists, in order."""
        sorting, marks, answers = self.sorting, self.marks, self.tuning.answers
        if view == "queue":
            return [photo for photo in sorting.queue if photo not in marks]
        if view in ("labelled", "unusable"):
            return [photo for photo, mark in reversed(list(marks.items())) if bool(mark.label) == (view == "labelled")]
        if view == "doubts":
            open_ = (photo for photo in answers if photo in marks and marks[photo].note not in (REVIEWED, UNUSABLE))
            doubted = [photo for photo in open_ if canonical(answers[photo][0]) != canonical(marks[photo].label)]
            return sorted(doubted, key=lambda photo: -answers[photo][1])
        is_marked = mask_of(marks, len(self.first))
        if view == "changed":
            changed = np.flatnonzero((sorting.classes != self.first) & (self.first != "") & ~is_marked)
            return changed[np.argsort(-self.moved_at[changed], kind="stable")]
        own = np.flatnonzero(self.classes() == view.removeprefix("class:"))
        return own[np.argsort(sorting.chances[own, 0] + is_marked[own], kind="stable")]

    def about(self, photo: int, view: str) -> dict[str, Any]:
        names, places, chances = self.sorting.names, self.sorting.guesses[photo], self.sorting.chances[photo]
        guesses = [(names[place], chance) for place, chance in zip(places, chances.tolist()) if chance]
        if view == "doubts" and (doubt := self.tuning.answers.get(photo)):
            guesses = [doubt]
        was = self.first[photo] if guesses and self.first[photo] != guesses[0][0] else ""
        return {**self.marks.get(photo, Mark(""))._asdict(), "guesses": guesses, "was": was}

    def classes(self) -> np.ndarray:
        """Each photo's label, or else the head's class."""
        classes, spelt = self.sorting.classes.copy(), {canonical(name): name for name in self.sorting.names}
        names = {label: spelt.get(canonical(label), label) for label in {mark.label for mark in self.marks.values()}}
        classes[list(self.marks)] = [names[mark.label] for mark in self.marks.values()]
        return classes

    def estimate(self) -> dict[str, float] | None:
        """Of the head's accuracy on all the photos."""
        answers, marks = self.tuning.answers, self.marks
        drawn = choosing.fair_sample(mask_of(marks, len(self.first))).tolist()
        if not (sample := [photo for photo in drawn if photo in answers and marks[photo].label]):
            return None
        hits = sum(canonical(answers[photo][0]) == canonical(marks[photo].label) for photo in sample)
        return dict(zip(("low", "high"), wilson(hits, len(sample))), hits=hits, photos=len(sample))


def mask_of(marks: Mapping[int, Mark], photos: int) -> np.ndarray:
    mask = np.zeros(photos, bool)
    mask[list(marks)] = True
    return mask
