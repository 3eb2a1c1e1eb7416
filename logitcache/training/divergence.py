"""Notices a run that has diverged, so that it ships nothing."""

from typing import Any

from logitcache.errors import LogitcacheError
from logitcache.models.model import Model

HOPELESS_STEPS = 50  # skipped in a row
LAST_STEPS = 3  # a run that ends with so many skipped has not recovered
BLOW_UP = 100  # times the first step's loss


class FailedRun(LogitcacheError):
    """A run that exports no model. Other students of the command go on."""


class Diverged(FailedRun):
    def __init__(self, sign: str, lr: str) -> None:
        super().__init__(
            f"The run has diverged, so it exports no model: {sign}. "
            f"Lower the learning rate ({lr}) or use precision=fp32, with a new --output."
        )


class DivergenceWatch:
    def __init__(self, lr: str, steps: int, scales_loss: bool) -> None:
        """`lr` is the key and its value. With `scales_loss`, as in fp16, some steps are skipped on purpose."""
        self.first_loss: float | None = None
        self._lr = lr
        self._steps = steps
        self._scales_loss = scales_loss
        self._skipped = 0
        self._loss: float | None = None

    def add(self, steps: int, figures: dict[str, Any]) -> None:
        """Takes the figures of the last `steps` steps."""
        self._loss = figures["loss"]
        self._skipped = self._skipped + steps if figures["skipped_steps"] == steps else 0
        if self._skipped >= min(HOPELESS_STEPS, self._steps) and (self._loss is None or self._skipped > 20):
            raise self._all_skipped()

    def check_model(self, model: Model) -> None:
        finite = all(tensor.isfinite().all() for tensor in model.module.state_dict().values())
        if not finite or not model.try_on(model.examples()).isfinite().all():
            raise Diverged("its weights or its outputs are not finite", self._lr)

    def check_end(self) -> None:
        if self._skipped >= min(LAST_STEPS, self._steps) and not self._scales_loss:
            raise self._all_skipped()
        if self._loss and self.first_loss is not None and self._loss > BLOW_UP * max(self.first_loss, 1):
            raise Diverged(f"its loss rose from {self.first_loss:.3g} to {self._loss:.3g}", self._lr)

    def _all_skipped(self) -> Diverged:
        return Diverged(
            f"the last {self._skipped} steps were all skipped, as their gradients were not finite", self._lr
        )
