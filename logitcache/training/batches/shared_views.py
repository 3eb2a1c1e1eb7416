"""One stream of views for several runs. Each view is decoded once, and rendered once at each size that is wanted."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from logitcache.replay.batch import Batch
from logitcache.replay.plan import ViewSpec, Window
from logitcache.runtime.ranks import World
from logitcache.training.batches.sampler import BatchSampler

Specs = tuple[ViewSpec, ...]


class SharedViews:
    def __init__(self, samplers: Sequence[BatchSampler]) -> None:
        """The samplers must have the same `order_key`."""
        self._samplers = samplers

    def windows(self, step: int, world: World) -> Iterator[Window]:
        for window in self._samplers[0].windows(step, world):
            yield window._replace(specs=self._specs_at(step))
            step += len(window.batches)

    def largest_window(self, world: World) -> Window:
        # While students grow, their sizes may differ although they end at the same one.
        windows = [sampler.largest_window(world) for sampler in self._samplers]
        specs = [window.specs for window in windows]
        grows = any(sampler.start_size for sampler in self._samplers)
        return windows[0]._replace(specs=sum(specs, ()) if grows or len(specs) == 1 else _union(specs))

    def split(self, batch: Batch, step: int) -> list[Batch]:
        """For each sampler, the batch that it would have got alone."""
        if len(self._samplers) == 1:
            return [batch]
        rendered = dict(zip(self._specs_at(step), [batch.images, *batch.other_images]))
        chosen = [[rendered[spec] for spec in sampler.specs_at(step)] for sampler in self._samplers]
        return [replace(batch, images=images[0], other_images=images[1:]) for images in chosen]

    def _specs_at(self, step: int) -> Specs:
        specs = [sampler.specs_at(step) for sampler in self._samplers]
        return specs[0] if len(specs) == 1 else _union(specs)


def _union(specs: Iterable[Specs]) -> Specs:
    return tuple(dict.fromkeys(spec for each in specs for spec in each))
