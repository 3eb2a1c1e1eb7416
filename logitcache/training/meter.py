"""Running sums of a run's figures. They stay on the device until a line of the log is due."""

import time
from typing import Any

import psutil
import torch
from torch import Tensor

from logitcache.replay.batch import Batch
from logitcache.runtime.ranks import World


class Meter:
    def __init__(self, device: torch.device, world: World, classifies: bool) -> None:
        self.device, self.world, self._classifies, self._taught = device, world, classifies, False
        self.reset()

    def reset(self) -> None:
        self._parts, self._steps = torch.zeros(6, device=self.device), torch.zeros(2, device=self.device)
        self.steps = self.views = 0
        self.waited, self._since = 0.0, time.monotonic()

    @torch.no_grad()
    def add_part(self, batch: Batch, loss: Tensor, logits: Tensor, teacher: Tensor | None) -> None:
        labels, chosen, self._taught = batch.main_labels, logits.argmax(1), teacher is not None
        taught = chosen if teacher is None else teacher.argmax(1)
        counts = torch.stack([labels >= 0, chosen == labels, taught == labels, chosen == taught]).sum(1)
        finite = loss.isfinite()
        self._parts += torch.cat([torch.stack([torch.where(finite, loss, 0), finite]) * len(batch), counts])
        self.views += len(batch)

    def add_step(self, norm: Tensor) -> None:
        finite = norm.isfinite()
        self._steps += torch.stack([torch.where(finite, norm, 0), finite])
        self.steps += 1

    def read(self) -> dict[str, Any]:
        """Means since the last reading, over all ranks."""
        sums = self.world.sum([*self._parts.tolist(), *self._steps.tolist(), self.views, self.waited]).tolist()
        loss, finite, labelled, student, teacher, agreeing, norm, applied, views, waited = sums
        seconds = time.monotonic() - self._since
        memory = torch.cuda.max_memory_allocated() if self.device.type == "cuda" else psutil.Process().memory_info().rss
        figures = {
            "loss": loss / finite if finite else None,
            "grad_norm": norm / applied if applied else None,
            "skipped_steps": round(self.steps - applied / self.world.size),
            "student_acc": 100 * student / labelled if labelled and self._classifies else None,
            "teacher_acc": 100 * teacher / labelled if labelled and self._taught else None,
            "agreement": 100 * agreeing / views if self._taught and self._classifies else None,
            "data_wait": waited / self.world.size / seconds,
            "images_per_s": views / seconds,
            "memory_mb": memory / 1e6,
        }
        self.reset()
        return figures
