"""What a kind of source must do. Each file in `sources/` holds one class that does it."""

import contextlib
import contextvars
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

from logitcache import plugins
from logitcache.config.clips import DECODING
from logitcache.config.data import DataConfig
from logitcache.data.tags import Label
from logitcache.errors import ConfigError, LogitcacheError
from logitcache.remote.url import Location

IMAGE_EXTENSIONS = frozenset(
    [".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"]
) | {".heic", ".heif"}
_SOUNDS = frozenset([".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff"])
_VIDEOS = frozenset([".mp4", ".m4v", ".mov", ".webm", ".mkv"])
_ALL_SOUNDS = _SOUNDS | {
    ".m4a", ".m4b", ".aac", ".mka", ".weba", ".wma", ".amr", ".ac3", ".mp2", ".wv", ".caf", ".au", ".aifc", ".w64",
    ".rf64", ".sph",
}  # fmt: skip
_ALL_VIDEOS = _VIDEOS | {
    ".avi", ".wmv", ".asf", ".flv", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".3gp", ".3g2", ".ogv",
}  # fmt: skip
# By `clip_decoding`. The containers of videos hold sound too, and often nothing else.
EXTENSIONS = {
    1: {"image": IMAGE_EXTENSIONS, "video": _VIDEOS, "audio": _SOUNDS},
    2: {"image": IMAGE_EXTENSIONS, "video": _ALL_VIDEOS, "audio": _ALL_SOUNDS | _ALL_VIDEOS},
}
_MEDIUM = re.compile(r"(?<![^/])(?:audios?|sounds?|videos?)/|\.[^./]*$", re.IGNORECASE)
NOUNS = {"image": "image", "audio": "sound", "video": "video"}
MAX_FILE_BYTES = 2**31 - 1
_listed = contextvars.ContextVar("the endings of the samples that are being listed", default=IMAGE_EXTENSIONS)

Span = tuple[int, int]  # an entry's offset and size
NO_SPAN: Span = (-1, 0)


class NoImages(ConfigError):
    """A file of the right kind holds something else, such as a table of metadata."""


class Entry(NamedTuple):
    """One image of a source. A source gets back the key and the offset that it listed."""

    key: str  # unique within the source
    offset: int = -1  # any number that helps the source to find it
    size: int = 0  # in bytes


class Stat(NamedTuple):
    """What is known about an image without reading it. None means that it has to be read."""

    size: int | None = None
    version: str | None = None  # changes whenever the bytes may have changed


@dataclass
class Notes:
    """What the user is told about the reading of the data. Nothing is told twice."""

    facts: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class Contents:
    """All that a source holds. The first four lists have one item for each image."""

    keys: list[str] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    splits: list[str | None] = field(default_factory=list)
    other_files: list[Entry] = field(default_factory=list)  # readable like images; some may hold labels
    keys_are_paths: bool = False  # if so, their folders are read as splits and classes
    class_order: list[str] | None = None  # the data set's own numbering of its classes
    labelled_by: str = ""  # such as "the column 'label'"
    folder: Location | None = None  # where the images lie, if not in the source itself
    notes: Notes = field(default_factory=Notes)

    def add(self, entry: Entry, label: Label = None, split: str | None = None) -> None:
        """`split` is "train", "validation" or "test"."""
        self.keys.append(entry.key)
        self.spans.append((entry.offset, entry.size))
        self.labels.append(label)
        self.splits.append(split)

    def add_file(self, path: str, offset: int, size: int) -> None:
        """Adds a member of an archive as an image, as another file, or not at all."""
        parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]
        if any(map(is_clutter, parts)):  # which includes ".."
            return
        entry = Entry("/".join(parts), offset, size)
        if is_sample(entry.key):
            self.add(entry)
        else:
            self.other_files.append(entry)

    def prefer_sound_files(self) -> None:
        """Among sounds, NAME.mp4 is no sample beside NAME.wav, and neither is video/NAME.mp4 beside audio/NAME.wav."""
        extracted = {_MEDIUM.sub("", key) for key in self.keys if _extension(key) in _SOUNDS}
        is_double = [modality_of(key) == "video" and _MEDIUM.sub("", key) in extracted for key in self.keys]
        if not any(is_double):
            return
        self.notes.facts.append(f"Left out {sum(is_double):,} video(s) with a sound file of the same name.")
        for column in (self.keys, self.spans, self.labels, self.splits):
            column[:] = [value for value, double in zip(column, is_double) if not double]  # type: ignore[misc]


@runtime_checkable
class Source(Protocol):
    """Instances are pickled and sent to worker processes, so they keep no file open."""

    @classmethod
    def open(cls, data: Any) -> Self | None:
        """The source for a Path, a Url or a Python object; None if it is of another kind. It reads nothing yet."""

    def list(self, settings: DataConfig) -> Contents:
        """Names every image. Raises ConfigError for data that cannot be used."""

    def stat(self, entries: Sequence[Entry]) -> Iterable[Stat]:
        """One for each entry, in order."""

    def read(self, entries: Sequence[Entry]) -> Iterable[bytes | None]:
        """Each entry as the bytes of an image file, in order; None for one that is gone."""


class Place(NamedTuple):
    """Where an entry's bytes lie, as they are, in a local file."""

    path: str
    offset: int
    size: int


@runtime_checkable
class InPlace(Protocol):
    """A source may have this too. Long sounds and videos are then never held in memory whole."""

    def place(self, entry: Entry) -> Place | None:
        """None if the entry can only be had through `read`."""


def open_source(data: Any) -> Source | None:
    """The source that takes `data`. Plain folders come last, so that another kind can claim a folder."""
    kinds = plugins.discover("logitcache.data.sources", Source)
    opened = (kinds[name].open(data) for name in sorted(kinds, key=lambda name: name == "folder"))
    return next((source for source in opened if source is not None), None)


def require_size(key: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise LogitcacheError(f"{key} is larger than the limit of 2 GB per file. Move it away.")


def file_stat(path: str | os.PathLike[str]) -> Stat:
    try:
        status = os.stat(path)
    except OSError:
        return Stat(0, "")
    return Stat(status.st_size, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


def member_stats(path: str | os.PathLike[str], entries: Sequence[Entry]) -> list[Stat]:
    """`Source.stat` for images that lie in one file, and were listed with their sizes."""
    version = file_stat(path).version
    return [Stat(entry.size or None, version) for entry in entries]


@contextlib.contextmanager
def listing_of(settings: DataConfig) -> Iterator[None]:
    """Within it, every source and table takes the files of the settings' modality for the samples."""
    token = _listed.set(EXTENSIONS[settings.clip_decoding][settings.modality])
    try:
        yield
    finally:
        _listed.reset(token)


def _extension(name: str) -> str:
    return name[name.rfind(".") :].lower()


def modality_of(name: str) -> str | None:
    extension = _extension(name)
    return next((modality for modality, own in EXTENSIONS[DECODING].items() if extension in own), None)


def is_of(modality: str, name: str) -> bool:
    return _extension(name) in EXTENSIONS[DECODING][modality]


def is_sample(name: str) -> bool:
    """Whether the name is a sample's: an image's, unless this is called within `listing_of` another modality."""
    return _extension(name) in _listed.get()


def is_clutter(name: str) -> bool:
    """Hidden files and folders, and what operating systems leave behind."""
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin")
