"""The settings of each command. A field's docstring is its entry in docs/config.md."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from logitcache.config.build import BuildConfig
from logitcache.config.clips import Frames, Seconds
from logitcache.config.data import DataConfig
from logitcache.config.fields import (
    Amount,
    Changeable,
    Count,
    Fraction,
    Models,
    Part,
    Place,
    PlaceOrUrl,
    Seed,
    Size,
    Source,
    Sources,
    several,
)
from logitcache.config.recipe import RecipeConfig
from logitcache.config.review import ReviewConfig
from logitcache.config.runtime import LoaderConfig, RuntimeConfig
from logitcache.config.settings import Settings
from logitcache.config.shipping import CompareConfig, ExportConfig
from logitcache.config.teacher import Name, PromptConfig, TeacherConfig, Templates
from logitcache.config.training import TrainerConfig

OTHER_LOSS = 1.0


class SaveConfig(RecipeConfig, TeacherConfig, LoaderConfig, DataConfig):
    cache: PlaceOrUrl = Path("cache")
    """The cache's folder or [URL](remote.md)."""
    data: Source = None
    """The training images: DATA, with or without labels. Default: what the cache remembers."""
    unlabelled: Sources = ()
    """More images, whose folders are not classes."""
    epochs: Annotated[int, Field(ge=0, le=99_999)] | None = None
    """Views per image. 0 only indexes. Default: what the cache holds or was last asked for; or 20, or 1 if plain."""
    topk: Annotated[int, Field(ge=0)] | Literal["auto"] = 10
    """Classes stored per view; for tags, by default enough for all. `auto` asks `plan`; 0 needs `embeddings`."""
    embeddings: Literal["fp16", "int8", "auto"] | None = "auto"
    """Also store each view's pooled embedding, in this format. `auto` is fp16 for a lone classifier on small data."""
    seed: Seed = 0
    """Seed of the views."""
    img_size: Size | None = None
    """The size at which the teacher sees views. Default: its own."""
    frames: Frames | None = None
    """How many frames of a video's clip the teacher sees. Default: its own number, or 8."""
    val_fraction: Fraction = 0.0
    """Share of the labelled images kept out of the cache, to validate on. Default: as given to the teacher's run."""
    classes: Literal["data", "teacher"] = "data"
    """Whose classes the targets cover. Data with no labels always takes the teacher's."""
    class_map: Place | None = None
    """A file that maps the data's class names to the teacher's."""
    from_cache: PlaceOrUrl | None = None
    """`--from`: a cache of embeddings. The teacher's head alone is run on them, for the same images and views."""
    append: bool = False
    """Add the images that the cache does not hold yet."""
    skip_changed: bool = False
    """Carry on without changed or deleted images. Their views in the new epochs get no target."""
    part: Part = (0, 1)
    """I/N: do only share I (from 0) of N, for independent jobs."""
    trust_teacher: bool = False
    """Carry on although the teacher scores no better than chance, or far worse at this size than at its own."""

    @model_validator(mode="after")
    def _stores_something(self) -> Self:
        if self.topk == 0 and self.embeddings in (None, "auto"):
            raise ValueError("With --topk 0 nothing would be stored. Add -c embeddings")
        if self.topk == 0 and (self.class_names is not None or self.from_cache):
            raise ValueError("With --topk 0 no logits are stored, which --class-names and --from are for")
        if self.from_cache and self.append:
            raise ValueError("--from takes the images of that cache. --append to it first, then leave --append out")
        return self


class CheckConfig(TeacherConfig, RuntimeConfig, DataConfig):
    cache: PlaceOrUrl = Path("cache")
    """The cache's folder or [URL](remote.md)."""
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
        if self.no_teacher and (self.teacher or self.class_names is not None):
            raise ValueError("Give --teacher or --no-teacher, not both")
        return self


