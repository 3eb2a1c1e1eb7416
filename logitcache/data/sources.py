"""From DATA, as the user gave it, to listings and bytes."""

import errno
import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from logitcache.data import archives, patterns, sequences
from logitcache.data.folders import list_folder, subfolders
from logitcache.data.listing import VALIDATION_NAMES, WHOLE_FILE, Found, Listing, Root, Span, is_clutter, splits
from logitcache.data.tables import TABLE_EXTENSIONS, list_table
from logitcache.errors import ConfigError, LogitcacheError, some

RETRY_SECONDS = (0.1, 0.5, 2.0)
MAX_FILE_BYTES = 2**31 - 1


def name_of(data: Any) -> str:
    return os.fspath(data) if isinstance(data, str | Path) else f"the {type(data).__name__}"


def find(data: Any, *, validation: bool = False) -> Found:
    """The training or validation part of split data; all of any other."""
    if not isinstance(data, Path):
        return Found([sequences.list_sequence(data)])
    if data.is_dir():
        train, val = splits(subfolders(data))
        listing, others = list_folder(data, val if validation and val else train)
        found = archives.list_archives(others, data, validation) if others and not listing.keys else Found([listing])
        return Found(found.listings, found.has_validation or bool(val))
    paths = [data] if data.exists() else [Path(name) for name in patterns.expand(os.fspath(data))]
    for path in paths or [data]:
        if not path.exists():
            raise ConfigError(f"There is no data at {path}.")
    if data.suffix.lower() in TABLE_EXTENSIONS:
        return Found([list_table(path) for path in paths])
    if all(archives.is_archive(path.name) for path in paths):
        return archives.list_archives(paths, Path(os.path.commonpath([path.parent for path in paths])), validation)
    raise ConfigError(f"{data} is not a folder, a CSV/TSV list, or a tar, zip, Parquet or Arrow file.")


def may_be_split(folder: Path) -> bool:
    """Spares a second listing of a huge folder that has no validation part."""
    names = [name for name in os.listdir(folder) if not is_clutter(name)]
    return any(word in name.lower() for name in names for word in VALIDATION_NAMES) or "data" in names


def list_training(data: Any, unlabelled: Sequence[Any] = ()) -> list[Listing]:
    """A file under both `data` and `unlabelled` is listed once, with its label."""

    def identities(listing: Listing) -> list[tuple[Any, int]]:
        base = os.path.realpath(listing.root) if isinstance(listing.root, str) else str(id(listing.root))
        return [(os.path.join(base, k) if at < 0 else base, at) for k, (at, _) in zip(listing.keys, listing.spans)]

    listings = [] if data is None else find(data).listings
    for source in unlabelled:
        taken = {identity for listing in listings for identity in identities(listing)}
        for whole in find(source).listings:
            listings.append(Listing(whole.root, ignored=whole.ignored))
            for key, span, identity in zip(whole.keys, whole.spans, identities(whole)):
                if identity not in taken:
                    listings[-1].add(key, None, span)
    return listings


def listings_of(data: Any, unlabelled: list[Any]) -> list[Listing]:
    if data is None and not unlabelled:
        raise ConfigError("Give the images with --data, --unlabelled or both.")
    listings = list_training(data, unlabelled)
    if not any(listing.keys for listing in listings):
        others = sum((listing.ignored for listing in listings), Counter[str]())
        seen = (
            f" (other files: {some([f'{count:,} {kind}' for kind, count in others.most_common()])})" if others else ""
        )
        raise ConfigError(f"There are no images in {name_of(unlabelled[0] if data is None else data)}{seen}.")
    return listings


def roots_of(listings: Sequence[Listing]) -> tuple[Root, ...]:
    return tuple(listing.root for listing in listings)


def read(root: Root, key: str, span: Span = WHOLE_FILE) -> bytes | None:
    """An image's bytes, or None if it is gone. Other I/O errors may pass, so they are retried, and never skipped."""
    if not isinstance(root, str):
        return sequences.read_item(root, span[0])
    path = os.path.join(root, key) if span[0] < 0 else root
    for pause in (*RETRY_SECONDS, None):
        try:
            with open(path, "rb") as file:
                if (os.fstat(file.fileno()).st_size if span[0] < 0 else span[1]) > MAX_FILE_BYTES:
                    raise LogitcacheError(f"{key} is larger than the limit of 2 GB per image. Move it away.")
                return file.read() if span[0] < 0 else archives.read_span(file, span, archives.is_zip(root))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP):
                break
            if pause is None or isinstance(error, PermissionError):
                raise LogitcacheError(f"Cannot read {path}: {error.strerror}. Fix that and run again.") from error
            time.sleep(pause)
    return None


def read_sample(roots: Sequence[Root], key: str, row: np.void) -> bytes | None:
    """The bytes that a row of the sample list points at, which may have changed."""
    return read(roots[row["origin"]], key, (int(row["offset"]), int(row["bytes"])))


def content_hash(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data)
