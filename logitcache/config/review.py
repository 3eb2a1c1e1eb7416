"""The settings of `review`. A field's docstring is its entry in docs/config.md."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from logitcache.config.fields import Place, Source, Sources
from logitcache.config.settings import Settings


class ReviewConfig(Settings):
    cache: Place = Path("cache")
    """A cache that holds embeddings."""
    project: Place | None = None
    """The folder of a `build`, instead of a cache."""
    labels: Place | None = None
    """The list of labels to keep. Default: the project's, or beside the cache with `-labels.csv` after its name."""
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """On this machine's loopback. Default: 8642, or a free one."""
    no_browser: bool = False
    """Only print the address."""
    data: Source = None
    """Where the images are, if they have moved."""
    unlabelled: Sources = ()
    """Where the unlabelled images are, if they have moved."""

    @model_validator(mode="after")
    def _one_of(self) -> Self:
        if self.project and "cache" in self.model_fields_set:
            raise ValueError("Give --cache or --project, not both")
        if self.labels and self.labels.suffix.lower() != ".csv":
            raise ValueError(f"--labels is a file that ends in .csv, unlike {self.labels}")
        return self
