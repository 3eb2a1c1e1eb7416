"""Chooses what scores a model on labelled images."""

from logitcache.data.holdout import HeldOut
from logitcache.models.classes import matching
from logitcache.models.model import Model
from logitcache.scoring.neighbours import Neighbours, TagNeighbours
from logitcache.scoring.tagged import TagValidation
from logitcache.scoring.top1 import Validation
from logitcache.scoring.voters import NEIGHBOURS


def by_head(model: Model, images: HeldOut, index: dict[str, int], restrict: bool = False) -> Validation:
    """`index` gives the model's output for each canonical class name."""
    scorer = TagValidation if model.output.multi_label else Validation
    return scorer(*images, index, model, restrict)


def by_class_names(model: Model, images: HeldOut, restrict: bool, aliases: dict[str, int] | None = None) -> Validation:
    """For a head that was trained here, and so names its classes."""
    assert model.classes
    outputs = matching.Outputs(model.name, len(model.classes), model.classes)
    return by_head(model, images, matching.label_index(images[0].classes, outputs, aliases=aliases), restrict)


def by_neighbours(
    model: Model, images: HeldOut, voters: HeldOut, count: int | None = None, tagged: bool = False
) -> Validation:
    """For a headless model. With `tagged`, the labels are tags even if each of the images has just one."""
    scorer = TagNeighbours if tagged or images[0].is_tagged else Neighbours
    return scorer(*images, *voters, model, count or NEIGHBOURS)
