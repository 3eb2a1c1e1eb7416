"""Settings of `train` and `distill`, in one group for each part of a run. Users see them as one flat list of keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from logitcache.config.clips import Frames, SampleRate
from logitcache.config.fields import (
    Amount,
    Changeable,
    Count,
    Fraction,
    Place,
    Probability,
    Seed,
    Size,
    Source,
    Weighted,
    several,
)
from logitcache.config.recipe import RecipeConfig
from logitcache.config.runtime import LoaderConfig
from logitcache.config.settings import Settings


class StudentConfig(Settings):
    img_size: Size | None = None
    """The model's input size. Default: the cache's, or the model's own; less for small images."""
    pretrained: Literal["auto"] | bool = "auto"
    """Start from a timm model's published weights. `auto` does for a name with a tag, or if the data is small."""
    fit_head: bool = True
    """Fit the head of a trained model on its frozen features first. That is the [floor](defaults.md#the-floor)."""
    model_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for timm's constructor."""
    drop_path: Fraction = 0.0
    """Stochastic depth."""
    hears: bool = False
    """The model takes the sound of videos instead of their frames."""
    sample_rate: SampleRate | None = None
    """The rate of the waveform that a model which hears takes. Default: its own, the cache's, or 16,000."""
    frames: Frames | None = None
    """How many frames of a video's clip the model sees. Default: its own number, the teacher's, or 8."""


class SamplerConfig(LoaderConfig):
    epochs: Changeable[Annotated[int, Field(ge=1, le=99_999)] | None] = None
    """Passes over the data. Default: [suits the amount of data](defaults.md#length-and-rates)."""
    seed: Seed = 0
    """Seed of the initial weights and the order of views."""
    start_size: Count | None = None
    """Progressive resizing: the first epochs' height, which grows in steps until 60% of the run has passed."""


class OptimizerConfig(Settings):
    opt: str = "adamw"
    """A timm optimiser."""
    opt_kwargs: dict[str, Any] = Field(default_factory=dict)
    """More arguments for the optimiser."""
    lr: Annotated[float, Field(gt=0)] | None = None
    """Peak learning rate. Default: `relative_lr` for a trained model; else `lr_base`, scaled to the batch."""
    relative_lr: Annotated[float, Field(gt=0)] | None = None
    """Each tensor's peak rate as a share of its root mean square. Default: set for a trained model with `adamw`."""
    lr_base: Annotated[float, Field(gt=0)] | None = None
    """Learning rate at batch 256; scaled linearly for SGD, else by the square root. Default: suits `opt`."""
    weight_decay: Amount | None = None
    """Default: 0.05; but 1e-4 for SGD, and for optimisers such as `adam` that add the decay to the gradient."""
    momentum: Probability = 0.9
    """For the optimisers that have one."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """Factor on the learning rate for each layer further from the head."""
    sched: Literal["cosine", "tanh", "poly", "step", "multistep", "none"] = "cosine"
    """A timm schedule, stepped at each update."""
    sched_kwargs: dict[str, Any] = Field(default_factory=dict)
    """More arguments for timm's `create_scheduler_v2`, such as `decay_epochs` or `min_lr`."""
    warmup_epochs: Amount | None = None
    """Default: a tenth of the run, at most 5."""
    clip_grad: Annotated[float, Field(gt=0)] | None = None
    """Largest gradient norm. Default: 1 beside an automatic `relative_lr`."""
    model_ema_decay: Fraction = 0.0
    """Validate and export a moving average of the weights with this decay. 0 switches it off."""
    freeze_epochs: Amount = 0
    """Train only the head for this many epochs."""

    @property
    def peak_lr(self) -> float:
        """Of settings whose automatic values are filled in."""
        return self.relative_lr or self.lr or 0.0

    def describe_lr(self) -> str:
        return f"{'relative_lr' if self.relative_lr else 'lr'}={self.peak_lr:.3g}"


