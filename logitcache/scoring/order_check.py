"""Runs a model with unnamed outputs on labelled images, to find out which output stands for which class."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from logitcache import console
from logitcache.data.class_names import canonical
from logitcache.data.listing import Listing, Root
from logitcache.data.samples import Samples
from logitcache.errors import LogitcacheError, some
from logitcache.models import students
from logitcache.models.classes import class_map, class_order, matching
from logitcache.models.classes.class_order import Evidence, Orders
from logitcache.models.classes.matching import Outputs
from logitcache.models.model import Model
from logitcache.replay import draws
from logitcache.scoring.inputs import Pictures

BATCH = 16
USUAL_IMAGES = 128  # enough where the result is clear
MOST_IMAGES = 512
_REMEDY = "State the order with --class-map FILE, with one row of 'class,output number' for each class."


def by_turns(labels: np.ndarray) -> np.ndarray:
    """Returns the positions of the labelled samples, shuffled, with the classes taking turns."""
    labelled = np.flatnonzero(labels >= 0)
    by_class = labelled[np.lexsort((draws.hashed(labelled), labels[labelled]))]
    turns = np.arange(len(by_class)) - np.searchsorted(labels[by_class], labels[by_class])
    return by_class[np.lexsort((draws.hashed(by_class), turns))]


@dataclass(frozen=True)
class LabelledImages:
    samples: Samples
    roots: Sequence[Root]
    names: list[str]
    labels: np.ndarray  # indices into `names`, or -1
    device: torch.device

    @classmethod
    def of(cls, samples: Samples, roots: Sequence[Root], names: list[str], device: torch.device) -> "LabelledImages":
        labels = samples.labels({canonical(name): label for label, name in enumerate(names)})
        return cls(samples, roots, names, labels, device)

    def evidence(self, model: Model, orders: Orders) -> Evidence:
        """Predicts until one order is clearly right, or the images run out."""
        chosen = by_turns(self.labels)
        # Half of the images come from the classes about which the orders disagree, however few those are.
        disputed = np.ptp([class_order.positions(self.names, order) for order in orders.values()], axis=0) > 0
        first = chosen[disputed[self.labels[chosen]]][: USUAL_IMAGES // 2]
        chosen = np.concatenate([first, chosen[~np.isin(chosen, first)]])[:MOST_IMAGES]
        parts = [chosen[start : start + BATCH].tolist() for start in range(0, len(chosen), BATCH)]
        model.module.to(self.device)
        predictions: list[int] = []
        evidence = Evidence(self.names, self.labels[:0], np.zeros(0, int))
        for logits in Pictures(self.samples, self.roots, model).outputs(model.try_on, parts, BATCH):
            predictions += logits.argmax(1).tolist()
            evidence = Evidence(self.names, self.labels[chosen[: len(predictions)]], np.array(predictions))
            right = evidence.hits(orders[evidence.best(orders)]).mean()
            if len(predictions) >= USUAL_IMAGES and right > 0.9 and evidence.is_clear(orders):
                break
        return evidence


def resolve_order(
    model: Model, outputs: Outputs, orders: Orders, images: LabelledImages, trusted: bool = False
) -> Outputs:
    """Returns the outputs with the one of `orders` that the labels prove, or stops. `trusted` makes that a warning."""
    if not orders:
        return outputs
    evidence = images.evidence(model, orders)
    count = len(evidence.labels)
    best = evidence.best(orders)
    scores = "; ".join(f"{evidence.hits(order).sum()} in {description}" for description, order in orders.items())
    problem = None
    by_number = orders[best] == [str(output) for output in range(outputs.count)]
    is_renamed = bool(outputs.names) and not by_number
    if moved := evidence.misplaced(orders[best]):
        examples = some([f"'{name}' is output {output}" for name, output in moved.items()])
        problem = f"{model.name} has its classes in another order than {best}: by the labels, {examples}."
    elif is_renamed and not (count and evidence.confirms(orders[best])):
        problem = (
            f"The names {some(images.names, 3)} are not those of {model.name} ({some(outputs.named(), 3)}), and the "
            f"labels do not confirm that they stand for them in order. Of {count} images it gets right: {scores}."
        )
    elif not evidence.is_clear(orders):
        best = next(iter(orders))
        if len(images.names) == outputs.count or best != class_order.NATURAL:  # else numbers are output numbers
            problem = (
                f"{model.name} does not name the data's classes, and the labels do not tell their order. "
                f"Of {count} images it gets right: {scores}."
            )
    elif len(orders) > 1 or is_renamed:
        console.say(f"The outputs of {model.name} are in {best}. Of {count} images it gets right: {scores}.")
    if problem and not trusted:
        raise LogitcacheError(f"{problem} {_REMEDY}")
    if problem:
        console.warn(f"{problem} Taking {best}. {_REMEDY}")
    return replace(outputs, order=orders[best])


def label_index(
    model: Model,
    outputs: Outputs,
    samples: Samples,
    listings: Sequence[Listing],
    map_file: Path | None,
    device: torch.device,
) -> dict[str, int]:
    """Returns the model's output for each canonical class name of the samples, for scoring it."""
    class_map.tell_unused(map_file, samples.classes)
    aliases = model.notes.get("aliases")
    if map_file or not aliases:
        own = [listing.class_order for listing in listings]
        orders = class_order.candidates(samples.classes, outputs, own, map_file, "careful")
        images = LabelledImages.of(samples, [listing.root for listing in listings], samples.classes, device)
        outputs = resolve_order(model, outputs, orders, images)
    index = matching.label_index(samples.classes, outputs, map_file, aliases)
    if not map_file:
        matching.refuse_misspelt(samples.classes, outputs, index)
    strangers = [name for name in samples.classes if canonical(name) not in index]
    if strangers and (other := model.notes.get("other")):
        console.say(f"The model has no class {some(strangers)}, so the right answer for those images is '{other}'.")
        index |= dict.fromkeys(map(canonical, strangers), outputs.named().index(other))
    return index


def align_head(
    student: Model, samples: Samples, roots: Sequence[Root], index: dict[str, int], device: torch.device
) -> None:
    """Sorts the rows of a student's pretrained, unnamed classifier into the order of its classes."""
    if not student.unnamed_head or not student.classes:
        return
    names = student.classes
    orders = class_order.candidates(names, Outputs(student.name, len(names), None), [], None)
    evidence = LabelledImages(samples, roots, names, samples.labels(index), device).evidence(student, orders)
    best = evidence.best(orders) if evidence.is_clear(orders) else class_order.NATURAL
    rows = class_order.positions(names, orders[best])
    if moved := evidence.misplaced(orders[best]):
        best = "the order that the labels show"
        for name, output in moved.items():
            mine, other = names.index(name), rows.index(output)
            rows[mine], rows[other] = output, rows[mine]
    elif not evidence.is_clear(orders):
        console.warn(
            f"The labels do not tell the order of the classes in {student.name}. Its classifier must relearn it."
        )
    if rows != sorted(rows):
        console.say(f"The classifier of {student.name} has its classes in {best}, and is sorted to fit the data.")
        students.reorder_head(student.module, rows)
