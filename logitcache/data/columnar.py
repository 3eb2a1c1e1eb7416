"""Hugging Face datasets as sources: Arrow files are read in place, and Parquet is unpacked to Arrow first."""

import contextlib
import itertools
import json
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from logitcache.data import spool
from logitcache.data.listing import Listing
from logitcache.errors import ConfigError, missing_extra

EXTENSIONS = (".parquet", ".arrow")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "cls", "category", "target")


def list_rows(path: Path, name: str) -> Listing:
    """A row's key is the file's name and the row's number."""
    try:
        import pyarrow
    except ImportError:
        raise missing_extra("parquet", "Reading Parquet or Arrow") from None
    try:
        plain = spool.unpacked(path, lambda out: _to_arrow(path, out)) if path.suffix.lower() == ".parquet" else path
        with pyarrow.memory_map(os.fspath(plain)) as mapped:
            return _list(pyarrow, mapped.read_buffer(), Listing(os.path.abspath(plain)), path, name)
    except pyarrow.ArrowException as error:
        raise ConfigError(f"{path} is damaged or cut short ({error}). Fetch it again, or leave it out.") from error


def _to_arrow(path: Path, out: BinaryIO) -> None:
    import pyarrow
    from pyarrow import parquet

    with parquet.ParquetFile(path) as table, pyarrow.ipc.new_stream(out, table.schema_arrow) as writer:
        for batch in table.iter_batches(256):
            writer.write_batch(batch)


def _list(pyarrow: Any, whole: Any, listing: Listing, path: Path, name: str) -> Listing:
    is_file = whole[:6].to_pybytes() == b"ARROW1"
    table = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(whole).read_all()  # no copy

    def holds_bytes(kind: Any) -> bool:
        inner = (
            kind.field("bytes").type if pyarrow.types.is_struct(kind) and kind.get_field_index("bytes") >= 0 else kind
        )
        return pyarrow.types.is_binary(inner) or pyarrow.types.is_large_binary(inner)

    images = next((column.name for column in table.schema if holds_bytes(column.type)), None)
    if images is None:
        raise ConfigError(f"{path} has no column of image bytes. Its columns: {', '.join(table.column_names)}.")
    column = next((column for column in _LABEL_COLUMNS if column in table.column_names), None)
    names: Any = None
    with contextlib.suppress(TypeError, KeyError, ValueError):
        names = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
    listing.class_order = [str(name) for name in names] if names else None
    labels = iter(table[column].to_pylist() if column else [None] * len(table))
    for chunk in table[images].chunks:
        values = chunk.field("bytes") if pyarrow.types.is_struct(chunk.type) else chunk
        if not len(values):
            continue
        _, bounds, data = values.buffers()
        if values.null_count or not 0 <= data.address - whole.address < whole.size:
            raise ConfigError(f"{path} is compressed, or holds paths instead of images. Save it with images embedded.")
        width = np.int64 if pyarrow.types.is_large_binary(values.type) else np.int32
        ends = np.frombuffer(bounds, width, values.offset + len(values) + 1)[values.offset :].tolist()
        for (start, end), label in zip(itertools.pairwise(ends), labels):
            named = names[label] if names and isinstance(label, int) and 0 <= label < len(names) else label
            span = (data.address - whole.address + start, end - start)
            listing.add(f"{name}/{len(listing.keys)}", None if label in (None, -1) else str(named), span)
    return listing
