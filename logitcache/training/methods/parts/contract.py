"""The one contract of objectives, extra objectives and transforms. docs/architecture.md has a worked example."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from logitcache.config.settings import Settings
from logitcache.config.training import StepConfig
from logitcache.errors import ConfigError
from logitcache.models.hooks import Seen
from logitcache.models.model import Model
from logitcache.replay.batch import Batch
from logitcache.runtime.ranks import World
from logitcache.targets.kind import TeacherOutput
from logitcache.targets.topk_softmax import IMPOSSIBLE

# "features": the student's pooled features. "twins": a second augmentation of each view.
# "embeddings": the teacher's. "live": a teacher that runs beside the student, where hooks can reach it.
Need = Literal["features", "twins", "embeddings", "live"]
Losses = dict[str, Tensor]  # by name: the loss of each view [B], or their mean


@dataclass(frozen=True)
class Setup:
    """What a method is told about its run when it is built."""

    student: Model  # as the transforms before this method have prepared it
    step_config: StepConfig = StepConfig()  # noqa: RUF009
    seed: int = 0
    temperature: float = 1.0
    embedding_size: int = 0  # the teacher's; 0 if there are none
    teacher: Model | None = None  # a live one
    world: World = World()  # noqa: RUF009
    transforms: Sequence["Transform"] = ()  # those before this method, in the order in which they were applied
    some_embeddings: Callable[[], Tensor] | None = None  # the teacher's, of some training views


@dataclass(frozen=True)
class StepContext:
    """What a method is shown of one forward pass."""

    batch: Batch
    student: nn.Module
    images: Tensor  # normalised
    twins: Tensor | None  # the same images, augmented independently
    logits: Tensor  # the student's outputs
    distillation_logits: Tensor  # the same, unless it has a second head for the teacher, as DeiT has
    layers: Seen  # input and output of each of the method's `student_layers`
    teacher: TeacherOutput
    view_weights: Tensor | float  # [B], from `class_weights`
    features: Callable[[Tensor | None], Tensor]
    """The student's pooled features: of `images` for None, else of the images given."""
    loss_of_logits: Callable[[Tensor, Tensor | None], Tensor]
    """Each view's loss for other logits, by the labels and the `objective`. Second logits replace the teacher's."""


class Method(nn.Module):
    """A part of the loss. Its parameters are trained and its buffers checkpointed, but neither is exported.

    `update` and `losses` may be replayed as a CUDA graph. So they must not read a tensor's value on the host, must
    change state in place, and must find in tensors whatever differs from step to step.
    """

    class Config(Settings):
        """The method's own keys, with their types and defaults."""

    needs: ClassVar[tuple[Need, ...]] = ()
    name: str  # of its file; set when it is built
    student_layers: Sequence[str] = ()  # those that it finds in `StepContext.layers`
    teacher_layers: Sequence[str] = ()
    leaves_parameters_unused = False  # whether a step may leave a parameter without a gradient
    gathers_from_ranks = False  # whether its losses need every rank's part of the batch
    graph_obstacle: str | None = None  # why its step cannot be replayed as a graph
    mode: Hashable = None  # `begin` changes it when other operators are to run, and the step is captured anew
    copies_student = False  # whether it keeps a copy of the student, which a change of shape would leave behind

    def __init__(self, config: Any, setup: Setup) -> None:
        super().__init__()
        self.config = config

    def begin(self, step: int) -> None:
        """The host's part of a step. This is the place to fill a buffer from a schedule."""

    def update(self, student: nn.Module) -> None:
        """Changes the method's own tensors, once per step and before the forward pass."""

    def losses(self, context: StepContext) -> Losses:
        """They are weighted, added to the run's loss, and logged apart."""
        return {}


@dataclass(frozen=True)
class LossInput:
    logits: Tensor  # the student's, float32 [B, C]
    teacher: Tensor  # log-probabilities at temperature 1, float32 [B, C]; log-odds for `tag_loss`
    batch: Batch


class Objective(Method):
    """A loss on the teacher's logits alone. It therefore also serves auxiliary heads and narrow widths."""

    uses_distillation_head = False

    def __init__(self, config: Any, setup: Setup) -> None:
        super().__init__(config, setup)
        self.temperature = setup.temperature
        if setup.student.output.multi_label and type(self).tag_loss is Objective.tag_loss:
            raise ConfigError(
                "That objective compares the classes of one softmax, and this cache is multi-label. "
                "Set objective to kl, soft_ce or hard."
            )

    def logit_loss(self, given: LossInput) -> Tensor:
        """The loss of each view [B]."""
        raise NotImplementedError

    def tag_loss(self, given: LossInput) -> Tensor:
        """The same where each class has a sigmoid of its own. An objective without it is refused there."""
        raise NotImplementedError

    def loss(self, logits: Tensor, teacher: TeacherOutput, batch: Batch) -> Tensor:
        if teacher.log_odds is not None:
            return self.tag_loss(LossInput(logits, teacher.log_odds.clamp(min=IMPOSSIBLE), batch))
        assert teacher.log_probs is not None
        return self.logit_loss(LossInput(logits, teacher.log_probs, batch))

    def losses(self, context: StepContext) -> Losses:
        with torch.autocast(context.images.device.type, enabled=False):
            each = self.loss(context.distillation_logits.float(), context.teacher, context.batch)
            return {self.name: context.view_weights * each}


class Transform(Method):
    """Trains the student in another shape than it ships in. Each of its functions leaves its argument unchanged."""

    recalibration = 0  # batches over which an export's BatchNorm is recalibrated, unless `recalibrate_bn` is set
    must_be_last = False  # whether it holds on to the names of the parameters, which a later transform may change
    stands_alone = False  # whether it cannot be chained at all
    keeps_floor = False  # whether the untrained student's export is a model to ship

    def prepare(self, model: Model) -> Model:
        """The model to train. Parameters that belong to it go in its module, not in the transform."""
        return model

    def export(self, model: Model) -> Model:
        """The model to validate and ship, from a prepared one or its moving average. Its architecture may be new."""
        return model

    def variants(self, model: Model) -> dict[str, Model]:
        """More models to ship from a prepared one, by the names of their folders."""
        return {}
