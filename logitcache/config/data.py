"""Settings that decide what the data leaves open."""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import field_validator, model_validator

from logitcache.config.clips import ClipDataConfig
from logitcache.config.fields import Changeable, PlaceOrUrl

BY_FOLDER = "folder"  # the value of `label_column` that takes classes from folder names alone


class DataConfig(ClipDataConfig):
    label_column: Changeable[str | None] = None
    """The column of labels, by title or by number from 1; `folder` takes the folders' names. A cache remembers it."""
    task: Changeable[Literal["single", "multilabel"] | None] = None
    """One class per image (softmax), or any number of tags (sigmoids). Default: by the model or the labels."""
    label_separator: Changeable[Literal["bar", "semicolon", "comma", "space", "none"] | None] = None
    """What parts the tags in a cell; it implies multi-label data. Default: by the cells. A cache remembers it."""
    empty_tags: Changeable[Literal["negative", "unlabelled"] | None] = None
    """What an empty cell of tags means: the image has none of them, or nobody has looked. A cache remembers it."""
    trust_data: Changeable[bool] = False
    """Go on despite [doubts](data.md#doubts) about the labels or the splits, or a probe that is at chance."""
    image_root: Changeable[PlaceOrUrl | None] = None
    """The folder that holds the images of a list. Default: the list's own folder. A cache remembers it."""
    pixel_range: tuple[float, float] | None = None
    """The values that are black and white in images of more than 8 bits. Default: the cache's or the model's."""

    @property
    def lists_tags(self) -> bool:
        return self.task == "multilabel" or self.label_separator is not None

    @model_validator(mode="after")
    def _tags_or_not(self) -> Self:
        if self.task == "single" and self.label_separator:
            raise ValueError("label_separator parts the tags of multi-label data. Leave it out with task=single")
        return self

    @field_validator("label_column", mode="before")
    @classmethod
    def _number_as_text(cls, value: object) -> object:
        return str(value) if isinstance(value, int) else value

    @field_validator("pixel_range")
    @classmethod
    def _ordered_range(cls, pair: tuple[float, float] | None) -> tuple[float, float] | None:
        if pair and pair[0] >= pair[1]:
            raise ValueError("Give [black, white] with black below white, e.g. [0, 4095]")
        return pair


class WithoutLabels(DataConfig):
    """For data whose labels are dropped, so that no doubt about them stops the command."""

    label_column: str | None = BY_FOLDER


def without_labels(settings: DataConfig) -> WithoutLabels:
    kept = ("image_root", "pixel_range", "modality", "clip_decoding")
    return WithoutLabels(**{key: getattr(settings, key) for key in kept})


class KnownTags(DataConfig):
    """For data that a multi-label model is scored on. By itself, a short list may look single-label."""

    classes: frozenset[str]


def for_tags(settings: DataConfig, classes: Iterable[str] | None) -> DataConfig:
    if settings.task == "single":
        return settings
    own = {key: getattr(settings, key) for key in DataConfig.model_fields if key != "task"}
    return KnownTags(**own, task="multilabel", classes=frozenset(classes or ()))
