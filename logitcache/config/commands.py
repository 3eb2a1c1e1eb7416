"""The settings of each stage. A field's docstring is its entry in docs/config.md."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from logitcache.config.fields import (
    Amount,
    Count,
    Fraction,
    Models,
    Part,
    Place,
    Seed,
    Size,
    Source,
    Sources,
    Weighted,
    several,
)
from logitcache.config.recipe import Probability, Recipe, Settings


class Runtime(Settings):
    batch_size: Count | None = None
    """Views per step, over all ranks and accumulated parts. Default: suits the device and the amount of data."""
    workers: Annotated[int, Field(ge=0, le=512)] | None = None
    """Loader processes per rank; 0 renders in the main process. Default: suits the device and the cores."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes the first of CUDA, MPS and CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Arithmetic of the model. `auto` is bf16 on CUDA (fp16 where bf16 is missing) and fp32 elsewhere."""
    threads: Count | None = None
    """Threads for torch on the CPU. Default: the cores that the workers leave."""
    start_method: Literal["fork", "spawn", "forkserver"] | None = None
    """How workers start. Default: Python's choice for the platform."""


class Reading(Runtime):
    views_per_decode: Annotated[int, Field(ge=1, le=16)] | None = None
    """Epochs served by one decode, up to `block_epochs`. Default: 1, but 4 in a `save` of over 4 GB of pixels."""
    decoded_mb: Amount | None = None
    """Decoded images are kept, once for all workers, if they fit in this many MB. Default: 40% of free memory."""
    strict: bool = False
    """Stop at a file that cannot be decoded, instead of leaving it out."""


class Teaching(Settings):
    teacher: Models = ()
    """The teacher: a MODEL or a `Teacher`. Several make an ensemble. Default: the one that the cache remembers."""
    teacher_kwargs: dict[str, Any] | None = None
    """Arguments for the teacher's constructor."""
    teacher_mean: Annotated[tuple[float, ...], BeforeValidator(several)] = ()
    """Replaces the teacher's mean, which a bare checkpoint file does not state."""
    teacher_std: Annotated[tuple[float, ...], BeforeValidator(several)] = ()
    """Replaces the teacher's std."""
    micro_batch: Count | None = None
    """Views per forward pass of the teacher. Default: suits the device and the view size."""
    backend: Literal["eager", "compile", "onnx"] = "eager"
    """How the teacher runs: plain torch, `torch.compile`, or ONNX Runtime on the CPU (the `onnx` extra)."""


class SaveConfig(Recipe, Teaching, Reading):
    cache: Place = Path("cache")
    """The cache's folder."""
    data: Source = None
    """The training images: DATA, with or without labels. Default: what the cache remembers."""
    unlabelled: Sources = ()
    """More images, whose folders are not classes."""
    epochs: Annotated[int, Field(ge=0, le=99_999)] | None = None
    """Views per image. 0 only indexes. Default: as many as the cache holds or was last asked for, or 20."""
    topk: Annotated[int, Field(ge=0)] | Literal["auto"] = 10
    """Classes stored per view, at most all. `auto` takes what `plan` recommends; 0 needs `embeddings`."""
    embeddings: Literal["fp16", "int8"] | None = None
    """Also store the teacher's pooled embedding of each view, in this format. A headless teacher gives nothing else."""
    seed: Seed = 0
    """Seed of the views."""
    img_size: Size | None = None
    """The size at which the teacher sees views. Default: its own."""
    val_fraction: Fraction = 0.0
    """Share of the labelled images held out for validation. Default: that of a teacher made by `train`."""
    classes: Literal["data", "teacher"] = "data"
    """Whose classes the targets cover. Data with no labels always takes the teacher's."""
    class_map: Place | None = None
    """A file that maps the data's class names to the teacher's."""
    append: bool = False
    """Add the images that the cache does not hold yet."""
    part: Part = (0, 1)
    """I/N: do only share I (from 0) of N, for independent jobs."""
    trust_teacher: bool = False
    """Carry on although the teacher scores no better than chance on the labels."""

    @model_validator(mode="after")
    def _stores_something(self) -> Self:
        if self.topk == 0 and not self.embeddings:
            raise ValueError("With --topk 0 nothing would be stored. Add -c embeddings")
        return self


