"""What a teacher says, and the contract of each way to store it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from logitcache.cache.codec import Column, Columns

if TYPE_CHECKING:
    from torch import Tensor

Records = dict[str, "Tensor"]  # by column: [views, width]


class TeacherOutput(NamedTuple):
    """What a teacher says about a batch, in float32."""

    log_probs: Tensor | None = None  # [B, C] at temperature 1
    embeddings: Tensor | None = None  # [B, D]
    layers: Mapping[str, Tensor] = MappingProxyType({})  # outputs of a live teacher's inner layers
    log_odds: Tensor | None = None  # [B, C]: what a multi-label teacher gives instead of `log_probs`

    @property
    def logits(self) -> Tensor | None:
        """Whichever of `log_probs` and `log_odds` it has."""
        return self.log_probs if self.log_odds is None else self.log_odds


@dataclass(frozen=True)
class TargetSpec:
    """What a cache stores of its teacher. Each kind of target reads from this whether it takes part."""

    topk: int = 0
    classes: int = 0
    absent: Sequence[int] = ()  # classes that no teacher knows
    embeddings: str | None = None  # their format
    embedding_size: int = 0
    head: np.ndarray | None = None  # the teacher's centred classifier rows, which shape the tail
    multi_label: bool = False  # each class has a sigmoid of its own

    def known(self) -> np.ndarray:
        """A mask of the classes that are not `absent`."""
        return ~np.isin(np.arange(self.classes), self.absent)


class Distance(NamedTuple):
    """How far a teacher's present output is from its records."""

    views: Tensor  # [B]: 0 if they are equal, near 1 for another picture
    figures: dict[str, tuple[float, int]]  # by field of `CheckResult`: a sum, and the count to divide it by


class TargetKind(ABC):
    """One way to store a part of a teacher's output. Each file of this package with a subclass is one."""

    position: ClassVar[int]  # the kinds' columns come in this order, which is part of the format

    @classmethod
    @abstractmethod
    def of(cls, spec: TargetSpec) -> Self | None:
        """None if such a cache holds none of this kind."""

    @abstractmethod
    def columns(self) -> list[Column]: ...

    @abstractmethod
    def describe(self) -> str:
        """A few words for a message."""

    @abstractmethod
    def encode(self, output: TeacherOutput) -> Records:
        """Like `decode`, it runs on the tensors' device and never waits for it."""

    @abstractmethod
    def decode(self, records: Records, tail: str) -> dict[str, Any]:
        """Its fields of a `TeacherOutput`."""

    @abstractmethod
    def distance(self, records: Records, output: TeacherOutput) -> Distance: ...

    def validate(self, columns: Columns) -> None:  # noqa: B027
        """Raises ValueError for stored values that `encode` cannot have given."""

    def summary(self, columns: Columns) -> Columns:
        """For a kind that ranks classes: `probs` [n, k], `log_tail` [n, 1], and the share that is `retained` [n]."""
        return {}
