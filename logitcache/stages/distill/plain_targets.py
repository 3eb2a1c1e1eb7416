"""Targets for freshly drawn views, from a cache that holds the teacher's answer for each whole image."""

import numpy as np
import torch
from torch import Tensor

from logitcache.replay.batch import Batch
from logitcache.replay.view_loader import ViewLoader
from logitcache.targets.kind import TeacherOutput
from logitcache.targets.store import TargetStore
from logitcache.targets.topk_softmax import IMPOSSIBLE, soften


class PlainTargets:
    """A mild crop shows what its image shows. A mixed view gets its two images' answers, mixed as their pixels are."""

    def __init__(self, store: TargetStore, loader: ViewLoader, epoch: int, tail: str, device: torch.device) -> None:
        views = loader.pairing.views_of(epoch, np.arange(len(loader.samples)))
        self.lacking = ~loader.stored(views)
        """A mask of the samples that `save --skip-changed` left out."""
        read = store.read_with_gaps if store.has_gaps else store.read
        columns = read(views.epochs, views.rows, loader.pairing.draw(views).seeds)
        self._records = {name: torch.from_numpy(values).to(device) for name, values in columns.items()}
        self._targets, self._tail, self._device = store.targets, tail, device

    def of_samples(self, positions: Tensor) -> TeacherOutput:
        records = {name: values[positions.to(self._device)] for name, values in self._records.items()}
        return self._targets.decode(records, self._tail)

    def of_views(self, batch: Batch, temperature: float) -> TeacherOutput:
        """Probabilities are mixed at the temperature at which the student is to match them."""
        own, other = self.of_samples(batch.samples), self.of_samples(batch.partners)
        share = batch.mix_ratio[:, None]

        def mixed(first: Tensor, second: Tensor) -> Tensor:
            """Of logarithms."""
            return torch.logaddexp(first + share.log(), second + (1 - share).log())

        if own.embeddings is not None and other.embeddings is not None:
            own = own._replace(embeddings=torch.lerp(other.embeddings, own.embeddings, share))
        if own.log_probs is not None and other.log_probs is not None:
            soft = mixed(soften(own.log_probs, temperature), soften(other.log_probs, temperature))
            hard = (temperature * soft).masked_fill(soft <= IMPOSSIBLE / 2, IMPOSSIBLE)
            return own._replace(log_probs=soften(hard, 1))
        if own.log_odds is not None and other.log_odds is not None:
            both = torch.stack([own.log_odds, other.log_odds]).clamp(min=IMPOSSIBLE) / temperature
            yes, no = (mixed(*torch.nn.functional.logsigmoid(sign * both)) for sign in (1, -1))
            return own._replace(log_odds=temperature * (yes - no))
        return own
