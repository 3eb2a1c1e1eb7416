"""Objectives on a student's insides. Each file here is one name in `extra_objectives`.

It defines `Arguments`, and an `Objective` that is built with a `Setting` and those arguments. Its parameters are
trained and its state is checkpointed, but neither is exported.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from logitcache import plugins
from logitcache.errors import ConfigError
from logitcache.models.model import Model
from logitcache.runtime.ranks import World
from logitcache.training.scene import Scene


@dataclass(frozen=True)
class Setting:
    student: Model
    embedding_size: int  # the teacher's; 0 if there are none
    teacher: Model | None  # one that runs live, where hooks can reach it
    world: World


class Extra(nn.Module):
    needs: ClassVar[tuple[str, ...]] = ()  # of "features", "twins", "embeddings" and "live"
    student_layers: Sequence[str] = ()  # those that it finds in `Scene.layers`
    teacher_layers: Sequence[str] = ()

    def begin(self, student: nn.Module) -> None:
        """Called before each step."""

    def forward(self, scene: Scene) -> Tensor:
        """The loss of each view, or their mean."""
        raise NotImplementedError


def needs(chosen: dict[str, Any]) -> set[str]:
    return {need for name in chosen for need in plugins.find(__name__, name, "extra_objectives").Objective.needs}


def create(name: str, given: dict[str, Any], setting: Setting) -> Extra:
    module = plugins.find(__name__, name, "extra_objectives")
    arguments = plugins.arguments(module, {k: v for k, v in given.items() if k != "weight"}, f"extra_objectives.{name}")
    if "embeddings" in module.Objective.needs and not setting.embedding_size:
        raise ConfigError(
            f"The objective '{name}' needs a teacher's embeddings. Store them in a new cache with "
            "`logitcache save -c embeddings`, or compute them with `distill --live`."
        )
    if "live" in module.Objective.needs and setting.teacher is None:
        raise ConfigError(
            f"The objective '{name}' looks inside a teacher. It needs `distill --live`, one teacher and backend=eager."
        )
    return module.Objective(setting, arguments)
