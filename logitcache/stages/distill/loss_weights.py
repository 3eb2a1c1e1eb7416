"""How much the labels and the stored embeddings count, where the user has not said."""

from typing import Any

import numpy as np

from logitcache import console
from logitcache.config.commands import DistillConfig
from logitcache.config.recipe import RandAugment
from logitcache.replay import choices
from logitcache.replay.pairing import Views
from logitcache.replay.train_data import TrainData

VIEWS_TRIED = 32768
FEWEST_VIEWS = 20
OWN_SHARE = 0.8  # of a plain view, against its partner
CROP_SHARE = 0.5  # of the image that a plain view shows
# A student learns the teacher's mistakes as well as its right answers, so labels count the more, the more it makes.
EVEN_ERROR = 10  # percent, at which they count as much as the teacher. Their weight goes with its square.
MAX_LABEL_WEIGHT = 16.0
EMBEDDING_WEIGHT, FRESH_EMBEDDING_WEIGHT = 8.0, 2.0  # a student from scratch is slow to learn classes beside them


def matches_embeddings_unasked(config: DistillConfig) -> bool:
    """Not with a transform, which may change the width of the student's features."""
    return "extra_objectives" not in config.model_fields_set and not config.transforms and bool(config.teacher_weight)


def choose(config: DistillConfig, stored: TrainData, has_embeddings: bool, pretrained: bool) -> dict[str, Any]:
    """The keys to set, for a run that learns from a teacher's logits."""
    chosen: dict[str, Any] = {}
    can_compare = not config.live and not stored.loader.tag_classes and stored.has_labels
    if can_compare and "label_weight" not in config.model_fields_set:
        count, top1 = _top1_on_plain_views(stored)
        weight = round(min(MAX_LABEL_WEIGHT, ((100 - top1) / EVEN_ERROR) ** 2), 1)
        if weight and count >= FEWEST_VIEWS:
            console.say(f"The teacher gives the label of {top1:.0f}% of {count:,} views, so label_weight={weight:g}.")
            chosen["label_weight"] = weight
    if has_embeddings and matches_embeddings_unasked(config):
        weight = EMBEDDING_WEIGHT if pretrained else FRESH_EMBEDDING_WEIGHT
        chosen["extra_objectives"] = {"embeddings": {"weight": weight, "loss": "centred", "optional": True}}
    return chosen


def _top1_on_plain_views(data: TrainData) -> tuple[int, float]:
    """How many of the first views are close to a labelled image as it is, and the teacher's accuracy on those."""
    loader = data.loader
    rows = np.arange(min(len(loader.samples), VIEWS_TRIED))
    views = Views.join([Views.of(epoch, rows) for epoch in data.epochs[: VIEWS_TRIED // len(rows)]])
    views = views[data.usable(views)]
    mixed = loader.mixed(views)
    facts, shapes = loader.facts(views, mixed), loader.shapes(mixed.own.positions)
    chosen = choices.choose(loader.recipe, mixed.own.seeds, shapes[:, 0], shapes[:, 1], loader.aspect)
    plain = (mixed.mixes.ratio >= OWN_SHARE) & (chosen.crops[:, 2:].prod(1) >= CROP_SHARE * shapes.prod(1))
    if loader.recipe.aa:  # its operations come last
        plain &= (chosen.operations[:, -RandAugment.parse(loader.recipe.aa).layers :] < 0).all(1)
    right = (facts["indices"][:, 0] == facts["labels"])[plain & (facts["labels"] >= 0)]
    return len(right), float(100 * right.sum() / max(len(right), 1))