class CheckConfig(Teaching, Runtime):
    cache: Place = Path("cache")
    """The cache's folder."""
    data: Source = None
    """Where the images are, if they have moved."""
    unlabelled: Sources = ()
    """Where the unlabelled images are, if they have moved."""
    no_teacher: bool = False
    """Verify files, images and pixels only."""
    all: bool = False
    """Replay every view and hash every image, not a sample."""
    views: Count = 128
    """Size of the sample."""
    part: Part = (0, 1)
    """I/N: read and replay only share I (from 0) of N, for independent jobs."""
    repair: bool = False
    """Delete damaged files, so that `save` makes them again."""

    @model_validator(mode="after")
    def _one_of(self) -> Self:
        if self.no_teacher and self.teacher:
            raise ValueError("Give --teacher or --no-teacher, not both")
        return self


class Fitting(Recipe, Reading):
    output: Place | None = None
    """The run's folder. Default: `runs/<command>-<model>`."""
    val: Source = None
    """Validation images. Default: the data's `val`, `validation` or `test` folder."""
    val_fraction: Fraction = 0.0
    """Share of the labelled images held out for validation, by content hash."""
    restrict_classes: bool = False
    """Validate over the validation data's classes only, ignoring the model's other outputs."""
    epochs: Annotated[int, Field(ge=1, le=99_999)] | None = None
    """Passes over the data. Default: the cache's epochs for `distill`; 10 for `train --pretrained`, else 50."""
    seed: Seed = 0
    """Seed of the initial weights and the order of views."""
    img_size: Size | None = None
    """The model's input size. Default: the cache's, or the model's own; less for small images."""
    start_size: Count | None = None
    """Progressive resizing: the first epochs' height, which grows in steps until 60% of the run has passed."""
    pretrained: bool = False
    """Start from a timm model's published weights. Folders and checkpoint files always load theirs."""
    model_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for timm's constructor."""
    opt: str = "adamw"
    """A timm optimiser."""
    opt_kwargs: dict[str, Any] = Field(default_factory=dict)
    """More arguments for the optimiser."""
    lr: Annotated[float, Field(gt=0)] | None = None
    """Peak learning rate. Default: `lr_base`, scaled to the batch."""
    lr_base: Annotated[float, Field(gt=0)] | None = None
    """Learning rate at batch 256; scaled linearly for SGD, else by the square root. Default: suits `opt`."""
    weight_decay: Amount | None = None
    """Default: 0.05, or 1e-4 for SGD."""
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
    grad_accum_steps: Count = 1
    """Parts in which each batch is put through the model."""
    clip_grad: Annotated[float, Field(gt=0)] | None = None
    """Largest gradient norm."""
    model_ema_decay: Fraction = 0.0
    """Validate and export a moving average of the weights with this decay. 0 switches it off."""
    drop_path: Fraction = 0.0
    """Stochastic depth."""
    drop_path_ramp: bool = False
    """Raise `drop_path` linearly from 0 over the run."""
    freeze_bn: bool = False
    """Keep BatchNorm's running statistics as they are."""
    freeze_epochs: Amount = 0
    """Train only the head for this many epochs."""
    label_weight: Amount = 1.0
    """Weight of the cross-entropy with the labels. At 0 the model gets no head."""
    smoothing: Fraction = 0.1
    """Label smoothing."""
    class_weights: Literal["balanced"] | dict[str | int, Amount] | None = None
    """`balanced` (inverse frequency), or weights by class name; unnamed classes get 1."""
    extra_objectives: Weighted = Field(default_factory=dict)
    """More [objectives](methods.md) by name, each with its weight or a mapping of `weight` and its arguments."""
    transform: str | None = None
    """A [shape](methods.md#students-that-change-shape) to train the model in: `sandwich` or `dbb`."""
    transform_kwargs: dict[str, Any] = Field(default_factory=dict)
    """The transform's arguments."""
    recalibrate_bn: Annotated[int, Field(ge=0)] = 0
    """Batches over which BatchNorm's statistics are averaged anew, before each validation and export."""
    compile: bool = False
    """Train through `torch.compile`."""
    sync: Literal["allreduce", "gossip", "gossip_overlap"] = "allreduce"
    """How ranks share what they learn. Gossip sends one message per step, and can overlap it with the next."""
    sync_bn: bool = False
    """Compute BatchNorm's statistics over all ranks (CUDA only)."""
    eval_metric: Literal["top1", "top5", "balanced", "loss"] = "top1"
    """What picks the best model."""
    val_every: Count = 1
    """Epochs between validations. The last epoch is always validated."""
    keep_best: Count = 3
    """Best checkpoints kept, beside the two newest."""
    checkpoint_seconds: Amount = 300
    """Time between checkpoints within an epoch."""
    trackers: Annotated[tuple[Literal["tensorboard", "wandb"], ...], BeforeValidator(several)] = ()
    """Where the log's figures go, beside `log.jsonl`: `tensorboard`, `wandb` or both. Each is an extra."""
    log_every: Count = 50
    """Steps between lines of `log.jsonl`."""

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        if self.val is not None and self.val_fraction:
            raise ValueError("Give --val or --val-fraction, not both")
        if self.freeze_bn and self.recalibrate_bn:
            raise ValueError("freeze_bn keeps BatchNorm's statistics and recalibrate_bn replaces them. Choose one")
        return self


