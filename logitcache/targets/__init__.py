"""Between what a teacher says and the few numbers that are stored of it.

Each kind of target is one file here, with a subclass of `TargetKind`.
"""

from typing import Any, TypeVar

from logitcache import plugins
from logitcache.cache.codec import Column, Columns
from logitcache.targets.kind import Records, TargetKind, TargetSpec, TeacherOutput

SEED = Column(name="seed", dtype="int32", width=1)
Kind = TypeVar("Kind", bound=TargetKind)


class Targets:
    """All the kinds of target in one cache."""

    def __init__(self, spec: TargetSpec) -> None:
        candidates = sorted(plugins.discover(__name__, TargetKind).values(), key=lambda kind: kind.position)
        self.kinds: list[TargetKind] = [kind for candidate in candidates if (kind := candidate.of(spec))]

    def find(self, wanted: type[Kind]) -> Kind | None:
        return next((kind for kind in self.kinds if isinstance(kind, wanted)), None)

    def columns(self) -> list[Column]:
        return [SEED, *(column for kind in self.kinds for column in kind.columns())]

    def describe(self) -> str:
        return " and ".join(kind.describe() for kind in self.kinds)

    def encode(self, output: TeacherOutput) -> Records:
        return {name: values for kind in self.kinds for name, values in kind.encode(output).items()}

    def summarised(self, columns: Columns) -> Columns:
        """The columns, with the stored classes' probabilities in one form for softmax and sigmoid."""
        return columns | {name: values for kind in self.kinds for name, values in kind.summary(columns).items()}

    def decode(self, records: Records, tail: str = "shaped") -> TeacherOutput:
        fields: dict[str, Any] = {}
        for kind in self.kinds:
            fields |= kind.decode(records, tail)
        return TeacherOutput(**fields)
