"""The teacher's pooled embedding, in fp16 or int8 with a scale for each view."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from logitcache.cache.codec import Column
from logitcache.late import torch
from logitcache.targets.kind import Distance, Records, TargetKind, TargetSpec, TeacherOutput

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Embeddings(TargetKind):
    position = 1

    form: str  # "fp16" or "int8"
    size: int

    @classmethod
    def of(cls, spec: TargetSpec) -> Self | None:
        return cls(spec.embeddings, spec.embedding_size) if spec.embeddings else None

    def columns(self) -> list[Column]:
        return [
            Column(name="embedding", dtype="int8" if self.form == "int8" else "float16", width=self.size),
            Column(name="embedding_scale", dtype="float32", width=1),
        ]

    def describe(self) -> str:
        return f"{self.form} embeddings of {self.size:,}"

    def encode(self, output: TeacherOutput) -> Records:
        assert output.embeddings is not None
        # Each is divided by its own peak, so that neither format overflows or runs out of small numbers.
        peak = output.embeddings.abs().amax(1, keepdim=True).clamp(min=1e-30)
        scale = peak / (127 if self.form == "int8" else 1)
        values = output.embeddings / scale
        values = values.round().to(torch.int8) if self.form == "int8" else values.half()
        return {"embedding": values, "embedding_scale": scale}

    def decode(self, records: Records, tail: str) -> dict[str, Any]:
        return {"embeddings": self.values(records)}

    def values(self, records: Records) -> Tensor:
        return records["embedding"].float() * records["embedding_scale"]

    def distance(self, records: Records, output: TeacherOutput) -> Distance:
        """|a - b| / max(|a|, |b|), beyond what storing it has rounded away."""
        assert output.embeddings is not None
        now, stored = output.embeddings.cpu().nan_to_num(0), self.values(records)
        gap = (now - stored).abs()
        length = now.norm(dim=1).maximum(stored.norm(dim=1)).clamp(min=1e-30)
        error = float((gap.norm(dim=1) / length).sum())
        if self.form == "int8":
            gap = (gap - records["embedding_scale"] / 2).clamp(min=0)
        return Distance(gap.norm(dim=1) / length, {"embedding_error": (error, len(now))})
