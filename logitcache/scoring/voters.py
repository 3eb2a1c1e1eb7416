"""The labelled images that vote where a model has no classifier, and how their votes are counted."""

import numpy as np
import torch
from torch import Tensor, nn

from logitcache.config.commands import EvalConfig, PredictConfig
from logitcache.data import discovery
from logitcache.data.class_names import canonical
from logitcache.data.holdout import HeldOut
from logitcache.data.index import index
from logitcache.data.samples import Samples, several_hot
from logitcache.models.model import Model

NEIGHBOURS = 20
TEMPERATURE = 0.07  # a vote weighs exp(cosine / this)
MAX_VOTERS = 50_000  # the first by content hash, which is a random choice
FLOOR = 1e-4  # keeps the loss finite where the label got no vote


def other_images(config: EvalConfig | PredictConfig, model: Model, is_split: bool) -> HeldOut | None:
    """The reference images, or else the training part of split data."""
    own = config.reference is None
    if own and not is_split:
        return None
    found = discovery.find(config.data if own else config.reference, config, quiet=own)
    listings = discovery.with_pixel_range(found.listings, config.pixel_range or model.notes.get("pixel_range"))
    return index(listings, config, hears=model.hears).samples, discovery.roots_of(listings)


def labelled(samples: Samples) -> Samples:
    return samples.take(np.flatnonzero(samples.rows["label"] >= 0)[:MAX_VOTERS])


def class_index(voters: Samples) -> dict[str, int]:
    return {canonical(name): place for place, name in enumerate(voters.classes)}


class Vote:
    """The `count` voters nearest to an image vote for their classes, unless `barred` [B, voters] marks them."""

    def __init__(self, voters: Samples, features: Tensor, count: int) -> None:
        self._features = nn.functional.normalize(features.float(), dim=1)
        self._labels = torch.from_numpy(self._labels_of(voters)).to(features.device)
        self._classes = len(voters.classes)
        self._count = count

    def probabilities(self, features: Tensor, barred: Tensor) -> Tensor:
        """[B, classes], for the images that have these features."""
        return nn.functional.normalize(self._votes(features, barred, 0), p=1, dim=1)

    def logits(self, features: Tensor, barred: Tensor) -> Tensor:
        return self._votes(features, barred, FLOOR).log()

    def _labels_of(self, voters: Samples) -> np.ndarray:
        return voters.labels(class_index(voters))

    def _votes(self, features: Tensor, barred: Tensor, floor: float) -> Tensor:
        weights, labels = self._nearest(features, barred)
        return weights.new_full((len(features), self._classes), floor).scatter_add_(1, labels, weights)

    def _nearest(self, features: Tensor, barred: Tensor) -> tuple[Tensor, Tensor]:
        """Their weights, of which the first is 1, and their labels."""
        with torch.autocast(features.device.type, enabled=False):
            cosines = nn.functional.normalize(features.float(), dim=1) @ self._features.T
        nearest, places = cosines.masked_fill(barred.to(cosines.device), -torch.inf).topk(self._count)
        return ((nearest - nearest[:, :1]) / TEMPERATURE).exp().nan_to_num(0), self._labels[places]


class TagVote(Vote):
    """Each tag gets its share of the voters' weight."""

    def probabilities(self, features: Tensor, barred: Tensor) -> Tensor:
        weights, tags = self._nearest(features, barred)
        return (nn.functional.normalize(weights, p=1, dim=1)[..., None] * tags).sum(1)

    def logits(self, features: Tensor, barred: Tensor) -> Tensor:
        return self.probabilities(features, barred).logit(eps=FLOOR)

    def _labels_of(self, voters: Samples) -> np.ndarray:
        return several_hot(voters.tags(class_index(voters)), len(voters.classes))