class LossConfig(Settings):
    label_weight: Amount = 1.0
    """Weight of the cross-entropy with the labels. At 0 the model gets no head."""
    smoothing: Fraction = 0.1
    """Label smoothing."""
    class_weights: Literal["balanced"] | dict[str | int, Amount] | None = None
    """`balanced` (inverse frequency), or weights by class name; unnamed classes get 1."""
    extra_objectives: Weighted = Field(default_factory=dict)
    """More [objectives](methods.md) by name, each with its weight; or `weight`, `optional` and its arguments."""
    transform: str | tuple[str, ...] | None = None
    """A [shape](methods.md#students-that-change-shape): `sandwich`, `dbb`, `prune`, `dyrep` or `qat`; or a chain."""
    transform_kwargs: dict[str, Any] = Field(default_factory=dict)
    """The transforms' arguments. In a chain, each goes to the transforms that have such a key."""

    @property
    def transforms(self) -> list[str]:
        return list(dict.fromkeys(several(self.transform)))


class StepConfig(Settings):
    grad_accum_steps: Changeable[Count] = 1
    """Parts in which each batch is put through the model."""
    drop_path_ramp: bool = False
    """Raise `drop_path` linearly from 0 over the run."""
    freeze_bn: bool = False
    """Keep BatchNorm's running statistics as they are. Default: on for a trained model and under 1,000 pictures."""
    compile: Changeable[bool] = False
    """Train through `torch.compile`."""
    sync: Changeable[Literal["allreduce", "gossip", "gossip_overlap", "gossip_async"]] = "allreduce"
    """How ranks share what they learn. Gossip sends one message per step; `gossip_async` waits for no slow rank."""
    sync_bn: Changeable[bool] = False
    """Compute BatchNorm's statistics over all ranks (CUDA only)."""


class ValidationConfig(Settings):
    val: Changeable[Source] = None
    """Validation images; in `distill` they need no labels. Default: the data's `val`, `validation` or `test` folder."""
    val_fraction: Fraction = 0.0
    """Share held out for validation, copies together. Default: a tenth, if there are no other validation images."""
    score_learnt: Changeable[bool] = False
    """Also validate on images that are training images too, or copies of them."""
    must_beat_chance: Changeable[bool | None] = None
    """Fail, and export nothing, if the best score could be luck. Default: if the run chose its own length."""
    restrict_classes: bool = False
    """Validate over the validation data's classes only, ignoring the model's other outputs."""
    recalibrate_bn: Annotated[int, Field(ge=0)] = 0
    """Batches over which BatchNorm's statistics are averaged anew, before each validation and export."""


class OutputConfig(Settings):
    output: Changeable[Place | None] = None
    """The run's folder. Default: `runs/<command>-<model>`."""
    eval_metric: Literal["top1", "top5", "balanced", "loss", "map"] = "top1"
    """What picks the best model. A multi-label run takes `map`, unless another is given."""
    val_every: Changeable[Count] = 1
    """Epochs between validations. The last epoch is always validated."""
    keep_best: Changeable[Count] = 3
    """Best checkpoints kept, beside the two newest."""
    checkpoint_seconds: Changeable[Amount] = 300
    """Time between checkpoints within an epoch."""
    trackers: Changeable[Annotated[tuple[Literal["tensorboard", "wandb"], ...], BeforeValidator(several)]] = ()
    """Where the log's figures go, beside `log.jsonl`: `tensorboard`, `wandb` or both. Each is an extra."""
    log_every: Changeable[Count] = 50
    """Steps between lines of `log.jsonl`."""


class TrainerConfig(
    OutputConfig, ValidationConfig, StepConfig, LossConfig, OptimizerConfig, StudentConfig, RecipeConfig, SamplerConfig
):
    @model_validator(mode="after")
    def _compatible(self) -> Self:
        if self.val is not None and self.val_fraction:
            raise ValueError("Give --val or --val-fraction, not both")
        if self.relative_lr and (self.lr or self.lr_base):
            raise ValueError("relative_lr replaces lr and lr_base. Give one of them")
        if self.relative_lr and self.opt.lower() != "adamw":
            raise ValueError(f"relative_lr is for opt=adamw. Give opt={self.opt} an lr")
        if self.freeze_bn and self.recalibrate_bn:
            raise ValueError("freeze_bn keeps BatchNorm's statistics and recalibrate_bn replaces them. Choose one")
        return self
