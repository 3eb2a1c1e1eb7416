"""Settings that decide what the data leaves open."""

from pydantic import field_validator

from logitcache.config.fields import Changeable, Place
from logitcache.config.settings import Settings

BY_FOLDER = "folder"  # the value of `label_column` that takes classes from folder names alone


class DataConfig(Settings):
    label_column: Changeable[str | None] = None
    """The column of labels, by title or by number from 1; `folder` takes the folders' names. A cache remembers it."""
    image_root: Changeable[Place | None] = None
    """The folder that holds the images of a list. Default: the list's own folder. A cache remembers it."""
    pixel_range: tuple[float, float] | None = None
    """The values that are black and white in images of more than 8 bits. Default: the cache's or the model's."""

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
