"""The arguments of `record` and `Replay`."""

from typing import Annotated

from pydantic import Field

from logitcache.config.fields import Count, Part, PlaceOrUrl, Seed
from logitcache.config.settings import Settings


class RecordConfig(Settings):
    cache: PlaceOrUrl
    epochs: Annotated[int, Field(ge=1, le=99_999)] | None = None
    store: dict[str, str] | None = None
    seed: Seed | None = None
    batch_size: Count = 1
    workers: Annotated[int, Field(ge=0, le=512)] = 0
    part: Part = (0, 1)
