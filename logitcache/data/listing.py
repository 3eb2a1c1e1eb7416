"""What a source holds, before any file is opened."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

IMAGE_EXTENSIONS = frozenset(
    [".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"]
) | {".heic", ".heif"}


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_EXTENSIONS


def is_clutter(name: str) -> bool:
    """Hidden files and folders, and what operating systems leave behind."""
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin")


@dataclass
class Listing:
    root: Path  # keys are relative to it
    keys: list[str] = field(default_factory=list)
    labels: list[str | None] = field(default_factory=list)
    ignored: Counter[str] = field(default_factory=Counter)  # other files, by extension

    def add(self, key: str, label: str | None) -> None:
        self.keys.append(key)
        self.labels.append(label)
