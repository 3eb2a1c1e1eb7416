"""Any Python sequence of images, such as a torchvision or Hugging Face dataset."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from logitcache.config.data import DataConfig
from logitcache.data.media import depth
from logitcache.data.source import Contents, Entry, Stat
from logitcache.data.tables import cells, label_columns
from logitcache.data.tables.table_files import Column, Table
from logitcache.errors import ConfigError

_IMAGE_KEYS = ("image", "img", "audio", "video")
_FILE = (bytes, str, os.PathLike)


class ImageSequence:
    def __init__(self, items: Any) -> None:
        self.items = items

    @classmethod
    def open(cls, data: Any) -> Self | None:
        return cls(data) if hasattr(data, "__len__") and hasattr(data, "__getitem__") else None

    def __str__(self) -> str:
        return f"the {type(self.items).__name__}"

    def __hash__(self) -> int:
        return id(self.items)

    def list(self, settings: DataConfig) -> Contents:
        """Keys are the items' numbers. Whole-number labels are looked up in a ClassLabel, or in `classes`."""
        if settings.modality != "image" and len(self.items) and not isinstance(_sample_of(self.items[0]), _FILE):
            raise ConfigError(
                f"For {settings.modality}, each item of {self} must be a file's path or bytes, not decoded."
            )
        records = [_fields(self.items[number]) for number in range(len(self.items))]
        table = Table.of_records(str(self), records)
        table.columns = [Column(column.title, column.values, self._names(column.title)) for column in table.columns]
        entries = [Entry(str(number), number) for number in range(len(records))]
        contents = Contents()
        label_columns.add_rows(contents, entries, table, settings)
        return contents

    def stat(self, entries: Sequence[Entry]) -> Iterator[Stat]:
        return (Stat() for _ in entries)

    def read(self, entries: Sequence[Entry]) -> Iterator[bytes]:
        return (self._read(entry.offset) for entry in entries)

    def _names(self, title: str) -> Any:
        features = getattr(self.items, "features", None)
        if isinstance(features, Mapping):
            return label_columns.class_names(features.get(title))
        owner = self.items
        while not hasattr(owner, "classes") and hasattr(owner, "dataset"):  # such as torch's Subset
            owner = owner.dataset
        names = getattr(owner, "classes", None)
        return [*map(cells.text_of, names)] if title == "label" and names is not None and len(names) else None

    def _read(self, number: int) -> bytes:
        """A file's own bytes; pixels become an uncompressed file."""
        image = _sample_of(self.items[number])
        if isinstance(image, bytes):
            return image
        if isinstance(image, str | os.PathLike):
            return Path(image).read_bytes()
        # Floats are refused: they are nearly always the normalised output of a transform.
        if isinstance(image, np.ndarray) and image.dtype.kind in "iu" and image.shape[2:] in ((), (1,), (3,), (4,)):
            return depth.array_file(image)
        if not isinstance(image, Image.Image):
            raise ConfigError(
                f"Item {number} of the data is a {type(image).__name__}. Give PIL images, uint8 [H, W, 3] arrays, "
                "file bytes or paths, alone or as (image, label), with no transform."
            )
        image.save(buffer := io.BytesIO(), "PPM" if image.mode in ("RGB", "L") else "TIFF")
        return buffer.getvalue()


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        return next((item[key] for key in _IMAGE_KEYS if key in item), None), item.get("label")
    return (item[0], item[1]) if isinstance(item, tuple | list) and len(item) == 2 else (item, None)


def _sample_of(item: Any) -> Any:
    sample = _image_and_label(item)[0]
    if isinstance(sample, Mapping):  # a Hugging Face file that is not decoded
        return sample.get("bytes") or sample.get("path")
    return sample


def _fields(item: Any) -> dict[str, Any]:
    """All but the images, as plain values."""
    fields = item if isinstance(item, Mapping) else {"label": _image_and_label(item)[1]}
    return {
        str(key): value.tolist() if hasattr(value, "tolist") else value
        for key, value in fields.items()
        if key not in _IMAGE_KEYS and not isinstance(value, Image.Image) and getattr(value, "ndim", 0) < 2
    }
