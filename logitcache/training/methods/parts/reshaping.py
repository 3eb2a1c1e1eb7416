"""Transforms that change the student's parameters in the middle of a run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from logitcache.errors import ConfigError
from logitcache.training.methods.parts.contract import Setup, Transform

CALIBRATION_BATCHES = 20


@dataclass(frozen=True)
class RunFacts:
    """What is known of a run once it is put together."""

    student: nn.Module
    average: nn.Module | None  # the student's moving average
    steps: int
    batch_size: int  # over all ranks
    watched_layers: Sequence[str]  # the student's layers whose inputs or outputs other methods read
    fixed_shapes: bool  # whether steps are much faster if their tensors' shapes never vary, as on a GPU
    views: Callable[[int], Iterator[Tensor]]
    """This rank's normalised images of the run's first so many batches, on the device."""

    @property
    def modules(self) -> list[nn.Module]:
        return [self.student] if self.average is None else [self.student, self.average]


class Reshaper(Transform):
    """It changes the student in place, between two steps and alike on every rank.

    The run then rebuilds all that depends on the parameters. One that stays the same object keeps its optimiser state,
    whatever its new name. The transform's own buffers must keep their shapes.
    """

    must_be_last = True
    can_export = True  # while it is False, epochs are not validated and cannot be the best one
    run: RunFacts

    def __init__(self, config: Any, setup: Setup) -> None:
        super().__init__(config, setup)
        if setup.world.size > 1 and setup.step_config.sync == "gossip_async":
            raise ConfigError(
                "A student that changes shape needs all ranks at the same step. Use sync=allreduce or gossip."
            )

    def start(self, run: RunFacts) -> None:
        """Comes before the first step and before a checkpoint is loaded. It may still refuse the run."""
        self.run = run

    def end(self, step: int) -> None:
        """The host's part after a step. The student's parameters still have their gradients."""

    def is_due(self, step: int) -> bool:
        """Whether to reshape before this step."""
        raise NotImplementedError

    def reshape(self, step: int) -> dict[str, Any]:
        """Changes the student and its moving average. Returns what `log.jsonl` should say about it."""
        raise NotImplementedError

    def restore(self, module: nn.Module, weights: Mapping[str, Tensor]) -> None:
        """Gives a prepared module, at any stage of the run, the structure into which these weights load."""
        raise NotImplementedError


def reshaper_of(transforms: Iterable[Transform]) -> Reshaper | None:
    return next((transform for transform in transforms if isinstance(transform, Reshaper)), None)


def load_weights(transforms: Iterable[Transform], module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Structure first, then values."""
    if reshaper := reshaper_of(transforms):
        reshaper.restore(module, weights)
    module.load_state_dict(weights)
