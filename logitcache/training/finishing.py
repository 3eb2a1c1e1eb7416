"""From the module in training to models that can be scored and shipped."""

import copy
import itertools
from dataclasses import dataclass, replace

import torch
from torch import nn

from logitcache.config.training import TrainerConfig
from logitcache.models.model import Normalize
from logitcache.runtime.devices import Compute
from logitcache.runtime.processes import WorkerOptions
from logitcache.runtime.ranks import World
from logitcache.training import sync
from logitcache.training.schedule import BatchSampler
from logitcache.training.stepper import BatchNorm
from logitcache.training.transforms import Plain
from logitcache.training.validation import Scores, Validation


@dataclass(frozen=True)
class Finisher:
    config: TrainerConfig
    transform: Plain
    normalize: Normalize
    schedule: BatchSampler
    validation: Validation | None
    compute: Compute
    world: World

    def finished(self, trained: nn.Module) -> nn.Module:
        """`trained` itself, if there is nothing to fold or recalibrate."""
        return self.recalibrated(self.transform.fold(trained))

    @torch.no_grad()
    def recalibrated(self, module: nn.Module) -> nn.Module:
        """A copy with BatchNorm's statistics averaged over the run's first batches, at the final size."""
        batches = self.config.recalibrate_bn or self.transform.recalibration
        if not batches or not any(isinstance(layer, BatchNorm) for layer in module.modules()):
            return module
        module = self.compute.place(copy.deepcopy(module)).eval()
        for layer in module.modules():
            if isinstance(layer, BatchNorm):
                layer.train().reset_running_stats()
                layer.momentum = None
        schedule = replace(self.schedule, start_size=None, other_images=(), twins=False)
        # Rendered here: the run's workers are busy with the batches to come.
        played = schedule.material.loader.batches(schedule.windows(0, self.world), WorkerOptions())
        for batch in itertools.islice(played, batches):
            for part in batch.images.tensor_split(self.config.grad_accum_steps):
                module(self.normalize(part.to(self.compute.device)))
        sync.average(list(module.buffers()), self.world)
        return module

    def scores(self, module: nn.Module) -> Scores | None:
        if self.validation is None:
            return None
        part = -(-self.schedule.batch_size // self.world.size // self.config.grad_accum_steps)
        network = nn.Sequential(self.normalize, module.to(self.compute.device)).eval()
        return self.validation.score(network, self.compute.device, self.world, max(part, 8))
