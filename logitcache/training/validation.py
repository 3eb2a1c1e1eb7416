"""Scores a model on whole images, prepared exactly as timm would prepare them."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from timm.data import create_transform
from torch import Tensor

from logitcache import console, files, processes
from logitcache.data import sources
from logitcache.data.decode import open_rgb
from logitcache.data.listing import Root
from logitcache.data.names import canonical
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError, LogitcacheError, some
from logitcache.models.model import Model
from logitcache.replay import order
from logitcache.training.world import World

KEPT_BYTES = 2 * 10**9
MAX_ASPECT = 16  # longer images are cropped before they are resized, or a thin one would grow without bound


@dataclass(frozen=True)
class Scores:
    top1: float
    top5: float
    balanced: float
    loss: float
    recall: dict[str, float]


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
            for part, images in zip(parts, self._kept or self.batches(parts)):
                kept += [images] * bool(keep)
                yield part, images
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
        row, key = self.samples.rows[position], self.samples.keys[position]
        data = sources.read_sample(self.roots, key, row)
        if data is None or sources.content_hash(data) != row["hash"]:
            raise LogitcacheError(f"The image {key} changed or went during the run. Run the command again.")
        image = open_rgb(data)
        if self._crops and max(image.size) > MAX_ASPECT * min(image.size):
            width, height = (min(side, MAX_ASPECT * min(image.size)) for side in image.size)
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return np.asarray(self._transform(image))


class Validation:
    neighbours: int | None = None  # how many vote, where there is no classifier

    def __init__(
        self,
        samples: Samples,
        roots: Sequence[Root],
        index: dict[str, int],
        model: Model,
        restrict: bool,
    ) -> None:
        """`index` gives the model's output for each canonical class name."""
        assert model.classes is not None
        labels = samples.labels(index)
        if not (labels >= 0).any():
            raise ConfigError(
                f"No validation image has one of the model's classes ({some(model.classes, 3)}); the data has "
                f"{some(samples.classes, 3) or 'no labels'}. Name the folders after the model's classes."
            )
        if (labels < 0).any():
            strangers = [name for name in samples.classes if canonical(name) not in index]
            what = f"the model has no class {some(strangers)}" if strangers else "they have no label"
            console.warn(f"{np.count_nonzero(labels < 0):,} validation image(s) are not scored: {what}.")
        self.samples, self.labels = samples.take(labels >= 0), torch.from_numpy(labels[labels >= 0])
        self.classes, self._pictures = model.classes, Pictures(self.samples, roots, model)
        self._others = torch.bincount(self.labels, minlength=len(self.classes)) == 0 if restrict else None
        self.predictions: list[tuple[int, int, float]] = []  # position, class and confidence, from this rank

    def digest(self) -> str:
        return files.checksum(self.samples.digest().encode() + self.labels.numpy().tobytes())

    def _classifier(
        self, network: Callable[[Tensor], Tensor], device: torch.device, world: World, batch_size: int
    ) -> Callable[[Tensor, range], Tensor]:
        """Gives logits for the pictures at some positions."""
        return lambda images, _: network(images.to(device)).float()

    @torch.no_grad()
    def score(self, network: Callable[[Tensor], Tensor], device: torch.device, world: World, batch_size: int) -> Scores:
        """`network` takes uint8. Each image is scored once, by one rank."""
        classify, count = self._classifier(network, device, world, batch_size), len(self.classes)
        mine, rows = list[int](), [torch.zeros(0, 4, device=device)]
        for part, images in self._pictures.share(world, batch_size, "validating"):
            logits, labels = classify(images, part), self.labels[part.start : part.stop].to(device)
            if self._others is not None:
                logits = logits.masked_fill(self._others.to(device), -torch.inf)
            log_probs = logits.log_softmax(1)
            in_top5 = (log_probs.topk(min(5, count)).indices == labels[:, None]).any(1)
            loss = -log_probs.gather(1, labels[:, None])[:, 0]
            rows.append(torch.stack([logits.argmax(1), log_probs.amax(1).exp(), in_top5, loss], 1))
            mine += part
        predicted, confidence, top5, losses = torch.cat(rows).cpu().double().numpy().T
        truth = self.labels[mine].numpy()
        self.predictions = list(zip(mine, predicted.astype(int).tolist(), confidence.tolist()))
        *right, top5_sum, loss_sum = world.sum(
            [*np.bincount(truth[predicted == truth], minlength=count), top5.sum(), losses.sum()]
        )
        seen, total = np.bincount(self.labels.numpy(), minlength=count), len(self.labels)
        recall = {name: float(100 * hits / n) for name, hits, n in zip(self.classes, right, seen) if n}
        balanced = sum(recall.values()) / len(recall)
        return Scores(
            float(100 * sum(right) / total), float(100 * top5_sum / total), balanced, float(loss_sum / total), recall
        )
