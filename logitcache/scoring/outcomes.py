"""What a model said about each image, beside what was expected: the label, or else the teacher's answer."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from logitcache.data.listing import Root
from logitcache.data.samples import Samples
from logitcache.data.tags import cell_writer

CONFUSIONS = 10  # in a result

Places = np.ndarray | Tensor  # a class for each image
Table = tuple[list[str], list[tuple[str | float, ...]]]


@dataclass(frozen=True)
class Confusion:
    label: str
    prediction: str
    images: int


class Counts(NamedTuple):
    """Images by class."""

    right: np.ndarray
    expected: np.ndarray
    given: np.ndarray


class Mistake(NamedTuple):
    position: int
    expected: tuple[int, ...]
    about: int  # the class that was wrongly given, or the tag that was missed
    is_missed: bool
    confidence: float


def confused_pairs(expected: Places, given: Places) -> list[tuple[tuple[int, int], int]]:
    """Each pair of different classes with its number of images, the commonest first."""
    return Counter(sorted((a, b) for a, b in zip(expected.tolist(), given.tolist()) if a != b)).most_common()


def commonest_confusions(expected: Places, given: Places, names: Sequence[str]) -> list[Confusion]:
    return [Confusion(names[a], names[b], count) for (a, b), count in confused_pairs(expected, given)[:CONFUSIONS]]


@dataclass(frozen=True)
class Outcomes(ABC):
    samples: Samples
    roots: Sequence[Root]
    classes: Sequence[str]
    expected: np.ndarray
    given: np.ndarray
    probabilities: np.ndarray  # in the shape of `given`

    def precision(self) -> dict[str, float]:
        """In percent, for each class that the model has given to some image."""
        right, _, given = self.counts()
        return {name: float(100 * hits / count) for name, hits, count in zip(self.classes, right, given) if count}

    def false_accepts(self, other: str | None) -> float | None:
        """The percent of the catch-all's images that were given another class. None if it has none."""
        if other not in self.classes:
            return None
        right, expected, _ = (each[self.classes.index(other)] for each in self.counts())
        return float(100 * (1 - right / expected)) if expected else None

    @abstractmethod
    def agreeing(self) -> tuple[int, int]:
        """How much of the two sides' answers is the same, and out of how much."""

    @abstractmethod
    def counts(self) -> Counts: ...

    @abstractmethod
    def confusions(self) -> list[Confusion]: ...

    @abstractmethod
    def answers(self) -> tuple[np.ndarray, np.ndarray]:
        """For each class or tag that the model has given: its probability, and whether it was expected."""

    @abstractmethod
    def mistakes(self) -> Iterator[Mistake]:
        """At most one for each image, the most confident first."""

    @abstractmethod
    def table(self, reference: str) -> Table:
        """A header, and a row for each image. `reference` is the title of what was expected."""


class Choices(Outcomes):
    """The arrays have one class for each image."""

    def agreeing(self) -> tuple[int, int]:
        return int((self.expected == self.given).sum()), len(self.given)

    def counts(self) -> Counts:
        each = (self.given[self.expected == self.given], self.expected, self.given)
        return Counts(*(np.bincount(places, minlength=len(self.classes)) for places in each))

    def confusions(self) -> list[Confusion]:
        return commonest_confusions(self.expected, self.given, self.classes)

    def answers(self) -> tuple[np.ndarray, np.ndarray]:
        return self.probabilities, self.expected == self.given

    def mistakes(self) -> Iterator[Mistake]:
        wrong = np.flatnonzero(self.expected != self.given)
        for n in wrong[np.argsort(-self.probabilities[wrong], kind="stable")].tolist():
            yield Mistake(n, (int(self.expected[n]),), int(self.given[n]), False, float(self.probabilities[n]))

    def table(self, reference: str) -> Table:
        expected, given = ([self.classes[place] for place in each.tolist()] for each in (self.expected, self.given))
        rows = zip(self.samples.keys, expected, given, self.probabilities.tolist())
        return ["path", reference, "prediction", "confidence"], sorted(rows)


@dataclass(frozen=True)
class Taggings(Outcomes):
    """The arrays are [images, tags]."""

    judged: np.ndarray  # a mask of the tags; the labels say nothing about the others

    def agreeing(self) -> tuple[int, int]:
        right, expected, given = (int(each.sum()) for each in self.counts())
        return right, expected + given - right

    def counts(self) -> Counts:
        return Counts(*(each.sum(0) * self.judged for each in (self.expected & self.given, self.expected, self.given)))

    def confusions(self) -> list[Confusion]:
        """No tag is given in place of another."""
        return []

    def answers(self) -> tuple[np.ndarray, np.ndarray]:
        given = self.given & self.judged
        return self.probabilities[given], self.expected[given]

    def mistakes(self) -> Iterator[Mistake]:
        wrong = (self.expected != self.given) & self.judged
        confidence = np.where(wrong, np.where(self.given, self.probabilities, 1 - self.probabilities), -1)
        for n in np.argsort(-confidence.max(1), kind="stable")[: wrong.any(1).sum()].tolist():
            worst, expected = int(confidence[n].argmax()), tuple(np.flatnonzero(self.expected[n]).tolist())
            yield Mistake(n, expected, worst, worst in expected, float(confidence[n, worst]))

    def table(self, reference: str) -> Table:
        cell = cell_writer(self.classes)

        def text(row: np.ndarray) -> str:
            return cell([self.classes[place] for place in np.flatnonzero(row).tolist()])

        rows = zip(self.samples.keys, map(text, self.expected), map(text, self.given))
        return ["path", reference, "prediction"], sorted(rows)
