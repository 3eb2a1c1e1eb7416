"""Validation with no labels: how often a student's top class is the teacher's, on images that it does not train on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from logitcache import console, files
from logitcache.data.samples import Samples
from logitcache.models.output_kinds import ClassScores
from logitcache.models.teachers.ensemble import Ensemble
from logitcache.replay.pairing import Views
from logitcache.replay.plan import ViewSpec, Window
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime.processes import WorkerOptions
from logitcache.runtime.ranks import World
from logitcache.scoring import forward
from logitcache.scoring.chance import Standing
from logitcache.scoring.inputs import Pictures, parts_of
from logitcache.scoring.pooling import Network
from logitcache.scoring.top1 import image_hashes
from logitcache.targets.topk_sigmoid import TopKSigmoid, chosen

TEACHER_BATCH = 32


class Inputs(Protocol):
    def share(
        self, network: Network, world: World, batch_size: int, doing: str, device: torch.device
    ) -> Iterator[tuple[range, Tensor]]:
        """This rank's positions and their outputs."""


@dataclass(frozen=True)
class Agreement:
    samples: Samples
    inputs: Inputs
    answers: Tensor  # the teacher's, for each input
    kind: ClassScores
    neighbours = None

    @property
    def expected(self) -> tuple[Inputs, Tensor]:
        return self.inputs, self.answers

    def digest(self) -> str:
        return files.checksum(self.samples.digest().encode())

    def state_dict(self) -> dict[str, Any]:
        state = {"validation_images": image_hashes(self.samples)}
        return state | {"teacher_answers": self.answers} if isinstance(self.inputs, Pictures) else state

    def standing(self, scores: dict[str, Any]) -> Standing:
        chance = self.kind.chance_agreement(self.answers)
        return Standing("agreement with the teacher", scores["agreement"] / 100, chance, len(self.samples))

    def score(self, network: Callable[[Tensor], Tensor], device: torch.device, world: World, batch_size: int) -> float:
        """In percent. Of tags, it is those that both give out of those that either gives."""
        return percent(torch.from_numpy(world.sum(self.hits(network, device, world, batch_size).sum(0)))[None])

    @torch.no_grad()
    def hits(self, network: Callable[[Tensor], Tensor], device: torch.device, world: World, batch_size: int) -> Tensor:
        """[n, 2], for this rank's inputs: how much of the two answers is the same, and out of how much."""
        answers, parts = self.answers.to(device), [torch.zeros(0, 2, device=device)]
        for part, outputs in self.inputs.share(network, world, batch_size, "validating", device):
            parts.append(
                torch.stack(self.kind.agreeing(self.kind.answers(outputs), answers[part.start : part.stop]), 1)
            )
        return torch.cat(parts).cpu().double()


def percent(hits: Tensor) -> float:
    return float(100 * hits[:, 0].sum() / hits[:, 1].sum())


def ask_teacher(teacher: Ensemble, samples: Samples, roots: Any, world: World) -> Tensor:
    """Its top class or its tags for each whole image."""
    parts, mine = parts_of(len(samples), TEACHER_BATCH, world), []
    with console.Progress("teacher", sum(map(len, parts))) as progress:
        for said in forward.teacher_outputs(teacher, samples, roots, parts):
            assert said.logits is not None
            mine.append(teacher.kind.answers(said.logits).cpu())
            progress.advance(len(said.logits))
    return torch.cat([part for answers in world.gather(mine) for part in answers])


@dataclass(frozen=True)
class StoredViews:
    """Views whose targets a cache holds. They serve where the teacher itself is not at hand."""

    loader: ViewLoader
    views: Views
    spec: ViewSpec

    def answers(self) -> Tensor:
        facts = self.loader.facts(self.views, self.loader.mixed(self.views))
        if sigmoids := self.loader.targets and self.loader.targets.find(TopKSigmoid):
            return chosen(sigmoids.log_odds({name: torch.from_numpy(values) for name, values in facts.items()}))
        return torch.from_numpy(facts["indices"][:, 0].astype(np.int64))

    def share(
        self, network: Network, world: World, batch_size: int, doing: str, device: torch.device
    ) -> Iterator[tuple[range, Tensor]]:
        parts = parts_of(len(self.views), batch_size, world)
        windows = (Window([self.views[part.start : part.stop]], (self.spec,)) for part in parts)
        for part, batch in zip(parts, self.loader.batches(windows, WorkerOptions())):
            yield part, network(batch.images.to(device))
