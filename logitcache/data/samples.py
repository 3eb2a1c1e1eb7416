"""A list of samples as a few flat arrays, so that millions cost no Python objects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, overload

import numpy as np

from logitcache.config.recipe import DataFacts
from logitcache.data.class_names import canonical, natural_order
from logitcache.data.tags import Label, Tags, classes_in, names_of
from logitcache.files import checksum

ROW = np.dtype(
    [
        ("hash", "<u8"),  # of the file's bytes
        ("offset", "<i8"),  # as the source listed it; -1 if it needs none
        ("bytes", "<u4"),
        ("height", "<u4"),  # upright, at full size
        ("width", "<u4"),
        ("label", "<i4"),  # an index into `Samples.classes`, or into `tag_sets` if there are any; or -1
        ("origin", "<u4"),  # which folder or archive holds it
        ("detail", "<u4"),  # see decode.Header
    ]
)
HAS_SOUND = 1 << 31
LOST_ON_WHITE = 16  # the `detail` of an image whose transparency is not shown on white


PADDING, UNLABELLED = -1, -2  # in a row of tags


class Keys(Sequence[str]):
    """Strings stored end to end."""

    def __init__(self, text: np.ndarray, ends: np.ndarray) -> None:
        self.text = text
        self.ends = ends

    @classmethod
    def of(cls, keys: Sequence[str]) -> Self:
        encoded = [key.encode(errors="surrogateescape") for key in keys]
        return cls(np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([len(key) for key in encoded], dtype="<i8"))

    def __len__(self) -> int:
        return len(self.ends)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[n] for n in position]
        start = self.ends[position - 1] if position else 0
        return self.text[start : self.ends[position]].tobytes().decode(errors="surrogateescape")

    def __iter__(self) -> Iterator[str]:
        text, start = memoryview(self.text), 0  # type: ignore[arg-type]
        for first in range(0, len(self), 65536):
            for end in self.ends[first : first + 65536].tolist():
                yield str(text[start:end], errors="surrogateescape")
                start = end

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(other) == len(self) and all(a == b for a, b in zip(self, other))

    def __repr__(self) -> str:
        return f"<{len(self):,} keys: {self[:3]}...>"


@dataclass(frozen=True)
class Samples:
    rows: np.ndarray  # of dtype ROW
    keys: Keys
    classes: list[str]  # the data's own class names
    tag_sets: np.ndarray | None = (
        None  # of multi-label data: int32 [sets, most tags], indices into `classes` or PADDING
    )

    @classmethod
    def of(cls, rows: np.ndarray, keys: Sequence[str], labels: Sequence[Label]) -> Self:
        distinct = set(labels) - {None}
        names = classes_in(distinct)
        classes = natural_order(names)
        numbers = {canonical(name): n for n, name in enumerate(classes)}
        places = {name: numbers[canonical(name)] for name in names}
        index: dict[Label, int] = {None: -1}
        tag_sets = None
        if any(isinstance(label, Tags) for label in distinct):
            ordered = sorted(distinct, key=names_of)
            index |= {label: number for number, label in enumerate(ordered)}
            tag_sets = np.full((len(ordered), max(1, *(len(names_of(label)) for label in ordered))), PADDING, "<i4")
            for row, label in zip(tag_sets, ordered):
                row[: len(names_of(label))] = [places[name] for name in names_of(label)]
        else:
            index |= places.items()
        rows = rows.copy()
        rows["label"] = [index[label] for label in labels]
        return cls(rows, Keys.of(keys), classes, tag_sets)

    @classmethod
    def join(cls, parts: Sequence["Samples"]) -> "Samples":
        if len(parts) == 1:
            return parts[0]
        classes = natural_order(name for part in parts for name in part.classes)
        numbers = {canonical(name): n for n, name in enumerate(classes)}
        rows = np.concatenate([part.rows for part in parts])
        tag_sets = None
        if any(part.is_tagged for part in parts):
            tables = [part.tag_table(numbers)[:-1] for part in parts]
            width = max(table.shape[1] for table in tables)
            padded = [np.pad(table, [(0, 0), (0, width - table.shape[1])], constant_values=PADDING) for table in tables]
            tag_sets = np.concatenate(padded)
            firsts = np.repeat(np.cumsum([0, *map(len, tables)])[:-1], list(map(len, parts)))
            rows["label"] += np.where(rows["label"] >= 0, firsts, 0).astype(np.int32)
        else:
            rows["label"] = np.concatenate([part.labels(numbers) for part in parts])
        starts = np.cumsum([0] + [len(part.keys.text) for part in parts])
        ends = np.concatenate([part.keys.ends + start for part, start in zip(parts, starts)])
        return cls(rows, Keys(np.concatenate([part.keys.text for part in parts]), ends), classes, tag_sets)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: np.ndarray) -> Self:
        """The samples at these positions, or under this mask. The class list stays whole."""
        positions = np.arange(len(self))[chosen]
        return replace(self, rows=self.rows[positions], keys=Keys.of([self.keys[n] for n in positions.tolist()]))

    def without_labels(self) -> Self:
        rows = self.rows.copy()
        rows["label"] = -1
        return replace(self, rows=rows, classes=[], tag_sets=None)

    @property
    def is_tagged(self) -> bool:
        return self.tag_sets is not None

    def class_places(self, index: dict[str, int]) -> np.ndarray:
        """Each of `classes` in another numbering, which is given by canonical class name; -1 where there is none."""
        return np.array([index.get(canonical(name), -1) for name in self.classes], np.int64)

    def label_table(self, index: dict[str, int]) -> np.ndarray:
        """Turns the `label` column into that numbering. It gives -1 unless the sample has exactly one class there."""
        table = self.tag_table(index)
        return np.where((table >= 0).sum(1) == 1, table.max(1), -1).astype(np.int64)

    def tag_table(self, index: dict[str, int]) -> np.ndarray:
        """Turns the `label` column into rows of classes in that numbering, filled with PADDING or UNLABELLED."""
        places = np.append(self.class_places(index), PADDING).astype("<i4")
        if self.tag_sets is None:  # an image of a class that the numbering lacks is unlabelled
            return np.where(places >= 0, places, UNLABELLED)[:, None]
        return np.pad(places[self.tag_sets], [(0, 1), (0, 0)], constant_values=UNLABELLED)

    def tags(self, index: dict[str, int]) -> np.ndarray:
        return self.tag_table(index)[self.rows["label"]]

    def labelled(self, index: dict[str, int]) -> np.ndarray:
        """A mask of the samples that have a label in that numbering. Having none of the tags is a label."""
        return (self.tag_table(index)[:, 0] != UNLABELLED)[self.rows["label"]]

    def labels(self, index: dict[str, int]) -> np.ndarray:
        return self.label_table(index)[self.rows["label"]]

    def label_names(self) -> list[Label]:
        """Each sample's label, as `of` takes them."""
        distinct: list[Label] = [*self.classes]
        if self.tag_sets is not None:
            distinct = [Tags.of(self.classes[n] for n in row if n != PADDING) for row in self.tag_sets.tolist()]
        return [distinct[n] if n >= 0 else None for n in self.rows["label"].tolist()]

    def digest(self) -> str:
        """Identifies the images and their order, whatever they are called."""
        return checksum(np.ascontiguousarray(self.rows["hash"]))

    def facts(self) -> DataFacts:
        rows = self.rows[:: max(1, len(self) // 10_000)]
        heights, widths = rows["height"].clip(1), rows["width"].clip(1)
        low, high = np.quantile(widths / heights, [0.02, 0.98]).tolist()
        seconds = float(np.quantile(milliseconds(rows), 0.95)) / 1000
        return DataFacts(len(self), int(np.median(np.minimum(heights, widths))), (low, high), seconds)

    def held_out(self, fraction: float) -> np.ndarray:
        """The labelled samples whose content hash puts them in the validation share."""
        return in_share(self.rows["hash"], fraction) & (self.rows["label"] >= 0)


def several_hot(tags: np.ndarray, classes: int) -> np.ndarray:
    """Rows of tags as int8 [n, classes] of 0 and 1. The row of an unlabelled sample is all -1."""
    hot = np.zeros((len(tags), classes), np.int8)
    rows, columns = np.nonzero(tags >= 0)
    hot[rows, tags[rows, columns]] = 1
    hot[tags[:, 0] == UNLABELLED] = -1
    return hot


def in_share(hashes: Any, fraction: float) -> np.ndarray:
    return hashes & np.uint64(0xFFFFFFFF) < fraction * 2**32  # the high bits set the order of the list


def share_that_holds(hashes: np.ndarray, count: int) -> float:
    """The smallest fraction with so many of these `in_share`."""
    return (int(np.partition(hashes & np.uint64(0xFFFFFFFF), count - 1)[count - 1]) + 1) / 2**32


def milliseconds(rows: Any) -> np.ndarray:
    """The lengths of sounds or videos."""
    return rows["detail"].astype(np.int64) % HAS_SOUND


def is_silent(rows: np.ndarray) -> np.ndarray:
    """Which videos have no sound track, or a silent one."""
    return rows["detail"] < HAS_SOUND
