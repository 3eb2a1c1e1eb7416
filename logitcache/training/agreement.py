"""Validation with no labels: how often a student's top class is the teacher's, on images that it does not train on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from logitcache import files
from logitcache.data.samples import Samples
from logitcache.models.ensemble import Ensemble
from logitcache.replay import order
from logitcache.replay.pairing import Views
from logitcache.replay.plan import ViewSpec, Window
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime.processes import WorkerOptions
from logitcache.runtime.ranks import World
from logitcache.training.pictures import Pictures
from logitcache.training.validation import image_hashes

TEACHER_BATCH = 32


class Inputs(Protocol):
    def share(self, world: World, batch_size: int, doing: str, device: torch.device) -> Iterator[tuple[range, Tensor]]:
        """This rank's positions and uint8 inputs."""


@dataclass(frozen=True)
class Agreement:
    samples: Samples
    inputs: Inputs
    answers: Tensor  # the teacher's top class for each input
    neighbours = None

    def digest(self) -> str:
        return files.checksum(self.samples.digest().encode())

    def state_dict(self) -> dict[str, Any]:
        state = {"validation_images": image_hashes(self.samples)}
        return state | {"teacher_answers": self.answers} if isinstance(self.inputs, Pictures) else state

    @torch.no_grad()
    def score(self, network: Callable[[Tensor], Tensor], device: torch.device, world: World, batch_size: int) -> float:
        """In percent."""
        answers, agreeing = self.answers.to(device), torch.zeros((), device=device)
        for part, images in self.inputs.share(world, batch_size, "validating", device):
            agreeing += (network(images).argmax(1) == answers[part.start : part.stop]).sum()
        return float(100 * world.sum([agreeing.item()])[0] / len(answers))


def ask_teacher(teacher: Ensemble, samples: Samples, roots: Any, world: World) -> Tensor:
    """Its top class for each whole image."""
    by_spec = {model.spec: model for model in teacher.models}
    streams = [
        Pictures(samples, roots, by_spec[spec]).share(world, TEACHER_BATCH, "teacher", teacher.compute.device)
        for spec in teacher.specs
    ]
    mine = []
    for parts in zip(*streams):
        log_probs = teacher.finite([images for _, images in parts]).log_probs
        assert log_probs is not None
        mine += log_probs.argmax(1).tolist()
    return torch.tensor([answer for answers in world.gather(mine) for answer in answers])


@dataclass(frozen=True)
class StoredViews:
    """Views whose targets a cache holds. They serve where the teacher itself is not at hand."""

    loader: ViewLoader
    views: Views
    spec: ViewSpec

    def answers(self) -> Tensor:
        indices = self.loader.facts(self.views, self.loader.mixed(self.views))["indices"]
        return torch.from_numpy(indices[:, 0].astype(np.int64))

    def share(self, world: World, batch_size: int, doing: str, device: torch.device) -> Iterator[tuple[range, Tensor]]:
        mine = range(len(self.views))[order.share(len(self.views), world.rank, world.size)]
        parts = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]
        windows = (Window([self.views[part.start : part.stop]], (self.spec,)) for part in parts)
        for part, batch in zip(parts, self.loader.batches(windows, WorkerOptions())):
            yield part, batch.images.to(device)
