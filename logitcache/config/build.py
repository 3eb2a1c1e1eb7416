"""The settings of `build`. A field's docstring is its entry in docs/config.md."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from logitcache.config.data import DataConfig
from logitcache.config.fields import Amount, Models, Place, PlaceOrUrl, Seed
from logitcache.config.runtime import RuntimeConfig
from logitcache.config.teacher import Name

FORMATS = (".onnx", ".tflite", ".pte")


class BuildConfig(RuntimeConfig, DataConfig):
    data: PlaceOrUrl
    """The photos: DATA, with or without labels."""
    output: Place
    """The file to write: `.onnx`, `.tflite` or `.pte`."""
    class_names: Any = None
    """The classes: `a,b,c`, a mapping, or a [file](models.md#class-names). Default: the project's `names.json`."""
    teacher: str | Path | None = None
    """A MODEL of your own; with `class_names`, a CLIP or SigLIP model. Default: SigLIP2."""
    labels: Place | None = None
    """A list with the columns `path` and `label`, for some of the photos. Default: the project's `labels.csv`."""
    other: Name | None = None
    """The name of a [catch-all class](models.md#none-of-these)."""
    negatives: Place | None = None
    """Photos that belong to the catch-all class: a folder or a list."""
    budget_ms: Annotated[float, Field(gt=0)] = 10
    """The latency that the file may have, on one thread of this machine."""
    minutes: Annotated[float, Field(gt=0)] = 15
    """About how long it may take. It ends sooner if more training would gain nothing."""
    project: Place | None = None
    """The folder for the steps' work. Default: beside `output`, with `-project` after its name."""
    students: Models = ()
    """The pretrained timm models to choose from, the most promising first. Default: a ConvNeXt and two MobileNets."""
    max_loss: Amount = 1.0
    """Points of accuracy that int8 may lose."""
    must_beat_chance: bool = True
    """Fail, and write no file, if the student's score could be luck."""
    seed: Seed = 0
    """Seed of the student."""

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        if self.output.suffix.lower() not in FORMATS:
            raise ValueError(f"--output must end in .onnx, .tflite or .pte, unlike {self.output}")
        if self.negatives and not self.other:
            raise ValueError("--negatives are photos of the catch-all class. Name that with --other NAME")
        if self.modality != "image":
            raise ValueError("`build` is for images. docs/clips.md has the commands for sound and video")
        return self

    @property
    def folder(self) -> Path:
        return self.project or self.output.with_name(f"{self.output.stem}-project")

    @property
    def seconds(self) -> float:
        return 60 * self.minutes

    @property
    def runtime_keys(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in RuntimeConfig.model_fields if key in self.model_fields_set}