class TrainConfig(TrainerConfig, DataConfig):
    model: Changeable[Any]
    """The MODEL to train."""
    data: Changeable[Source]
    """The training images. They need labels unless the preset is `simclr` or `moco`."""
    probe: Changeable[bool] = False
    """Keep the pretrained model frozen and fit only a [linear head](models.md#probes), from a few labels."""
    class_names: Changeable[Any] = None
    """For a probe on CLIP or SigLIP: the classes as for `save`. The probe starts from their zero-shot head."""
    templates: Changeable[Templates] = ()
    """Sentences into whose `{}` each of `class_names` is put."""
    other: Changeable[Name | None] = None
    """For a probe: the name of a [catch-all class](models.md#none-of-these), which needs no labelled image."""
    keep_head: Changeable[bool] = False
    """For a probe on a timm classifier: start from its own head, and keep all its classes."""
    cache: Changeable[PlaceOrUrl | None] = None
    """For a probe: a cache of plain views whose embeddings spare it running the backbone."""

    @model_validator(mode="after")
    def _names_need_a_probe(self) -> Self:
        if not self.probe and (self.class_names is not None or self.templates or self.other or self.keep_head):
            raise ValueError(
                "--class-names, --other, templates and keep_head are for a probe. Add -c probe, or leave them out"
            )
        return self


class DistillConfig(TrainerConfig, TeacherConfig, DataConfig):
    student: Changeable[Any]
    """The MODEL to train; or a list of them, which share one pass over the views."""
    img_sizes: Changeable[tuple[Size, ...]] = ()
    """An input size for each student, which replaces `img_size`. A repeated `--img-size` sets it."""
    cache: Changeable[PlaceOrUrl] = Path("cache")
    """The cache's folder or [URL](remote.md)."""
    data: Changeable[Source] = None
    """Where the images are, if they have moved."""
    unlabelled: Changeable[Sources] = ()
    """Where the unlabelled images are, if they have moved."""
    skip_changed: Changeable[bool] = False
    """Leave out the views of changed or deleted images, instead of stopping."""
    live: bool = False
    """Run the teacher on every batch instead of reading records."""
    objective: str = "kl"
    """`kl`, `soft_ce`, `hard`, `dist` or `dkd`."""
    objective_kwargs: dict[str, Any] = Field(default_factory=dict)
    """The objective's own keys: `beta` and `gamma` for `dist`, `alpha` and `beta` for `dkd`."""
    temperature: Annotated[float, Field(ge=0.01, le=1000)] = 2.0
    """Softens teacher and student alike."""
    tail: Literal["shaped", "flat"] = "shaped"
    """How the mass outside the top k is spread. `shaped` needs one teacher with a linear head, and is else flat."""
    teacher_weight: Amount = 1.0
    """Weight of the objective. A student that learns from neither logits nor labels gets no head."""
    label_weight: Amount = 0.0
    """Weight of the cross-entropy with the labels. Default: it grows with the teacher's errors on them."""
    other_loss: Changeable[Annotated[float, Field(ge=0, le=50)]] = OTHER_LOSS
    """With a catch-all class: the percent of the held-out images that its threshold may take from their right class."""
    leave_out: Changeable[Place | None] = None
    """A list of labels from `review`. The photos that it marks as unusable are neither learnt from nor scored."""

    @model_validator(mode="after")
    def _one_size_each(self) -> Self:
        count = len(several(self.student))
        if self.student in ([], ()):
            raise ValueError("Give at least one student")
        if self.img_sizes and len(self.img_sizes) != count:
            raise ValueError(
                f"There are {count} student(s) and {len(self.img_sizes)} sizes. Give --img-size once, or once for each"
            )
        return self


class _AskingConfig(PromptConfig, RuntimeConfig, DataConfig):
    """What `eval` and `predict` share. Their own classes declare the keys, each with its own description."""

    clip_seconds: Seconds | None = None
    """The length of each clip of sound or video. Default: the model's own, or else 5 for sound and 2 for video."""
    frames: Frames | None = None
    """How many frames of a video's clip the model sees. Default: its own number, or 8."""
    clips: Annotated[int, Field(ge=1, le=256)] | None = None
    """How many evenly spaced clips of a longer sound or video are averaged. Default: all of the file counts."""

    @model_validator(mode="after")
    def _names_or_neighbours(self) -> Self:
        voting = getattr(self, "neighbours", None) or getattr(self, "reference", None) is not None
        if voting and self.class_names is not None:
            raise ValueError("Classify by --class-names or by neighbours and reference, not both")
        return self


