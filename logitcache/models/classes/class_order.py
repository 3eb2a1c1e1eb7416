"""Tells from labelled images in which order a model's unnamed outputs stand for the classes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from logitcache.data.class_names import canonical
from logitcache.models.classes import matching
from logitcache.models.classes.matching import Outputs

NATURAL = "timm's order (2 before 10)"
BY_CHARACTER = "torchvision's order (10 before 2, Z before a)"
OWN = "the data set's own order"
DOUBT = 0.02  # how likely it may be that luck makes one known order beat another
LUCK = 1e-3  # the same for an order that is read off the predictions

Orders = dict[str, list[str]]  # by description: a class name for each output


def candidates(
    names: list[str], outputs: Outputs, own: Sequence[list[str] | None], map_file: Path | None, guess: str = "bold"
) -> Orders:
    """Returns the distinct orders that the outputs may have. There are none where names or a class map settle it."""
    if not names or not outputs.count:
        return {}
    found = matching.match(names, outputs, map_file, guess="never")
    if len(found) == len(names) or (found and guess != "bold"):
        return {}
    everything = names
    if len(names) != outputs.count and outputs.names is None:  # numbered classes of which some do not occur
        everything = [str(number) for number in range(outputs.count)]
    possible = [(NATURAL, everything), (BY_CHARACTER, sorted(everything)), *((OWN, order) for order in own if order)]
    if outputs.binary and len(names) == 2:
        possible = [(f"the order in which the logit says yes to '{order[1]}'", order) for order in (names, names[::-1])]
    orders: Orders = {}
    seen = []
    for description, order in possible:
        outputs_of = positions(names, order)
        agrees = all(found.get(name, [output]) == [output] for name, output in zip(names, outputs_of))
        if len(order) == outputs.count and -1 not in outputs_of and agrees and outputs_of not in seen:
            orders[description] = order
            seen.append(outputs_of)
    return orders


def positions(names: Sequence[str], order: Sequence[str]) -> list[int]:
    """Returns each name's output under this order, or -1."""
    output_of = {canonical(name): output for output, name in enumerate(order)}
    return [output_of.get(canonical(name), -1) for name in names]


@dataclass(frozen=True)
class Evidence:
    """A model's predictions for some labelled images."""

    names: list[str]
    labels: np.ndarray  # indices into `names`
    predictions: np.ndarray  # output numbers

    def hits(self, order: Sequence[str]) -> np.ndarray:
        return np.array(positions(self.names, order))[self.labels] == self.predictions

    def best(self, orders: Orders) -> str:
        return max(orders, key=lambda description: self.hits(orders[description]).sum())

    def beats(self, first: Sequence[str], second: Sequence[str]) -> bool:
        return _luck(self.hits(first), self.hits(second)) < DOUBT

    def is_clear(self, orders: Orders) -> bool:
        """Tells whether the best order beats each of the others."""
        best = self.best(orders)
        return all(self.beats(orders[best], order) for other, order in orders.items() if other != best)

    def confirms(self, order: Sequence[str]) -> bool:
        """Tells whether the model is right in this order, far more often than its guesses would be by luck."""
        hits, outputs = self.hits(order), np.array(positions(self.names, order))[self.labels]
        chance, count = float((outputs[:, None] == self.predictions).mean()), len(hits)
        luck = sum(math.comb(count, n) * chance**n * (1 - chance) ** (count - n) for n in range(hits.sum(), count + 1))
        halfway = (1 + chance) / 2  # a model below this must be surer, as guesses sometimes come near it
        return luck < (DOUBT if hits.mean() >= halfway else DOUBT / 20) and hits.mean() >= halfway - 0.25

    def misplaced(self, order: Sequence[str]) -> dict[str, int]:
        """Returns the classes that clearly belong to other outputs than this order gives them, with those outputs."""
        usual = {}
        for label in np.unique(self.labels).tolist():
            predictions = self.predictions[self.labels == label].tolist()
            output, count = Counter(predictions).most_common(1)[0]
            if count >= 3 and count > len(predictions) / 2:
                usual[label] = output
        # A weak model sends several classes to one output. One with another order gives each class its own.
        claims = Counter(usual.values())
        assigned = np.array(positions(self.names, order))
        moved = {label: out for label, out in usual.items() if out != assigned[label] and claims[out] == 1}
        assigned[list(moved)] = list(moved.values())
        hits = assigned[self.labels] == self.predictions
        if len(moved) < 2 or hits.mean() < 0.5 or _luck(hits, self.hits(order)) >= LUCK:
            return {}
        return {self.names[label]: output for label, output in moved.items()}


def _luck(first: np.ndarray, second: np.ndarray) -> float:
    """The sign test: returns how likely a lead as large as the first's is between two equally good orders."""
    wins = int((first & ~second).sum())
    games = int((first != second).sum())
    return sum(math.comb(games, count) for count in range(wins, games + 1)) / 2**games
