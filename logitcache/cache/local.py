"""What a cache remembers about its surroundings. None of it is identity, and all of it can be given again."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field

from logitcache import files
from logitcache.data import patterns
from logitcache.data.decisions import Record
from logitcache.errors import CacheError
from logitcache.remote.url import Location, Url, is_location

NAME = "local.msgpack"


class RememberedPath(BaseModel):
    """A path kept in two ways, so that it is found after the cache moves alone or together with it.

    A URL is kept in one way, and without its signature.
    """

    absolute: str
    relative: str

    @classmethod
    def of(cls, path: str | Location, folder: Location) -> Self:
        absolute = str(path) if isinstance(path, Url) else os.path.abspath(path)
        if isinstance(path, Url) or isinstance(folder, Url):
            return cls(absolute=absolute, relative=absolute)
        same_drive = os.path.splitdrive(absolute)[0] == os.path.splitdrive(os.path.abspath(folder))[0]
        return cls(absolute=absolute, relative=os.path.relpath(absolute, folder) if same_drive else absolute)

    @property
    def is_url(self) -> bool:
        return Url.parse(self.absolute) is not None

    def find(self, folder: Location) -> Location:
        if self.is_url or isinstance(folder, Url):
            return Url.parse(self.absolute) or Path(self.absolute)
        beside = os.path.abspath(folder / self.relative)
        return Path(beside if patterns.exists(beside) else self.absolute)


class RememberedModel(BaseModel):
    prefix: str  # the whole MODEL if it holds no path
    place: RememberedPath | None = None

    def find(self, folder: Location) -> str:
        return self.prefix + (str(self.place.find(folder)) if self.place else "")


class StoredLayout(BaseModel):
    """How the data was read. It names folders, files and columns only from within the data."""

    settings: list[str | None]  # the label_column, task and label_separator for which it holds
    records: dict[str, Record]  # by source


class Local(BaseModel):
    data: RememberedPath | None = None
    unlabelled: list[RememberedPath] = []
    roots: list[RememberedPath] = []  # the origins of a huge sample list whose names were all right at the last `save`
    label_column: str | None = None
    task: str | None = None  # as it was given; the manifest has the one that was settled on
    label_separator: str | None = None
    image_root: RememberedPath | None = None
    layout: StoredLayout | None = None
    teachers: list[RememberedModel] = []
    teacher_settings: dict[str, Any] = {}  # teacher_kwargs, teacher_mean and teacher_std
    epochs: Annotated[int, Field(ge=0, le=99_999)] = 0  # how many were asked for
    finished: int = 0  # how many were once complete: a shard that these lack has been lost

    @classmethod
    def read(cls, folder: Location) -> Self:
        try:
            return cls.model_validate(files.unseal((folder / NAME).read_bytes()))
        except FileNotFoundError:
            return cls()
        except ValueError as error:
            raise CacheError(
                f"{folder / NAME} is damaged. It holds only paths and how the data is read: run "
                "`logitcache check --repair`, then give --data (and --teacher) again.",
                "local",
            ) from error

    def write(self, folder: Location) -> None:
        files.write_atomic(folder / NAME, files.seal(self.model_dump()))

    def sources(
        self, folder: Location, data: Any, unlabelled: Sequence[Any], *, adding: bool = False
    ) -> tuple[Any, list[Any]]:
        """What was given, and the remembered paths for the rest."""
        remembered = [path.find(folder) for path in self.unlabelled]
        if data is not None or unlabelled:
            remembered = [path for path in remembered if patterns.exists(path)]
            if unlabelled and not adding:  # nothing tells that a URL's data has moved, so what is given replaces it
                remembered = [path for path in remembered if not isinstance(path, Url)]
        extra = {_identity(s): s for s in (*remembered, *unlabelled)}
        return self.data.find(folder) if data is None and self.data else data, list(extra.values())


def _identity(source: Any) -> object:
    if isinstance(source, Path):
        return os.path.abspath(source)
    return source if is_location(source) else id(source)
