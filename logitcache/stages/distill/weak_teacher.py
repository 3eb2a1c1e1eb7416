"""Says when the labels know more than the teacher, so that a student should not follow the teacher alone."""

import numpy as np

from logitcache import console
from logitcache.config.recipe import RandAugment
from logitcache.replay import choices
from logitcache.replay.pairing import Views
from logitcache.training.sampler import TrainData

VIEWS_TRIED = 32768
FEWEST_VIEWS = 20
OWN_SHARE = 0.8  # of a plain view, against its partner
CROP_SHARE = 0.5  # of the image that a plain view shows
# A student can learn its training labels almost perfectly, and learns the teacher's mistakes on them just as well.
WEAK_TOP1 = 85


def advise(data: TrainData) -> None:
    if data.loader.tag_classes:  # no figure of mAP is weak for all data
        return
    labelled = (data.labels() >= 0).mean()
    if labelled < 0.5:  # most of what there is to learn comes from the teacher anyway
        return
    count, top1 = _top1_on_plain_views(data)
    if count >= FEWEST_VIEWS and top1 < WEAK_TOP1:
        console.warn(
            f"The teacher is weak: it gives the label of only {top1:.0f}% of {count:,} barely augmented views, and "
            "this student follows it alone, so labels alone may do better. Add the labels with --set label_weight=1, "
            "or make a better teacher with `logitcache train -c small-folder` or `-c probe`."
        )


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
    return len(right), 100 * right.sum() / max(len(right), 1)
