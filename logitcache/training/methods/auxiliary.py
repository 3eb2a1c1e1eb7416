"""A small classifier on an inner layer, taught like the student's own head."""

from torch import Tensor, nn

from logitcache.config.settings import Settings
from logitcache.errors import ConfigError, suggestion
from logitcache.models import hooks
from logitcache.training.methods.parts.contract import Losses, Method, Setup, StepContext


class Auxiliary(Method):
    class Config(Settings):
        layer: str | None = None

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        student, key = setup.student, "extra_objectives.auxiliary.layer"
        if not student.classes:
            raise ConfigError("An auxiliary head learns from logits or labels, and this run uses neither.")
        names, layer = [name for name, _ in student.module.named_modules() if name], config.layer or _usual(setup)
        if layer is None:
            raise ConfigError(f"{student.name} does not list its stages. Name an inner layer in {key}.")
        if layer not in names:
            raise ConfigError(f"{student.name} has no layer '{layer}' for {key}.{suggestion(layer, names)}")
        output = hooks.sample(student, [layer]).get(layer, (None, None))[1]
        if not isinstance(output, Tensor) or output.ndim not in (2, 3, 4):
            raise ConfigError(f"{student.name}'s layer '{layer}' does not run, or gives no features. Change {key}.")
        channels_last = output.ndim == 3 or "NHWC" in str(getattr(student.module, "output_fmt", ""))
        self.student_layers, self._axis = [layer], -1 if channels_last else 1
        width = output.shape[self._axis]
        self.hidden = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU())
        self.head = nn.Linear(2 * width, len(student.classes))

    def losses(self, context: StepContext) -> Losses:
        tokens = context.layers[self.student_layers[0]][1].movedim(self._axis, -1)
        hidden = self.hidden(tokens.reshape(len(tokens), -1, tokens.shape[-1]))
        return {"auxiliary": context.loss_of_logits(self.head(hidden.mean(1)), None)}


def _usual(setup: Setup) -> str | None:
    """The stage that ends about two thirds of the way in."""
    info = getattr(setup.student.module, "feature_info", [])
    stages = [stage["module"] for stage in getattr(info, "info", info)]
    return stages[min(len(stages) - 2, 2 * len(stages) // 3)] if len(stages) > 1 else None
