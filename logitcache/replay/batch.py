"""A batch of views with all that is known about them."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from logitcache.errors import ConfigError
from logitcache.replay.pairing import Views
from logitcache.targets import Targets
from logitcache.targets.embeddings import Embeddings
from logitcache.targets.topk_softmax import TopKSoftmax, soften


@dataclass
class Batch:
    images: Tensor
    """uint8 [B, 3, H, W], RGB, augmented and mixed, in channels-last memory."""
    samples: Tensor
    """int64 [B]: positions in `Cache.keys`."""
    labels: Tensor
    """int64 [B]: places in `Cache.classes`; -1 for an unlabelled image."""
    partners: Tensor
    """int64 [B]: positions of the images mixed in; a view's own if it is unmixed."""
    partner_labels: Tensor
    """int64 [B]."""
    mix_ratio: Tensor
    """float32 [B]: the share of the view's own image."""
    # The rest is internal.
    other_images: list[Tensor]
    records: dict[str, Tensor]
    views: Views
    targets: Targets | None

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def main_labels(self) -> Tensor:
        """Of the image that shows more."""
        return torch.where(self.mix_ratio >= 0.5, self.labels, self.partner_labels)

    def soft_targets(self, temperature: float = 1.0, tail: str = "shaped") -> Tensor:
        """float32 [B, C], on the batch's device. `tail` is "shaped" or "flat"."""
        if tail not in ("shaped", "flat"):
            raise ValueError(f"tail is 'shaped' or 'flat', not {tail!r}.")
        if not (kind := self.targets and self.targets.find(TopKSoftmax)):
            raise ConfigError("This cache holds no logits. Use batch.embeddings(), or dataset(embeddings=True).")
        return soften(kind.log_probs(self.records, tail == "shaped"), temperature).exp()

    def embeddings(self) -> Tensor:
        """float32 [B, D], on the batch's device."""
        if not (kind := self.targets and self.targets.find(Embeddings)):
            raise ConfigError("This cache holds no embeddings. Make one with `logitcache save -c embeddings`.")
        return kind.values(self.records)

    def to(self, device: str | torch.device, non_blocking: bool = False) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def part(self, chosen: slice) -> "Batch":
        return replace(self.map(lambda tensor: tensor[chosen]), views=self.views[chosen])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        values: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(self)}
        values.update({name: change(value) for name, value in values.items() if isinstance(value, Tensor)})
        values["other_images"] = [change(spec) for spec in self.other_images]
        values["records"] = {name: change(column) for name, column in self.records.items()}
        return Batch(**values)
