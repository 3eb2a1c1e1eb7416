"""Shapes to train a student in. Each file here is one value of the `transform` key.

It defines `Arguments`, and a `Transform` that is built with the student, the run's settings and those arguments.
"""

from torch import Tensor, nn

from logitcache import plugins
from logitcache.config.training import TrainerConfig
from logitcache.errors import ConfigError
from logitcache.models.model import Model
from logitcache.training.scene import Scene

Weights = dict[str, Tensor]


class Plain:
    """Trains the student as it is."""

    recalibration = 0  # batches, unless `recalibrate_bn` is set
    some_unused = False  # whether a step may leave parameters without a gradient

    def __init__(self, module: nn.Module) -> None:
        self.module = module  # what is trained, averaged and checkpointed

    def begin(self, step: int) -> None:
        pass

    def loss(self, scene: Scene) -> Tensor | float:
        """What it adds to the loss of each view."""
        return 0.0

    def fold(self, trained: nn.Module) -> nn.Module:
        """`module`, or its moving average, in the student's own architecture. `trained` is left as it is."""
        return trained

    def others(self, weights: Weights) -> dict[str, Model]:
        """More models to export, by name, from a state of `module`."""
        return {}


def create(model: Model, config: TrainerConfig) -> Plain:
    if config.transform is None:
        if config.transform_kwargs:
            raise ConfigError("transform_kwargs needs a transform. Add -c sandwich, or set `transform`.")
        return Plain(model.module)
    module = plugins.find(__name__, config.transform, "transform")
    return module.Transform(model, config, plugins.arguments(module, config.transform_kwargs, "transform_kwargs"))
