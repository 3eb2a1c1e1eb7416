"""The settings of `export` and `compare`. A field's docstring is its entry in docs/config.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from logitcache.config.data import DataConfig
from logitcache.config.fields import Amount, Count, Fraction, Models, Place, PlaceOrUrl, Size, Source
from logitcache.config.runtime import RuntimeConfig
from logitcache.config.teacher import TeacherConfig


class ScoringConfig(DataConfig):
    data: Source = None
    """Images to score on, with or without labels; of split data, the validation part. Default: the cache's."""
    cache: PlaceOrUrl | None = None
    """Where images come from without `data`. Default: the run's own cache or `cache`, if it has the model's classes."""
    val_fraction: Fraction = 0.0
    """Score only the share that training held out with this value. Default: that of the run, for a cache's images."""
    score_learnt: bool = False
    """Also score the images that a model has learnt from, which gives the training score."""
    class_map: Place | None = None
    """A file that maps the data's class names to the model's."""


class ExportConfig(ScoringConfig):
    model: Any
    """The MODEL to export."""
    output: Place
    """The file to write: `.onnx`, `.tflite` for LiteRT, or `.pte` for ExecuTorch."""
    img_size: Size | None = None
    """Default: the model's own."""
    int8: bool = False
    """Write [int8](shipping.md#int8), calibrated on the images of `cache`, or else on the training part of `data`."""
    calibration_images: Count = 256
    """How many images set the int8 ranges."""
    max_loss: Amount = 1.0
    """Points of accuracy that int8 may lose, or ten times that in one class. Beyond it, layers stay in float."""
    allow_unjudged: bool = False
    """Write an int8 file although there are too few images to judge it on, or none of some class."""
    threads: Count | None = None
    """Threads for torch and the runtime. Default: the cores."""

    @model_validator(mode="after")
    def _only_for_int8(self) -> Self:
        if not self.int8 and (
            keys := sorted(self.model_fields_set & {"calibration_images", "max_loss", "allow_unjudged"})
        ):
            raise ValueError(f"{keys[0]} is for an int8 file. Add --int8, or leave it out")
        return self


class CompareConfig(TeacherConfig, RuntimeConfig, ScoringConfig):
    model: Models
    """The models: runs' folders, a folder of several runs, exported files, or any other MODEL."""
    budget_ms: Annotated[float, Field(gt=0)] | None = None
    """The latency that the best model may have."""
    format: Literal["onnx", "tflite", "pte"] = "onnx"
    """What a model that is not exported yet is converted to, to be timed in that runtime."""
    int8: bool = False
    """Convert such a model with all of its layers in int8. Unlike `export`, it keeps none in float."""
    only_time: bool = False
    """Look for no images, and score nothing."""
    img_size: Size | None = None
    """Default: each model's own, which an exported file always keeps."""
    threads: Count | None = None
    """Threads of the runtimes. Default: 1 for the timing, and the cores for the scoring."""
    timing_seconds: Annotated[float, Field(gt=0)] = 1.0
    """About how long each model is timed. A slow one takes longer, since it gets at least 20 turns."""
    html: Place | None = None
    """A self-contained page to write, with a plot of accuracy against latency."""

    @model_validator(mode="after")
    def _some_model(self) -> Self:
        if not self.model:
            raise ValueError("Give at least one --model")
        return self
