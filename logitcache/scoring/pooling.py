"""From a model's outputs for clips to one row for each file, however the clips fall into batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from logitcache.models.model import Model
from logitcache.scoring import clip_inputs

Network = Callable[[Tensor], Tensor]


class Pooled(NamedTuple):
    """float32 [files, outputs] on the CPU."""

    means: Tensor
    peaks: Tensor

    def for_model(self, model: Model) -> Tensor:
        return self.peaks if clip_inputs.takes_peaks(model) else self.means


def by_file(batches: Iterable[Tensor], counts: Iterable[Sequence[int]]) -> Iterator[Pooled]:
    """`counts` has each file's number of clips, in groups. Each group gives one result."""
    rows = itertools.chain.from_iterable(batch.cpu().double() for batch in batches)
    for group in counts:
        means, peaks = [], []
        for count in group:
            total = peak = next(rows)
            for row in itertools.islice(rows, count - 1):
                total, peak = total + row, torch.maximum(peak, row)
            means.append(total / count)
            peaks.append(peak)
        yield Pooled(torch.stack(means).float(), torch.stack(peaks).float())


def of_clips(model: Model, network: Network) -> Network:
    """A model of images has never learnt from a mean over frames, so each frame gives its tags on its own."""
    assert model.clip
    if not (clip_inputs.takes_peaks(model) and model.any_length and model.clip.frames and not model.clip.whole):
        return network
    return lambda clips: network(clips.flatten(0, 1)[:, None]).unflatten(0, (len(clips), -1)).amax(1)
