"""Sample lists on disk. The first is made with the cache, and each `--append` adds one."""

import mmap
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from logitcache import files
from logitcache.cache import inventory
from logitcache.data.samples import LOST_ON_WHITE, ROW, Keys, Samples
from logitcache.errors import CacheError
from logitcache.remote import spool
from logitcache.remote.url import Location, Url

MAP_ABOVE_BYTES = 1 << 24  # larger lists are mapped, and so shared between processes


@dataclass(frozen=True)
class Segment:
    samples: Samples
    digest: str  # of its images, and of all earlier segments
    skipped: dict[str, str]


def chain(parent: str, samples: Samples) -> str:
    return files.checksum((parent + samples.digest()).encode())


def least_format(samples: Samples, modality: str) -> int:
    return 3 if modality == "image" and (samples.rows["detail"] == LOST_ON_WHITE).any() else 1


def write(folder: Location, number: int, parent: str, samples: Samples, skipped: dict[str, str]) -> None:
    fields: dict[str, Any] = {"count": len(samples), "classes": samples.classes, "skipped": skipped}
    if samples.tag_sets is not None:
        fields |= {"tag_sets": samples.tag_sets.tobytes(), "most_tags": samples.tag_sets.shape[1]}
    head = files.pack(fields)
    head += bytes(-len(head) % 8) + len(head).to_bytes(8, "little")
    text = samples.keys.text
    parts = [samples.keys.ends.tobytes(), samples.rows.tobytes(), text.tobytes(), head]
    state = xxhash.xxh3_64()
    for part in parts:
        state.update(part)
    path = folder / "samples" / f"{number:03}-{chain(parent, samples)}.bin"
    files.write_atomic(path, *parts, state.digest())


def read(path: Location, parent: str) -> Segment:
    try:
        data = memoryview(_mapped(path) if files.size_of(path) > MAP_ABOVE_BYTES else path.read_bytes())
        if data[-8:] != xxhash.xxh3_64_digest(data[:-8]):
            raise ValueError("its checksum is wrong")
        length = int.from_bytes(data[-16:-8], "little")
        start = len(data) - 16 - length - (-length % 8)
        head = files.unpack(data[start : start + length])
        count = head["count"]
        ends, rows = np.frombuffer(data, "<i8", count), np.frombuffer(data, ROW, count, 8 * count)
        text = np.frombuffer(data[(8 + ROW.itemsize) * count : start], np.uint8)
        tag_sets = np.frombuffer(head["tag_sets"], "<i4").reshape(-1, head["most_tags"]) if "tag_sets" in head else None
        samples = Samples(rows, Keys(text, ends), [str(name) for name in head["classes"]], tag_sets)
        if tag_sets is not None and (tag_sets.max() >= len(samples.classes) or tag_sets.min() < -1):
            raise ValueError("its tags are out of range")
        distinct = len(samples.classes if tag_sets is None else tag_sets)
        if count < 1 or rows["label"].max() >= distinct or rows["label"].min() < -1:
            raise ValueError("its labels are out of range")
        digest = chain(parent, samples)
        if path.stem.partition("-")[2] != digest:
            raise ValueError("it belongs to another cache")
        return Segment(samples, digest, dict(head["skipped"]))
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise DamagedList(path, str(error)) from error


def _mapped(path: Location) -> mmap.mmap:
    with spool.opened("samples", path) if isinstance(path, Url) else open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class DamagedList(CacheError):
    def __init__(self, path: Location, reason: str) -> None:
        remedy = "Restore it from a copy, or run `logitcache check --repair` and then `logitcache save`."
        super().__init__(f"The sample list {path} is damaged: {reason}. {remedy}", "samples")
        self.path = path


def read_all(folder: Location, first: str) -> list[Segment]:
    lists = {path.name: path for path in inventory.below(folder, "samples")}
    if (name := f"000-{first}.bin") not in lists:
        raise CacheError(
            f"The sample list {folder / 'samples' / name} is missing. `logitcache save` makes it again.", "samples"
        )
    segments = [read(lists[name], "")]
    while paths := [
        path for name, path in lists.items() if re.fullmatch(rf"{len(segments):03}-[0-9a-f]{{16}}\.bin", name)
    ]:
        if len(paths) > 1:
            raise CacheError(
                f"{paths[0]} and {paths[1]} come from different `--append` runs on copies of this cache. "
                "Delete one, then run `logitcache check --repair` and `logitcache save --append`.",
                "samples",
            )
        segments.append(read(paths[0], segments[-1].digest))
    return segments


def all_samples(folder: Location, first: str) -> Samples:
    return Samples.join([segment.samples for segment in read_all(folder, first)])
