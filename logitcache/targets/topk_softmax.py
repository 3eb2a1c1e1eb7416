"""The k likeliest classes with their probabilities, and the log of the mass that they leave out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from logitcache.cache.codec import Column, Columns
from logitcache.late import torch
from logitcache.targets.kind import Distance, Records, TargetKind, TargetSpec, TeacherOutput

if TYPE_CHECKING:
    from torch import Tensor

IMPOSSIBLE = -3e4  # a log-probability that is zero at any temperature, yet safe to multiply by zero, also in fp16
RIDGE = 0.01  # relative to the mean squared length of the head's rows
# The stored classes' excess over the tail is mostly a sign of what is in the picture; its size is noisy, and is shrunk.
GAIN, OFFSET = 0.7, 2.1


class TopKSoftmax(TargetKind):
    position = 0

    def __init__(self, spec: TargetSpec) -> None:
        self.topk = spec.topk
        self.classes = spec.classes
        self._known = spec.known()
        self._head = spec.head
        self._placed: dict[torch.device, tuple[Tensor, Tensor | None]] = {}

    @classmethod
    def of(cls, spec: TargetSpec) -> Self | None:
        return cls(spec) if spec.topk and not spec.multi_label else None

    def columns(self) -> list[Column]:
        return [
            index_column(self.classes, self.topk),
            Column(name="probs", dtype="float16", width=self.topk, descending=True),
            Column(name="log_tail", dtype="float16", width=1),
        ]

    def describe(self) -> str:
        return f"top {self.topk} of {self.classes:,} classes"

    def encode(self, output: TeacherOutput) -> Records:
        log_probs = output.log_probs
        assert log_probs is not None
        top, indices = log_probs.topk(self.topk, dim=1)
        probs = top.exp().half()
        # A probability that rounds to 0 counts as tail.
        tail = log_probs.scatter(1, indices, torch.where(probs > 0, -torch.inf, top)).logsumexp(1, keepdim=True)
        return {"indices": indices, "probs": probs, "log_tail": tail.clamp(IMPOSSIBLE, 0).half()}

    def decode(self, records: Records, tail: str) -> dict[str, Any]:
        return {"log_probs": self.log_probs(records, shaped=tail == "shaped")}

    def distance(self, records: Records, output: TeacherOutput) -> Distance:
        """sum|p - q| / sum max(p, q), over the stored classes."""
        assert output.log_probs is not None
        log_probs = output.log_probs.cpu()
        indices, stored = records["indices"].long(), records["probs"].float()
        probs = log_probs.exp().nan_to_num(0)
        now = probs.gather(1, indices)
        gap = (now - stored).abs()
        # The best probabilities must agree too, or a likelier class may have come in from outside the top k.
        best_gap = (probs.topk(self.topk).values - stored).abs()
        views = torch.maximum(gap, best_gap).sum(1) / torch.maximum(now, stored).sum(1).clamp(min=1e-9)
        swapped = float((log_probs.topk(self.topk).indices != indices).sum())
        return Distance(views, {"error": (float(gap.sum()), gap.numel()), "diff_rate": (swapped, gap.numel())})

    def validate(self, columns: Columns) -> None:
        indices, bits = columns["indices"], columns["probs"].view("<u2")
        # As integers, the fp16 values from 0 to 1 are 0 to 0x3C00.
        if indices.min() < 0 or indices.max() >= self.classes or bits.max() > 0x3C00:
            raise ValueError("it holds impossible classes or probabilities")

    def summary(self, columns: Columns) -> Columns:
        retained = 1 - np.exp(columns["log_tail"][:, 0].astype(np.float32))
        return {"probs": columns["probs"], "log_tail": columns["log_tail"], "retained": retained}

    def log_probs(self, records: Records, shaped: bool = True) -> Tensor:
        """float32 [B, C], normalised only up to fp16's rounding."""
        indices, probs, log_tail = records["indices"].long(), records["probs"].float(), records["log_tail"].float()
        with torch.autocast("cpu" if probs.is_meta else probs.device.type, enabled=False):
            known, head = self._on(probs.device)
            stored = probs > 0
            in_tail = known.repeat(len(probs), 1).scatter_(1, indices, ~stored) & known
            tail = log_tail - in_tail.sum(1, keepdim=True).clamp(min=1).log()
            top = probs.log()
            if shaped and head is not None:
                guess = _regress(
                    head, indices, torch.where(stored, GAIN * (top - tail.clamp(min=-100)) + OFFSET, 0), stored
                )
                guess = log_tail + guess.masked_fill(~in_tail, IMPOSSIBLE).log_softmax(1)
                # No class outside the top k was likelier than the last one in it: a soft minimum.
                guess = -torch.logaddexp(-guess, -torch.where(stored[:, -1:], top[:, -1:], 0).maximum(tail))
                tail = log_tail + guess.masked_fill(~in_tail, IMPOSSIBLE).log_softmax(1)
            dense = torch.where(in_tail, tail, IMPOSSIBLE)
            return dense.scatter(1, indices, torch.where(stored, top, dense.gather(1, indices))).clamp(min=IMPOSSIBLE)

    def _on(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        if device not in self._placed:
            head = None if self._head is None else torch.tensor(self._head).to(device, torch.float32)
            self._placed[device] = torch.tensor(self._known).to(device), head
        return self._placed[device]


def index_column(classes: int, topk: int) -> Column:
    return Column(name="indices", dtype="int16" if classes <= 32768 else "int32", width=topk)


def _regress(head: Tensor, indices: Tensor, excess: Tensor, stored: Tensor) -> Tensor:
    """Every class's logit, for the shortest feature vector that explains the stored classes' excess over the tail."""
    rows = head[indices] * stored[..., None]  # [B, k, D]
    gram = rows @ rows.mT
    gram.diagonal(dim1=1, dim2=2).add_(RIDGE)  # `unit_head` has scaled the rows
    lower = torch.linalg.cholesky_ex(gram).L  # `solve` may go through MAGMA, which cannot be captured in a CUDA graph
    halfway = torch.linalg.solve_triangular(lower, excess[..., None], upper=False)
    weights = torch.linalg.solve_triangular(lower.mT, halfway, upper=True)
    return (weights.mT @ rows).squeeze(1) @ head.T


def unit_head(weight: Tensor, known: Tensor) -> np.ndarray:
    """Classifier rows as stored: centred, and of unit mean squared length so that fp16 holds them well."""
    centred = (weight.double() - weight[known].double().mean(0)) * known[:, None]
    return (centred / centred[known].square().sum(1).mean().sqrt().clamp(min=1e-30)).half().numpy()


def soften(log_probs: Tensor, temperature: float) -> Tensor:
    """Log-probabilities at another temperature."""
    if not 0 < temperature < float("inf"):
        raise ValueError(f"The temperature must be above 0, not {temperature}.")
    scaled = (log_probs / temperature).masked_fill(log_probs <= IMPOSSIBLE, IMPOSSIBLE)
    return scaled.log_softmax(1).clamp(min=IMPOSSIBLE)