class EvalConfig(_AskingConfig):
    model: Any
    """The MODEL to score."""
    data: Source
    """Images with labels, unless there is a `cache`. Of a split folder, the validation part is used."""
    img_size: Size | None = None
    """Default: the model's own."""
    val_fraction: Fraction = 0.0
    """Score only the share that `train` or `save` held out with this value."""
    score_learnt: bool = False
    """Also score the images that a model has learnt from, which gives the training score."""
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
    html: Place | None = None
    """A self-contained page to write, which [shows the errors](commands.md#see-the-errors)."""
    cache: PlaceOrUrl | None = None
    """For images with no labels: the model is scored by its agreement with this cache's teacher."""
    teacher: Models = ()
    """That teacher, if it has moved or is code. Default: the one that the cache remembers."""


class PredictConfig(_AskingConfig):
    model: Any
    """The MODEL to ask."""
    data: Source
    """An image file, or DATA with or without labels. Of a split folder, the validation part is used, as by `eval`."""
    topk: Count = 3
    """Classes given for each image, at most all."""
    output: Place | None = None
    """A CSV file to write, with a row for each image."""
    img_size: Size | None = None
    """Default: the model's own."""
    neighbours: Count | None = None
    """Predict by a vote of this many nearest neighbours among `reference`. Default: 20 for a headless model."""
    reference: Source = None
    """The labelled images that vote. Default: the training part of the data."""


class PlanConfig(SaveConfig):
    student: Any = None
    """A MODEL to time, at the size that `distill` would give it."""
    model_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the student's constructor."""


class InspectConfig(DataConfig):
    cache: PlaceOrUrl = Path("cache")
    """The cache's folder or [URL](remote.md)."""
    data: Source = None
    """Where the images are, if they have moved."""
    unlabelled: Sources = ()
    """Where the unlabelled images are, if they have moved."""
    html: Place | None = None
    """A self-contained page to write."""
    suspects: Place | None = None
    """A CSV file of images, the likeliest mislabelled first. Default with `html`: NAME.suspects.csv."""
    to_label: Place | None = None
    """A CSV file of unlabelled images, the teacher's least sure first. Default with `html`: NAME.to-label.csv."""
    run: Place | None = None
    """A run's folder, whose curves are added to the page."""


class CopyConfig(Settings):
    cache: PlaceOrUrl = Path("cache")
    """The cache's folder or [URL](remote.md)."""
    output: PlaceOrUrl
    """The folder or bucket to copy it to."""
    epochs: Annotated[int, Field(ge=0, le=99_999)] | None = None
    """How many of its first epochs to copy. Default: all complete ones."""


class DemoConfig(RuntimeConfig, DataConfig):
    data: Place | None = None
    """Your own labelled images, instead of the built-in ones."""
    output: Place = Path("logitcache-demo")
    """The folder for the demo's images, cache and runs."""
    seed: Seed = 0
    """Seed of every stage."""
    backbone: str | None = None
    """The pretrained MODEL that becomes the teacher. Default: `resnet18.a1_in1k`, or `resnet50.a1_in1k` with `data`."""


COMMANDS: dict[str, type[Settings]] = {
    "build": BuildConfig,
    "review": ReviewConfig,
    "save": SaveConfig,
    "check": CheckConfig,
    "distill": DistillConfig,
    "train": TrainConfig,
    "eval": EvalConfig,
    "predict": PredictConfig,
    "plan": PlanConfig,
    "inspect": InspectConfig,
    "compare": CompareConfig,
    "export": ExportConfig,
    "copy": CopyConfig,
    "demo": DemoConfig,
}
