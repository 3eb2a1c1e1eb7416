"""The types of settings, and how each is read from text."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    InstanceOf,
    PlainSerializer,
    SerializerFunctionWrapHandler,
    model_serializer,
)
from pydantic.fields import FieldInfo

from logitcache.remote.url import Url

MAX_VIEW_SIDE = 4096
_FORMAT_2: dict[str, Any] = {"since_format": 2}
_PICTURES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".heic")


def parse_size(value: Any) -> tuple[int, int]:
    sides = list(value) if isinstance(value, list | tuple) else str(value).lower().split("x")
    if len(sides) not in (1, 2) or not all(str(s).isdecimal() and 1 <= int(s) <= MAX_VIEW_SIDE for s in sides):
        raise ValueError(f"Give pixels as 224, or height and width as 192x256, up to {MAX_VIEW_SIDE}")
    return int(sides[0]), int(sides[-1])


def _parse_part(value: Any) -> tuple[int, int]:
    text = "/".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError("Give I/N with I from 0 to N-1, e.g. 0/4")
    return int(match[1]), int(match[2])


def _source(value: Any) -> Any:
    if value is None or isinstance(value := _location(value), Path | Url):
        return value
    if isinstance(value, dict | bytes) or not (hasattr(value, "__len__") and hasattr(value, "__getitem__")):
        raise ValueError("Give a path, or a sequence of images")
    return value


def several(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else () if value is None else (value,)


def _sources(value: Any) -> Any:
    """A list is several sources, unless its items are images."""
    if isinstance(value, list | tuple) and value:
        first = value[0]
        pixels = isinstance(first, bytes | dict | tuple) or hasattr(first, "getpixel") or getattr(first, "ndim", 4) < 4
        return (
            (value,)
            if pixels or (isinstance(first, str | Path) and _location(first).suffix.lower() in _PICTURES)
            else value
        )
    return several(value)


def _path(value: Any) -> Any:
    if isinstance(value := _location(value), Url):
        raise ValueError("That is a URL, and only local paths work here. Data and caches may be at URLs")
    return value


def _location(value: Any) -> Any:
    if isinstance(value, str | Path) and (url := Url.parse(str(value))):
        return url
    return Path(os.path.expanduser(str(value))) if isinstance(value, str | int | Path) else value


def spelled_out(entries: dict[str, Any]) -> dict[str, Any]:
    """A bare number is a weight."""
    return {name: given if isinstance(given, dict) else {"weight": given} for name, given in entries.items()}


def _weighted(value: Any) -> Any:
    """A weight of 0 takes the entry out."""
    if not isinstance(value, dict):
        return value
    entries = {name: {"weight": 1, **given} for name, given in sorted(spelled_out(value).items(), key=str)}
    for name, given in entries.items():
        if not isinstance(given["weight"], int | float) or not 0 <= given["weight"] < float("inf"):
            raise ValueError(f"The weight of {name} must be a number of 0 or more")
        if not isinstance(given.get("optional", False), bool):
            raise ValueError(f"`optional` of {name} must be true or false")
    return {name: given for name, given in entries.items() if given["weight"]}


def since_format_2(default: Any) -> Any:
    """A field that format 1 lacks. At its default it is not stored, so older caches keep their id and format."""
    return Field(default, json_schema_extra=_FORMAT_2)


def is_since_format_2(field: FieldInfo) -> bool:
    return field.json_schema_extra == _FORMAT_2


class Stored(BaseModel):
    """The base of every model that has a `since_format_2` field.

    pydantic's own `exclude_if` needs version 2.12, which cannot be installed beside LiteRT's converter.
    """

    @model_serializer(mode="wrap")
    def _without_unused_additions(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = type(self).model_fields.items()
        unused = {key for key, field in fields if is_since_format_2(field) and getattr(self, key) == field.default}
        return {key: value for key, value in dump(self).items() if key not in unused}


MAY_CHANGE = "may change when a run is resumed"
_Value = TypeVar("_Value")
# A key without this mark is part of a run's identity. Paths have it, because what they lead to is compared instead.
Changeable = Annotated[_Value, MAY_CHANGE]
Probability = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Size = Annotated[tuple[int, int], BeforeValidator(parse_size)]
Part = Annotated[tuple[int, int], BeforeValidator(_parse_part)]
Place = Annotated[Path, BeforeValidator(_path)]
PlaceOrUrl = Annotated[
    Path | Annotated[InstanceOf[Url], PlainSerializer(str, when_used="json")], BeforeValidator(_location)
]
Source = Annotated[Any, BeforeValidator(_source)]  # a path, a URL, or a Python sequence of images
Sources = Annotated[tuple[Source, ...], BeforeValidator(_sources)]
Models = Annotated[Any, BeforeValidator(several)]  # one or several, kept as a tuple
Weighted = Annotated[dict[str, dict[str, Any]], BeforeValidator(_weighted)]
