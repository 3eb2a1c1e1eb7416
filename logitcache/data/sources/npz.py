"""A NumPy .npz file of images and labels, as MedMNIST and Keras ship them."""

import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from logitcache.config.data import BY_FOLDER, DataConfig
from logitcache.data import decisions, splits, unpacking
from logitcache.data.media import depth
from logitcache.data.source import Contents, Entry, NoImages, Stat, member_stats
from logitcache.data.tables import cells, label_columns
from logitcache.data.tables.table_files import Column, Table
from logitcache.errors import ConfigError

_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_NAME_ARRAYS = ("classes", "class_names", "label_names")
_CHANNELS = (1, 3, 4)


class Npz:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._unpacked: dict[str, Path] = {}

    @classmethod
    def open(cls, data: Any) -> Self | None:
        return cls(data) if isinstance(data, Path) and data.suffix.lower() == ".npz" and data.is_file() else None

    def list(self, settings: DataConfig) -> Contents:
        """A key is an array's name and a number, such as train_images/7."""
        if settings.modality != "image":
            raise NoImages(f"{self.path} holds arrays, which can only be images. For {settings.modality}, give files.")
        contents = Contents()
        try:
            with zipfile.ZipFile(self.path) as archive:
                shapes = _shapes(archive)
            for name in self._image_arrays(shapes):
                split = splits.split_of(name)
                first = len(contents.keys)
                entries = [Entry(f"{name}/{number}", number) for number in range(len(self._images(name)))]
                with decisions.about(name):
                    label_columns.add_rows(contents, entries, *self._beside(name, shapes, settings))
                if split:
                    contents.splits[first:] = [splits.TRAIN if split == splits.TRAINVAL else split] * len(entries)
        except (zipfile.BadZipFile, EOFError, zlib.error) as error:
            raise unpacking.damaged(self.path, error) from error
        except ValueError as error:
            raise ConfigError(f"Cannot read {self.path}: {error}. Save plain arrays, not Python objects.") from error
        return contents

    def stat(self, entries: Sequence[Entry]) -> Iterable[Stat]:
        return member_stats(self.path, entries)

    def read(self, entries: Sequence[Entry]) -> Iterator[bytes]:
        arrays: dict[str, np.ndarray] = {}
        for entry in entries:
            name = entry.key.rpartition("/")[0]
            if name not in arrays:
                arrays[name] = self._images(name)
            yield depth.array_file(arrays[name][entry.offset])

    def _image_arrays(self, shapes: dict[str, tuple[int, ...]]) -> Sequence[str]:
        """One for each split."""
        names = [name for name, shape in shapes.items() if len(shape) >= 3 and not _holds_labels(name)]
        if not names or len({splits.split_of(name) for name in names}) < len(names):
            found = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
            failure = ConfigError if names else NoImages
            raise failure(f"{self.path} needs one array of images [N, H, W] or [N, H, W, C] per split: {found}.")
        return names

    def _images(self, name: str) -> np.ndarray:
        """[N, H, W] or [N, H, W, C], mapped from the spool."""

        def unpack(out: BinaryIO) -> None:
            with zipfile.ZipFile(self.path) as archive, archive.open(f"{name}.npy") as member:
                shutil.copyfileobj(member, out, 1 << 20)

        if name not in self._unpacked:
            self._unpacked[name] = unpacking.unpacked(self.path, unpack, name)
        array = np.load(self._unpacked[name], mmap_mode="r")
        if array.ndim == 3 or (array.ndim == 4 and array.shape[3] in _CHANNELS):
            return array
        if array.ndim == 4 and array.shape[1] in _CHANNELS:
            return array.transpose(0, 2, 3, 1)
        raise ConfigError(f"{name} in {self.path} has the shape {array.shape}: volumes or clips, not 2-D images.")

    def _beside(
        self, images: str, shapes: dict[str, tuple[int, ...]], settings: DataConfig
    ) -> tuple[Table, DataConfig]:
        """The arrays that have one value for each image, titled without their split; and settings that say so."""
        count = shapes[images][0]
        found = []
        with np.load(self.path) as arrays:
            names = next(([*map(cells.text_of, arrays[n].tolist())] for n in _NAME_ARRAYS if n in shapes), None)
            for name, shape in shapes.items():
                same_split = splits.split_of(name) == splits.split_of(images)
                if same_split and len(shape) in (1, 2) and shape[0] == count and name not in _NAME_ARRAYS:
                    is_label = _holds_labels(name)
                    title = "label" if is_label else splits.without_split(name)
                    found.append(Column(title, arrays[name].tolist(), names if is_label else None))
        if (wanted := settings.label_column) not in (None, BY_FOLDER):
            wanted = "label" if _holds_labels(str(wanted)) else splits.without_split(str(wanted))
        return Table(str(self.path), found, count), settings.model_copy(update={"label_column": wanted})


def _holds_labels(name: str) -> bool:
    return splits.without_split(name) in _LABEL_WORDS or name == "arr_1"


def _shapes(archive: zipfile.ZipFile) -> dict[str, tuple[int, ...]]:
    """Reads only each array's header."""
    shapes = {}
    for name in archive.namelist():
        with archive.open(name) as member:
            short = np.lib.format.read_magic(member) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
            shapes[name.removesuffix(".npy")] = read_header(member)[0]
    return shapes
