"""Whole samples as a model's inputs. Images are prepared exactly as timm would prepare them."""

import collections
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from logitcache import console
from logitcache.data import discovery
from logitcache.data.listing import Root
from logitcache.data.media import images
from logitcache.data.samples import Samples
from logitcache.data.source import NOUNS
from logitcache.errors import CacheError, ConfigError, LogitcacheError
from logitcache.models.model import Model
from logitcache.replay import order
from logitcache.replay.plan import view_bytes
from logitcache.runtime import processes
from logitcache.runtime.ranks import World
from logitcache.runtime.transfers import Pacer, Uploader
from logitcache.scoring import clip_inputs

KEPT_BYTES = 2 * 10**9  # for a CPU, which takes far longer over the pictures than preparing them does
MAX_THREADS = 32
MAX_ASPECT = 16  # longer images are cropped before they are resized, or a thin one would grow without bound


class Pictures:
    """Samples as one model's inputs: resized and centre-cropped uint8, or a few clips of each."""

    def __init__(self, samples: Samples, roots: Sequence[Root], model: Model) -> None:
        modality = roots[0].modality
        if modality not in model.modalities:
            raise ConfigError(f"{model.name} does not take {NOUNS[modality]}s, which {roots[0].name} holds.")
        self.samples, self.roots = samples, roots
        self._crops = model.crop_mode == "center"
        self._model = model
        self._kept = list[Tensor]()
        self._stacked = clip_inputs.stacked if model.clip else _stacked
        self._bytes = view_bytes((model.spec,)) * model.scored_views
        self._transform = model.image_transform()
        self._kept_for: tuple[int, ...] = ()

    def share(self, world: World, batch_size: int, doing: str, device: torch.device) -> Iterator[tuple[range, Tensor]]:
        """This rank's positions, and their pictures on the device. They are kept for the next time, if they fit."""
        mine = range(len(self.samples))[order.share(len(self.samples), world.rank, world.size)]
        parts = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]
        room = processes.spare_memory() / 4
        keep = len(mine) * self._bytes <= (min(KEPT_BYTES, room) if device.type == "cpu" else room)
        layout, kept = (world.rank, world.size, batch_size), []
        uploader, pacer = Uploader(device), Pacer(device, ahead=4)
        with console.Progress(doing, len(mine)) as progress:
            for part, pictures in zip(parts, self._kept if layout == self._kept_for else self.batches(parts)):
                if keep:
                    kept.append(pictures)
                yield part, pictures.to(device) if self._model.clip else uploader.images(pictures)
                pacer.step()
                progress.advance(len(part))
        if keep:
            self._kept, self._kept_for = kept, layout

    def batches(self, parts: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        """uint8 in channels-last memory. Threads prepare the next one; Pillow releases the interpreter lock."""
        with ThreadPoolExecutor(min(processes.cores(), MAX_THREADS)) as threads:
            waiting = collections.deque[Iterator[np.ndarray]]()
            for part in parts:
                waiting.append(threads.map(functools.partial(self._one, self._requested(part)), part))
                if len(waiting) > 1:
                    yield self._stacked(waiting.popleft())
            yield from map(self._stacked, waiting)

    def _requested(self, part: Sequence[int]) -> Sequence[Root]:
        if not any(root.is_distant for root in self.roots):
            return self.roots
        return discovery.requested(self.roots, [self.samples.keys[n] for n in part], self.samples.rows[list(part)])

    def _one(self, roots: Sequence[Root], position: int) -> np.ndarray:
        key, row = self.samples.keys[position], self.samples.rows[position]
        try:
            if self._model.clip:
                return clip_inputs.read(self._model, roots, key, row)
            image = images.whole(roots, key, row)
        except CacheError as error:
            raise LogitcacheError(f"The image {key} changed or went during the run. Run the command again.") from error
        if self._crops and max(image.size) > MAX_ASPECT * min(image.size):
            width, height = (min(side, MAX_ASPECT * min(image.size)) for side in image.size)
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return np.asarray(self._transform(image))


def _stacked(pictures: Iterator[np.ndarray]) -> Tensor:
    """From [3, H, W] each. numpy copies on this thread, where torch would wake its pool."""
    return torch.from_numpy(
        np.stack([picture.transpose(1, 2, 0) for picture in pictures]).astype(np.uint8, "C", copy=False)
    ).permute(0, 3, 1, 2)
