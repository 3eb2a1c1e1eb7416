"""Whole images as a model's inputs, prepared exactly as timm would prepare them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from timm.data import create_transform
from torch import Tensor

from logitcache import console
from logitcache.data import images
from logitcache.data.listing import Root
from logitcache.data.samples import Samples
from logitcache.errors import CacheError, LogitcacheError
from logitcache.models.model import Model
from logitcache.replay import order
from logitcache.runtime import processes
from logitcache.runtime.ranks import World

KEPT_BYTES = 2 * 10**9
MAX_ASPECT = 16  # longer images are cropped before they are resized, or a thin one would grow without bound


class Pictures:
    """Samples as one model's inputs: resized and centre-cropped uint8."""

    def __init__(self, samples: Samples, roots: Sequence[Root], model: Model) -> None:
        self.samples, self.roots = samples, roots
        self._crops = model.crop_mode == "center"
        self._size, self._kept = model.size, list[Tensor]()
        self._transform = create_transform(
            (3, *model.size), interpolation=model.interpolation, crop_pct=model.crop_pct, crop_mode=model.crop_mode,
            use_prefetcher=True,
        )  # fmt: skip

    def share(self, world: World, batch_size: int, doing: str) -> Iterator[tuple[range, Tensor]]:
        """This rank's positions and pictures. They are kept for the next time, if they fit."""
        mine = range(len(self.samples))[order.share(len(self.samples), world.rank, world.size)]
        parts, kept = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)], []
        keep = len(mine) * 3 * np.prod(self._size) <= min(KEPT_BYTES, processes.spare_memory() / 4)
        with console.Progress(doing, len(mine)) as progress:
            for part, pictures in zip(parts, self._kept or self.batches(parts)):
                kept += [pictures] * bool(keep)
                yield part, pictures
                progress.advance(len(part))
        self._kept = self._kept or kept

    def batches(self, parts: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        # Pillow releases the interpreter lock, so threads are enough.
        with ThreadPoolExecutor(min(processes.cores(), 16)) as threads:
            ahead: Any = threads.map(self._one, parts[0]) if parts else None
            for following in [*parts[1:], []] if parts else ():
                current, ahead = ahead, threads.map(self._one, following)
                yield torch.from_numpy(np.stack(list(current))).contiguous(memory_format=torch.channels_last)

    def _one(self, position: int) -> np.ndarray:
        try:
            image = images.whole(self.roots, self.samples.keys[position], self.samples.rows[position])
        except CacheError as error:
            key = self.samples.keys[position]
            raise LogitcacheError(f"The image {key} changed or went during the run. Run the command again.") from error
        if self._crops and max(image.size) > MAX_ASPECT * min(image.size):
            width, height = (min(side, MAX_ASPECT * min(image.size)) for side in image.size)
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return np.asarray(self._transform(image))
