"""Scores features with no classifier: the nearest labelled images vote."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from logitcache import console
from logitcache.data.listing import Root
from logitcache.data.names import canonical
from logitcache.data.samples import Samples, several_hot
from logitcache.errors import ConfigError
from logitcache.models.model import Model
from logitcache.runtime.ranks import World
from logitcache.scoring.inputs import Pictures
from logitcache.scoring.tagged import TagValidation
from logitcache.scoring.top1 import Validation, image_hashes

NEIGHBOURS = 20
TEMPERATURE = 0.07  # a vote weighs exp(cosine / this)
MAX_VOTERS = 50_000  # the first by content hash, which is a random choice


def labels_of(voters: Samples, multi_label: bool) -> Tensor:
    """Each voter's place in its own classes, or its several-hot tags."""
    index = {canonical(name): place for place, name in enumerate(voters.classes)}
    return torch.from_numpy(
        several_hot(voters.tags(index), len(voters.classes)) if multi_label else voters.labels(index)
    )


def votes(cosines: Tensor, labels: Tensor, count: int, classes: int, floor: float = 0.0) -> Tensor:
    """[B, classes], from the `count` nearest voters. The nearest weighs 1, and one with a cosine of -inf nothing.

    Several-hot labels give each tag's share of the voters' weight.
    """
    nearest, places = cosines.topk(count)
    weights = ((nearest - nearest[:, :1]) / TEMPERATURE).exp().nan_to_num(0)
    if labels.ndim == 2:
        return (nn.functional.normalize(weights, p=1, dim=1)[..., None] * labels[places]).sum(1)
    return weights.new_full((len(cosines), classes), floor).scatter_add_(1, labels[places], weights)


class Neighbours(Validation):
    neighbours: int

    def __init__(
        self,
        samples: Samples,
        roots: Sequence[Root],
        voters: Samples,
        voter_roots: Sequence[Root],
        model: Model,
        count: int,
    ) -> None:
        """Where no voter has a label, the scored images vote on each other. No image ever votes on itself."""
        if own := not (voters.rows["label"] >= 0).any() or voters is samples:
            voters, voter_roots = samples, roots
        if voters.is_tagged and not self.multi_label:
            raise ConfigError("The images that vote are multi-label, and the scored ones are not. Set task=multilabel.")
        labelled = np.flatnonzero(voters.rows["label"] >= 0)
        if len(labelled) < 2:
            raise ConfigError("Nearest neighbours need two labelled images or more. Put the images in class folders.")
        voters = voters.take(labelled[:MAX_VOTERS])
        index = {canonical(name): place for place, name in enumerate(voters.classes)}
        super().__init__(samples, roots, index, replace(model, classes=voters.classes, notes={}), restrict=False)
        self._voters, self.neighbours = Pictures(voters, voter_roots, model), min(count, len(voters))
        others = "of the scored images themselves" if own else "other images"
        console.say(f"Scoring features by a vote of the {self.neighbours} nearest among {len(voters):,} {others}.")

    def _classifier(
        self, network: Callable[[Tensor], Tensor], device: torch.device, world: World, batch_size: int
    ) -> Callable[[Tensor, range], Tensor]:
        def features(images: Tensor) -> Tensor:
            return nn.functional.normalize(network(images).float(), dim=1)

        mine = [features(images).cpu() for _, images in self._voters.share(world, batch_size, "embedding", device)]
        bank = torch.cat([part for parts in world.gather(mine) for part in parts]).to(device)
        labels = labels_of(self._voters.samples, self.multi_label).to(device)
        voters, scored = image_hashes(self._voters.samples).to(device), image_hashes(self.samples).to(device)

        def classify(images: Tensor, part: range) -> Tensor:
            queries = features(images)
            with torch.autocast(device.type, enabled=False):
                cosines = (queries @ bank.T).masked_fill(scored[part.start : part.stop, None] == voters, -torch.inf)
            # The floor keeps the loss finite where the label got no vote.
            counted = votes(cosines, labels, self.neighbours, len(self.classes), floor=1e-4)
            return counted.logit(eps=1e-4) if self.multi_label else counted.log()

        return classify


class TagNeighbours(Neighbours, TagValidation):
    """The neighbours vote on each tag apart."""
