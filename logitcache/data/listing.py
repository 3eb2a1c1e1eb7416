"""What a source holds, before any image is opened."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

IMAGE_EXTENSIONS = frozenset(
    [".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"]
) | {".heic", ".heif"}
VALIDATION_NAMES = ("val", "validation", "valid", "test")

# What holds images: the path of a folder, or of one file with many inside, or a Python sequence.
Root = Any
# Where in such a file or sequence an image lies: (offset, bytes).
Span = tuple[int, int]
WHOLE_FILE: Span = (-1, 0)


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_EXTENSIONS


def is_clutter(name: str) -> bool:
    """Hidden files and folders, and what operating systems leave behind."""
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin")


def splits(names: Iterable[str]) -> tuple[str, str | None]:
    """Which of these folders are the training and validation parts; "" and None if they are not a split."""
    folders = {name.lower(): name for name in names}
    validation = next((folders[name] for name in VALIDATION_NAMES if name in folders), None)
    # A lone "train" among other names is a class: the vehicle.
    if "train" in folders and (validation or len(folders) == 1):
        return folders["train"], validation
    return "", None


@dataclass
class Listing:
    root: Root
    keys: list[str] = field(default_factory=list)
    labels: list[str | None] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    ignored: Counter[str] = field(default_factory=Counter)  # other files, by extension
    # The data set's own numbering of its classes, such as a ClassLabel's names. None if it states none.
    class_order: list[str] | None = None

    def add(self, key: str, label: str | None, span: Span = WHOLE_FILE) -> None:
        self.keys.append(key)
        self.labels.append(label)
        self.spans.append(span)

    def ignore(self, name: str) -> None:
        self.ignored["." + name.rpartition(".")[2].lower() if "." in name else "no extension"] += 1


@dataclass
class Found:
    """One part of DATA."""

    listings: list[Listing]
    has_validation: bool = False
