"""Ways to learn from a teacher. Each file here is one value of the `objective` key, and defines a class `Objective`.

It is an nn.Module, built with the temperature and `objective_kwargs`, that maps a `Lesson` to one loss per view.
"""

import importlib
import pkgutil
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from logitcache.errors import ConfigError
from logitcache.replay.batch import Batch


@dataclass(frozen=True)
class Lesson:
    logits: Tensor  # the student's, float32 [B, C]
    teacher: Tensor  # log-probabilities at temperature 1, float32 [B, C]
    batch: Batch


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def create(name: str, temperature: float, arguments: dict[str, Any]) -> nn.Module:
    if name not in names():
        raise ConfigError(f"Unknown objective '{name}'. There are: {', '.join(names())}.")
    try:
        return importlib.import_module(f"{__name__}.{name}").Objective(temperature, **arguments)
    except TypeError as error:
        raise ConfigError(f"objective_kwargs {arguments} do not fit the objective '{name}': {error}.") from error
