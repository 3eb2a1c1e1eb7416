"""Whole samples as a model's inputs. Images are prepared exactly as timm would prepare them."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from logitcache import console
from logitcache.data import discovery
from logitcache.data.listing import Root
from logitcache.data.media import images
from logitcache.data.samples import Samples
from logitcache.data.source import NOUNS
from logitcache.errors import ConfigError
from logitcache.models import framing
from logitcache.models.model import Model
from logitcache.replay import order
from logitcache.replay.plan import view_bytes
from logitcache.runtime import processes
from logitcache.runtime.ranks import World
from logitcache.runtime.transfers import Pacer, Uploader
from logitcache.scoring import clip_inputs, pooling
from logitcache.scoring.pooling import Network

KEPT_BYTES = 2 * 10**9  # for a CPU, which takes far longer over the pictures than preparing them does
MAX_THREADS = 32

Parts = Sequence[Sequence[int]]  # batches of positions


class Pictures:
    """Samples as one model's inputs: resized and centre-cropped uint8, or the clips of each."""

    def __init__(self, samples: Samples, roots: Sequence[Root], model: Model) -> None:
        modality = roots[0].modality
        if modality not in model.modalities:
            raise ConfigError(f"{model.name} does not take {NOUNS[modality]}s, which {roots[0].name} holds.")
        self.samples, self.roots = samples, roots
        self._model = model
        self._kept = list[Tensor]()
        self._transform = model.image_transform()
        self._kept_for: tuple[int, ...] = ()

    def share(
        self, network: Network, world: World, batch_size: int, doing: str, device: torch.device
    ) -> Iterator[tuple[range, Tensor]]:
        """This rank's positions, and their outputs on the device. The inputs are kept for next time, if they fit."""
        parts = parts_of(len(self.samples), batch_size, world)
        room, counts = processes.spare_memory() / 4, self.counts(parts)
        size = sum(map(sum, counts)) * view_bytes((self._model.spec,))
        keep = size <= (min(KEPT_BYTES, room) if device.type == "cpu" else room)
        layout, kept = (world.rank, world.size, batch_size), []
        uploader, pacer = Uploader(device), Pacer(device, ahead=4)

        def placed() -> Iterator[Tensor]:
            for inputs in self._kept if layout == self._kept_for else self.inputs(parts, batch_size):
                if keep:
                    kept.append(inputs)
                yield inputs.to(device) if self._model.clip else uploader.images(inputs)

        with console.Progress(doing, sum(map(len, parts))) as progress:
            for part, outputs in zip(parts, self._through(network, placed(), counts)):
                yield part, outputs.to(device)
                pacer.step()
                progress.advance(len(part))
        if keep:
            self._kept, self._kept_for = kept, layout

    def outputs(self, network: Network, parts: Parts, batch_size: int) -> Iterator[Tensor]:
        """For each part, one row for each whole sample."""
        return self._through(network, self.inputs(parts, batch_size), self.counts(parts))

    def _through(self, network: Network, inputs: Iterable[Tensor], counts: Parts) -> Iterator[Tensor]:
        if not self._model.clip:
            return map(network, inputs)
        outputs = map(pooling.of_clips(self._model, network), inputs)
        return (pooled.for_model(self._model) for pooled in pooling.by_file(outputs, counts))

    def counts(self, parts: Parts) -> Parts:
        """How many of the `inputs` each sample has."""
        if not self._model.clip:
            return [[1] * len(part) for part in parts]
        return [[len(clip_inputs.starts(self._model, self.samples.rows[n])) for n in part] for part in parts]

    def inputs(self, parts: Parts, size: int) -> Iterator[Tensor]:
        """All there is to score, in order: the images of each part, or `size` clips at a time."""
        if not self._model.clip:
            yield from self.batches(parts)
            return
        clips = itertools.chain.from_iterable(self._pieces(parts))
        while batch := list(itertools.islice(clips, size)):
            yield torch.from_numpy(np.stack(batch))

    def _pieces(self, parts: Parts) -> Iterator[np.ndarray]:
        """Threads decode the next piece of this file, and the first of the next few."""
        ahead = min(processes.cores(), MAX_THREADS)
        waiting = collections.deque[tuple[Iterator[np.ndarray], Future[np.ndarray | None]]]()
        with ThreadPoolExecutor(ahead) as threads:

            def of_first() -> Iterator[np.ndarray]:
                pieces, coming = waiting.popleft()
                while (piece := coming.result()) is not None:
                    coming = threads.submit(next, pieces, None)
                    yield piece

            for part in parts:
                roots = self._requested(part)
                for position in part:
                    pieces = self._pieces_of(self._model, roots, position)
                    waiting.append((pieces, threads.submit(next, pieces, None)))
                    if len(waiting) > ahead:
                        yield from of_first()
            while waiting:
                yield from of_first()

    def _pieces_of(self, model: Model, roots: Sequence[Root], position: int) -> Iterator[np.ndarray]:
        key, row = self.samples.keys[position], self.samples.rows[position]
        with images.unchanged(key):
            yield from clip_inputs.pieces(model, roots, key, row, clip_inputs.starts(model, row))

    def batches(self, parts: Parts) -> Iterator[Tensor]:
        """uint8 in channels-last memory; or each file's middle clip, as [files, 1, ...].

        Threads prepare the next one; Pillow releases the interpreter lock.
        """
        stacked = _stacked_clips if self._model.clip else _stacked
        with ThreadPoolExecutor(min(processes.cores(), MAX_THREADS)) as threads:
            waiting = collections.deque[Iterator[np.ndarray]]()
            for part in parts:
                waiting.append(threads.map(functools.partial(self._one, self._requested(part)), part))
                if len(waiting) > 1:
                    yield stacked(waiting.popleft())
            yield from map(stacked, waiting)

    def _requested(self, part: Sequence[int]) -> Sequence[Root]:
        if not any(root.is_distant for root in self.roots):
            return self.roots
        return discovery.requested(self.roots, [self.samples.keys[n] for n in part], self.samples.rows[list(part)])

    def _one(self, roots: Sequence[Root], position: int) -> np.ndarray:
        if self._model.clip:
            (middle,) = self._pieces_of(replace(self._model, scored_clips=1), roots, position)
            return middle
        key, row = self.samples.keys[position], self.samples.rows[position]
        return framing.of_sample(self._transform, self._model.crop_mode, roots, key, row)


def parts_of(count: int, batch_size: int, world: World) -> list[range]:
    """This rank's positions, in batches."""
    mine = range(count)[order.share(count, world.rank, world.size)]
    return [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]


def _stacked_clips(clips: Iterator[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(list(clips)))


def _stacked(pictures: Iterator[np.ndarray]) -> Tensor:
    """From [3, H, W] each. numpy copies on this thread, where torch would wake its pool."""
    return torch.from_numpy(
        np.stack([picture.transpose(1, 2, 0) for picture in pictures]).astype(np.uint8, "C", copy=False)
    ).permute(0, 3, 1, 2)
