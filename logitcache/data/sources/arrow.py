"""Rows of images, as Hugging Face keeps them. Arrow is read in place, and Parquet is unpacked to Arrow first."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from logitcache.config.data import DataConfig
from logitcache.data import decisions, splits, unpacking
from logitcache.data.doubts import Doubt
from logitcache.data.source import Contents, Entry, NoImages, Place, Span, Stat, member_stats
from logitcache.data.sources.tar import read_spans
from logitcache.data.tables import label_columns
from logitcache.data.tables.table_files import Column, Table, import_pyarrow
from logitcache.errors import ConfigError

IMAGE_COLUMN = "image column"  # the question of which binary column it is, from 0
_TITLES = {
    "image": ("image", "img", "jpg", "png", "webp"),
    "audio": ("audio", "wav", "flac"),
    "video": ("video", "mp4"),
}
_LONGEST_LIST = 1024  # longer lists are embeddings or pixels, not labels


class Rows:
    """The table of one file, mapped and not copied."""

    def __init__(self, path: Path, mapped: Any) -> None:
        pyarrow = import_pyarrow()
        self.path = path
        self._mapped = mapped
        is_file = mapped[:6].to_pybytes() == b"ARROW1"
        self.table = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(mapped).read_all()
        self.features: dict[str, Any] = {}
        with contextlib.suppress(TypeError, KeyError, ValueError):
            self.features = dict(json.loads(self.table.schema.metadata[b"huggingface"])["info"]["features"])

    def binary_columns(self) -> list[str]:
        types = import_pyarrow().types
        found = []
        for column in self.table.schema:
            kind = column.type
            if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
                kind = kind.field("bytes").type
            if types.is_binary(kind) or types.is_large_binary(kind):
                found.append(column.name)
        if not found:
            titles = ", ".join(self.table.column_names)
            raise NoImages(f"{self.path} has no column of image bytes. Its columns: {titles}.")
        return found

    def spans(self, title: str) -> Iterator[Span]:
        """Where each value of a binary column lies in the file."""
        types = import_pyarrow().types
        for chunk in self.table[title].chunks:
            values = chunk.field("bytes") if types.is_struct(chunk.type) else chunk
            if not len(values):
                continue
            _, bounds, data = values.buffers()
            if values.null_count or not 0 <= (base := data.address - self._mapped.address) < self._mapped.size:
                raise ConfigError(
                    f"{self.path} is compressed, or holds paths instead of images. Save it with images embedded, as "
                    "save_to_disk() of Hugging Face `datasets` does, or give the folder of the images."
                )
            width = np.int64 if types.is_large_binary(values.type) else np.int32
            ends = np.frombuffer(bounds, width, values.offset + len(values) + 1)[values.offset :].tolist()
            yield from ((base + start, end - start) for start, end in itertools.pairwise(ends))

    def plain_columns(self, without: Sequence[str]) -> Iterator[Column]:
        """The columns that could hold labels or splits. The fields of a struct count as columns."""
        types = import_pyarrow().types
        flat = self.table.drop_columns(without).flatten()
        for title, values in zip(flat.column_names, flat.columns):
            first = values[0].as_py() if len(values) else None
            if not types.is_struct(values.type) and not (isinstance(first, list) and len(first) > _LONGEST_LIST):
                yield Column(title, values.to_pylist(), label_columns.class_names(self.features.get(title)))


class Arrow:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @classmethod
    def open(cls, data: Any) -> Self | None:
        accepted = isinstance(data, Path) and data.suffix.lower() in (".parquet", ".arrow") and data.is_file()
        return cls(data) if accepted else None

    @contextlib.contextmanager
    def rows(self) -> Iterator[Rows]:
        pyarrow = import_pyarrow()
        try:
            with pyarrow.memory_map(os.fspath(self._plain)) as mapped:
                yield Rows(self.path, mapped.read_buffer())
        except pyarrow.ArrowException as error:
            raise unpacking.damaged(self.path, error) from error

    def list(self, settings: DataConfig) -> Contents:
        """A row's key is its number."""
        contents = Contents()
        with self.rows() as rows:
            binary = rows.binary_columns()
            claimants = _image_columns(rows, binary, settings.modality)
            place = decisions.settle(IMAGE_COLUMN, binary.index(claimants[0]))
            images = binary[place] if place < len(binary) else claimants[0]
            rivals = [title for title in claimants if title != images]
            if rivals:
                text = f"The images are taken from the column {images}, and not from {', '.join(rivals)}."
                contents.notes.warnings.append(
                    Doubt(f"{text} To choose, call one column 'image' and rename the others.")
                )
            elif len(binary) > 1:
                contents.notes.facts.append(f"Of the columns {', '.join(binary)}, the images are taken from {images}.")
            entries = [Entry(str(number), *span) for number, span in enumerate(rows.spans(images))]
            table = Table(str(self.path), [*rows.plain_columns(binary)], len(entries))
        label_columns.add_rows(contents, entries, table, settings)
        return contents

    def stat(self, entries: Sequence[Entry]) -> Iterable[Stat]:
        return member_stats(self.path, entries)

    def read(self, entries: Sequence[Entry]) -> Iterator[bytes]:
        return read_spans(self._plain, entries)

    def place(self, entry: Entry) -> Place:
        return Place(str(self._plain), entry.offset, entry.size)

    @functools.cached_property
    def _plain(self) -> Path:
        return unpacking.unpacked(self.path, self._to_arrow) if self.path.suffix.lower() == ".parquet" else self.path

    def _to_arrow(self, out: BinaryIO) -> None:
        pyarrow = import_pyarrow()
        with pyarrow.parquet.ParquetFile(self.path) as table, pyarrow.ipc.new_stream(out, table.schema_arrow) as writer:
            for batch in table.iter_batches(256):
                writer.write_batch(batch)


def _image_columns(rows: Rows, binary: list[str], modality: str) -> list[str]:
    """The columns with the best claim to hold the images. Masks have the least."""
    titled = [title for title in binary if title.lower() in _TITLES[modality]]
    declared = [title for title in binary if rows.features.get(title, {}).get("_type") == modality.title()]
    found = titled or declared or binary
    return [title for title in found if not splits.is_side_folder(title)] or found
