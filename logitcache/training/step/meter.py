"""Running sums of a run's figures. They stay on the device until a line of the log is due."""

import time
from typing import Any

import psutil
import torch
from torch import Tensor

from logitcache.runtime.ranks import World
from logitcache.training.step.student_loss import StepOutput

PERCENTAGES = ("student_acc", "teacher_acc", "agreement")  # in every line of the log; None where they do not apply
MAX_FIGURES = 64


class Meter:
    """Each figure is a ratio of two sums. `add_part` and `add_step` touch tensors only."""

    def __init__(self, device: torch.device) -> None:
        self.sums = torch.zeros(MAX_FIGURES, 2, device=device)
        self.steps = 0
        self.views = 0
        self._device = device
        self._rows: dict[str, int] = {}
        self._since = time.monotonic()
        self._waited_before = 0.0

    @torch.no_grad()
    def add_part(self, views: int, output: StepOutput, hits: dict[str, tuple[Tensor, Tensor]]) -> None:
        losses = {"loss": output.loss, **{f"losses.{name}": value for name, value in output.parts.items()}}
        finite = output.loss.isfinite()
        values = torch.where(finite, torch.stack(list(losses.values())), 0)
        self._add(list(losses), torch.stack([values, finite.expand_as(values)], 1) * views)
        if hits:
            self._add(list(hits), torch.stack([mask for pair in hits.values() for mask in pair]).sum(1).view(-1, 2))

    def add_step(self, norm: Tensor) -> None:
        finite = norm.isfinite()
        self._add(["grad_norm"], torch.stack([torch.where(finite, norm, 0), finite])[None])

    def _add(self, names: list[str], pairs: Tensor) -> None:
        rows = [self._rows.setdefault(name, len(self._rows)) for name in names]
        if rows == list(range(rows[0], rows[0] + len(rows))):
            self.sums[rows[0] : rows[-1] + 1] += pairs
            return
        for row, pair in zip(rows, pairs):  # a method names other losses than in earlier steps
            self.sums[row] += pair

    def loss_so_far(self) -> float | None:
        """This rank's mean since the last reading. It waits for the device."""
        total, count = self.sums[self._rows["loss"]].tolist()
        return total / count if count else None

    def restart_clock(self) -> None:
        """After a pause between two readings, such as a validation."""
        self._since = time.monotonic()

    def read(self, waited: float, world: World) -> tuple[int, dict[str, Any]]:
        """The steps per rank since the last reading, and means over those and the ranks.

        `waited` is the stream's running total.
        """
        totals = world.sum([*self.sums.view(-1).tolist(), self.steps, self.views, waited - self._waited_before])
        *_, steps, views, waiting = totals.tolist()
        sums = {name: totals[2 * row : 2 * row + 2].tolist() for name, row in self._rows.items()}
        means = {name: total / count if count else None for name, (total, count) in sums.items()}
        seconds = time.monotonic() - self._since
        on_gpu = self._device.type == "cuda"
        figures = {
            "loss": means["loss"],
            "losses": {name.partition(".")[2]: mean for name, mean in means.items() if name.startswith("losses.")},
            "grad_norm": means["grad_norm"],
            "skipped_steps": round((steps - sums["grad_norm"][1]) / world.size),
            **dict.fromkeys(PERCENTAGES),
            **{
                name: 100 * mean
                for name, mean in means.items()
                if mean is not None and not name.startswith(("loss", "grad_norm"))
            },
            "data_wait": waiting / world.size / seconds,
            "images_per_s": views / seconds,
            "memory_mb": (torch.cuda.max_memory_allocated() if on_gpu else psutil.Process().memory_info().rss) / 1e6,
        }
        self.sums.zero_()
        self.steps = self.views = 0
        self._since, self._waited_before = time.monotonic(), waited
        return round(steps / world.size), figures
