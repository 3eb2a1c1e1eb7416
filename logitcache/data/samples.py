"""A list of samples as a few flat arrays, so that millions cost no Python objects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, overload

import numpy as np

from logitcache.data.names import canonical, natural_order
from logitcache.files import checksum

ROW = np.dtype(
    [
        ("hash", "<u8"),  # of the file's bytes
        ("offset", "<i8"),  # as the source listed it; -1 if it needs none
        ("bytes", "<u4"),
        ("height", "<u4"),  # upright, at full size
        ("width", "<u4"),
        ("label", "<i4"),  # an index into `Samples.classes`, or -1
        ("origin", "<u4"),  # which folder or archive holds it
        ("jpeg", "<u4"),  # see decode.Header
    ]
)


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

    @classmethod
    def of(cls, rows: np.ndarray, keys: Sequence[str], labels: Sequence[str | None]) -> Self:
        names = {label for label in labels if label is not None}
        classes = natural_order(names)
        numbers = {canonical(name): n for n, name in enumerate(classes)}
        index: dict[str | None, int] = {None: -1, **{name: numbers[canonical(name)] for name in names}}
        rows = rows.copy()
        rows["label"] = [index[label] for label in labels]
        return cls(rows, Keys.of(keys), classes)

    @classmethod
    def join(cls, parts: Sequence["Samples"]) -> "Samples":
        if len(parts) == 1:
            return parts[0]
        classes = natural_order(name for part in parts for name in part.classes)
        numbers = {canonical(name): n for n, name in enumerate(classes)}
        rows = np.concatenate([part.rows for part in parts])
        rows["label"] = np.concatenate([part.labels(numbers) for part in parts])
        starts = np.cumsum([0] + [len(part.keys.text) for part in parts])
        ends = np.concatenate([part.keys.ends + start for part, start in zip(parts, starts)])
        return cls(rows, Keys(np.concatenate([part.keys.text for part in parts]), ends), classes)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: np.ndarray) -> Self:
        """The samples at these positions, or under this mask. The class list stays whole."""
        positions = np.arange(len(self))[chosen]
        return replace(self, rows=self.rows[positions], keys=Keys.of([self.keys[n] for n in positions.tolist()]))

    def label_table(self, index: dict[str, int]) -> np.ndarray:
        """Turns the `label` column into another numbering, given by canonical class name; -1 where there is none."""
        return np.array([index.get(canonical(name), -1) for name in self.classes] + [-1], np.int64)

    def labels(self, index: dict[str, int]) -> np.ndarray:
        return self.label_table(index)[self.rows["label"]]

    def digest(self) -> str:
        """Identifies the images and their order, whatever they are called."""
        return checksum(np.ascontiguousarray(self.rows["hash"]))

    def short_side(self) -> int:
        rows = self.rows[:: max(1, len(self) // 10_000)]
        return int(np.median(np.minimum(rows["height"], rows["width"])))

    def held_out(self, fraction: float) -> np.ndarray:
        """The labelled samples whose content hash puts them in the validation share."""
        return in_share(self.rows["hash"], fraction) & (self.rows["label"] >= 0)


def in_share(hashes: Any, fraction: float) -> np.ndarray:
    return hashes & np.uint64(0xFFFFFFFF) < fraction * 2**32  # the high bits set the order of the list
