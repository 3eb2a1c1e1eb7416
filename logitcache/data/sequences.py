"""Any Python sequence of images as a source, such as a torchvision or Hugging Face dataset."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from logitcache.data.listing import Listing
from logitcache.errors import ConfigError


def _parts(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        return item.get("image", item.get("img")), item.get("label")
    return (item[0], item[1]) if isinstance(item, tuple | list) and len(item) == 2 else (item, None)


def list_sequence(images: Any) -> Listing:
    """Keys are the items' numbers. Whole-number labels are looked up in `images.classes`, if that exists."""
    listing, names = Listing(images), getattr(images, "classes", None)
    listing.class_order = [str(name) for name in names] if names else None
    for number in range(len(images)):
        label = _parts(images[number])[1]
        label = label.item() if hasattr(label, "item") else label
        named = names[label] if names and isinstance(label, int) and label >= 0 else label
        listing.add(str(number), None if label in (None, -1) else str(named), (number, 0))
    return listing


def read_item(images: Any, number: int) -> bytes:
    """A file's own bytes; pixels become an uncompressed file."""
    image = _parts(images[number])[0]
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes()
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] in ((), (3,), (4,)):
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        raise ConfigError(
            f"Item {number} of the data is a {type(image).__name__}. Give PIL images, uint8 [H, W, 3] arrays, "
            "file bytes or paths, alone or as (image, label), with no transform."
        )
    image.save(buffer := io.BytesIO(), "PPM" if image.mode in ("RGB", "L") else "TIFF")
    return buffer.getvalue()