class TrainConfig(Fitting):
    model: Any
    """The MODEL to train."""
    data: Source
    """The training images. They need labels unless the preset is `simclr` or `moco`."""


class DistillConfig(Fitting, Teaching):
    student: Any
    """The MODEL to train."""
    cache: Place = Path("cache")
    """The cache's folder."""
    data: Source = None
    """Where the images are, if they have moved."""
    unlabelled: Sources = ()
    """Where the unlabelled images are, if they have moved."""
    skip_changed: bool = False
    """Leave out the views of changed or deleted images, instead of stopping."""
    live: bool = False
    """Run the teacher on every batch instead of reading records."""
    objective: str = "kl"
    """`kl`, `soft_ce`, `hard`, `dist` or `dkd`."""
    objective_kwargs: dict[str, float] = Field(default_factory=dict)
    """The objective's own weights: `beta` and `gamma` for `dist`, `alpha` and `beta` for `dkd`."""
    temperature: Annotated[float, Field(ge=0.01, le=1000)] = 2.0
    """Softens teacher and student alike."""
    tail: Literal["shaped", "flat"] = "shaped"
    """How the mass outside the top k is spread. `shaped` needs one teacher with a linear head, and is else flat."""
    teacher_weight: Amount = 1.0
    """Weight of the objective. A student that learns from neither logits nor labels gets no head."""
    label_weight: Amount = 0.0
    """Weight of the cross-entropy with the labels."""


class EvalConfig(Runtime):
    model: Any
    """The MODEL to score."""
    data: Source
    """Labelled images. Of a split folder, the validation part is used."""
    img_size: Size | None = None
    """Default: the model's own."""
    val_fraction: Fraction = 0.0
    """Score only the share that `train` or `save` held out with this value."""
    class_map: Place | None = None
    """A file that maps the data's class names to the model's."""
    restrict_classes: bool = False
    """Score over the data's classes only, ignoring the model's other outputs."""
    neighbours: Count | None = None
    """Score by a vote of this many nearest neighbours in the model's features. Default: 20 for a headless model."""
    reference: Source = None
    """The labelled images that vote. Default: the training part of the data, or else the scored images themselves."""
    predictions: Place | None = None
    """A CSV file to write, with each image's label, prediction and confidence."""


class PlanConfig(SaveConfig):
    student: Any = None
    """A MODEL to time, at the size that `distill` would give it."""
    model_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the student's constructor."""


class InspectConfig(Settings):
    cache: Place = Path("cache")
    """The cache's folder."""
    data: Source = None
    """Where the images are, if they have moved."""
    unlabelled: Sources = ()
    """Where the unlabelled images are, if they have moved."""
    html: Place | None = None
    """A self-contained page to write."""
    suspects: Place | None = None
    """A CSV file of images, the likeliest mislabelled first. Default with `html`: NAME.suspects.csv."""
    run: Place | None = None
    """A run's folder, whose curves are added to the page."""


class ExportConfig(Settings):
    model: Any
    """The MODEL to export."""
    output: Place
    """The `.onnx` file to write."""
    img_size: Size | None = None
    """Default: the model's own."""


class DemoConfig(Runtime):
    data: Place | None = None
    """Your own labelled images, instead of the built-in ones."""
    output: Place = Path("logitcache-demo")
    """The folder for the demo's images, cache and runs."""
    seed: Seed = 0
    """Seed of every stage."""
    backbone: str | None = None
    """The pretrained MODEL that becomes the teacher. Default: `resnet18.a1_in1k`, or `resnet50.a1_in1k` with `data`."""


COMMANDS: dict[str, type[Settings]] = {
    "save": SaveConfig,
    "check": CheckConfig,
    "distill": DistillConfig,
    "train": TrainConfig,
    "eval": EvalConfig,
    "plan": PlanConfig,
    "inspect": InspectConfig,
    "export": ExportConfig,
    "demo": DemoConfig,
}
