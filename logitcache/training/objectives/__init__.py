"""Ways to learn from a teacher's logits. Each file here is one value of the `objective` key.

Its `Objective` is an nn.Module, built with the temperature and `objective_kwargs`, that maps a `Lesson` to one loss
per view.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from logitcache import plugins
from logitcache.errors import ConfigError
from logitcache.replay.batch import Batch


@dataclass(frozen=True)
class Lesson:
    logits: Tensor  # the student's, float32 [B, C]
    teacher: Tensor  # log-probabilities at temperature 1, float32 [B, C]
    batch: Batch


def create(name: str, temperature: float, arguments: dict[str, Any]) -> nn.Module:
    try:
        return plugins.find(__name__, name, "objective").Objective(temperature, **arguments)
    except TypeError as error:
        raise ConfigError(f"objective_kwargs {arguments} do not fit the objective '{name}': {error}.") from error
