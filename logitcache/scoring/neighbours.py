"""Scores features with no classifier: the nearest labelled images vote."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from logitcache import console
from logitcache.data import copies
from logitcache.data.listing import Root
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError
from logitcache.models.model import Model
from logitcache.runtime.ranks import World
from logitcache.scoring.inputs import Pictures
from logitcache.scoring.tagged import TagValidation
from logitcache.scoring.top1 import Validation
from logitcache.scoring.voters import TagVote, Vote, class_index, labelled


class Neighbours(Validation):
    neighbours: int
    vote = Vote

    def __init__(
        self,
        samples: Samples,
        roots: Sequence[Root],
        voters: Samples,
        voter_roots: Sequence[Root],
        model: Model,
        count: int,
    ) -> None:
        """Where no voter has a label, the scored images vote on each other. None votes on itself or a near copy."""
        if own := not (voters.rows["label"] >= 0).any() or voters is samples:
            voters, voter_roots = samples, roots
        if voters.is_tagged and not self.multi_label:
            raise ConfigError("The images that vote are multi-label, and the scored ones are not. Set task=multilabel.")
        voters = labelled(voters)
        if len(voters) < 2:
            raise ConfigError("Nearest neighbours need two labelled images or more. Put the images in class folders.")
        super().__init__(
            samples, roots, class_index(voters), replace(model, classes=voters.classes, notes={}), restrict=False
        )
        self._voters, self.neighbours = Pictures(voters, voter_roots, model), min(count, len(voters))
        self._looks, self._nearness = copies.Looks.of(voters, voter_roots), copies.LIKELY if own else copies.CERTAIN
        comparable = len(self._looks.usual) and copies.can_compare(self.samples)
        self._signatures = copies.signatures(self.samples, roots) if comparable else None
        others = "of the scored images themselves" if own else "other images"
        console.say(f"Scoring features by a vote of the {self.neighbours} nearest among {len(voters):,} {others}.")

    def _classifier(
        self, network: Callable[[Tensor], Tensor], device: torch.device, world: World, batch_size: int
    ) -> Callable[[Tensor, range], Tensor]:
        mine = [outputs.cpu() for _, outputs in self._voters.share(network, world, batch_size, "embedding", device)]
        features = torch.cat([part for parts in world.gather(mine) for part in parts]).to(device)
        vote = self.vote(self._voters.samples, features, self.neighbours)
        return lambda outputs, part: vote.logits(outputs, self._copies_of(slice(part.start, part.stop)))

    def _copies_of(self, part: slice) -> Tensor:
        """[B, voters]: which of the voters show the same as these scored images."""
        found = self.samples.rows["hash"][part, None] == self._voters.samples.rows["hash"]
        if self._signatures is not None:
            found |= np.concatenate(list(self._looks.near(self._signatures[part], self._nearness)))
        return torch.from_numpy(found)


class TagNeighbours(Neighbours, TagValidation):
    """The neighbours vote on each tag apart."""

    vote = TagVote
