"""A batch of views with all that is known about them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from logitcache.errors import ConfigError
from logitcache.replay.pairing import Views
from logitcache.targets import Targets, topk_sigmoid
from logitcache.targets.embeddings import Embeddings
from logitcache.targets.topk_softmax import TopKSoftmax, soften


@dataclass
class Batch:
    images: Tensor
    """uint8 [B, 3, H, W], RGB, augmented and mixed, in channels-last memory. Of clips: `video`, or else `audio`."""
    samples: Tensor
    """int64 [B]: positions in `Cache.keys`."""
    labels: Tensor
    """int64 [B]: places in `Cache.classes`; -1 for an unlabelled image.

    In a multi-label cache, int8 [B, C] of 0 and 1; the row of an unlabelled image is all -1.
    """
    partners: Tensor
    """int64 [B]: positions of the images mixed in; a view's own if it is unmixed."""
    partner_labels: Tensor
    """The same for the images mixed in."""
    mix_ratio: Tensor
    """float32 [B]: the share of the view's own image."""
    # The rest is internal.
    other_images: list[Tensor]
    records: dict[str, Tensor]
    views: Views
    targets: Targets | None

    @classmethod
    def of(cls, images: list[Tensor], facts: dict[str, Tensor], views: Views, targets: Targets | None) -> "Batch":
        """`images` has a tensor for each view spec, and `facts` are laid out as by `ViewLoader.facts`."""
        records = dict(facts)
        own = {name: records.pop(name) for name in ("samples", "labels", "partners", "partner_labels", "mix_ratio")}
        return cls(images[0], **own, other_images=images[1:], records=records, views=views, targets=targets)

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def audio(self) -> Tensor | None:
        """float32 [B, samples], mono, augmented and mixed. Silent for a video with no sound, and None for images."""
        return next((views for views in (self.images, *self.other_images) if views.ndim == 2), None)

    @property
    def video(self) -> Tensor | None:
        """uint8 [B, frames, 3, H, W], RGB, from the same interval as `audio`. None for images and sounds."""
        return next((views for views in (self.images, *self.other_images) if views.ndim == 5), None)

    @property
    def main_labels(self) -> Tensor:
        """Of the image that shows more."""
        own = self.mix_ratio >= 0.5
        return torch.where(own if self.labels.ndim == 1 else own[:, None], self.labels, self.partner_labels)

    def soft_targets(self, temperature: float = 1.0, tail: str = "shaped") -> Tensor:
        """float32 [B, C], on the batch's device. `tail` is "shaped" or "flat".

        A multi-label cache gives sigmoids, whose tail is always flat.
        """
        if tail not in ("shaped", "flat"):
            raise ValueError(f"tail is 'shaped' or 'flat', not {tail!r}.")
        if sigmoids := self.targets and self.targets.find(topk_sigmoid.TopKSigmoid):
            return topk_sigmoid.soften(sigmoids.log_odds(self.records), temperature).sigmoid()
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

    def split(self, sizes: Iterable[int]) -> list["Batch"]:
        sizes = list(sizes)
        ends = list(itertools.accumulate(sizes))
        parts = zip(*(tensor.split(sizes) for tensor in self.tensors()))
        return [
            replace(self.with_tensors(tensors), views=self.views[end - size : end])
            for tensors, size, end in zip(parts, sizes, ends)
        ]

    def tensors(self) -> list[Tensor]:
        own = [self.images, self.samples, self.labels, self.partners, self.partner_labels, self.mix_ratio]
        return [*own, *self.other_images, *self.records.values()]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Batch":
        """The same batch with other tensors, in the order of `tensors()`."""
        images, samples, labels, partners, partner_labels, mix_ratio, *rest = tensors
        others = len(self.other_images)
        records = dict(zip(self.records, rest[others:]))
        return Batch(
            images,
            samples,
            labels,
            partners,
            partner_labels,
            mix_ratio,
            rest[:others],
            records,
            self.views,
            self.targets,
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return self.with_tensors([change(tensor) for tensor in self.tensors()])


def from_arrays(pixels: list[np.ndarray], facts: dict[str, np.ndarray], views: Views, targets: Targets | None) -> Batch:
    """In the same memory, with the axes as torch orders them."""
    images = [torch.from_numpy(each).movedim(-1, -3 if each.dtype == np.uint8 else -1) for each in pixels]
    return Batch.of(images, {name: torch.from_numpy(values) for name, values in facts.items()}, views, targets)


def copied(batch: Batch, pinned: bool) -> Batch:
    """The batch in memory of its own, since the workers' buffer is about to be used again."""
    if pinned:
        return batch.map(lambda tensor: torch.empty_like(tensor, pin_memory=True).copy_(tensor))
    # numpy copies on this thread; torch would wake its pool, which then spins on the workers' cores.
    return batch.map(lambda tensor: torch.from_numpy(tensor.numpy().copy("K")))
