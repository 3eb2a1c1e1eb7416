"""Of classes that each stand alone: the k likeliest with their log-odds, and the mean probability of the others."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from logitcache.cache.codec import Column, Columns
from logitcache.late import torch
from logitcache.targets.kind import Distance, Records, TargetKind, TargetSpec, TeacherOutput
from logitcache.targets.topk_softmax import IMPOSSIBLE, index_column

if TYPE_CHECKING:
    from torch import Tensor

FP16_ROUNDING = 2.0**-11  # relative


class TopKSigmoid(TargetKind):
    """Log-odds are stored because fp16 would round a probability of 0.9998 to 1, which no temperature softens."""

    position = 0

    def __init__(self, spec: TargetSpec) -> None:
        self.topk = spec.topk
        self.classes = spec.classes
        self._others = spec.classes - len(spec.absent) - spec.topk
        self._known = spec.known()
        self._placed: dict[torch.device, Tensor] = {}

    @classmethod
    def of(cls, spec: TargetSpec) -> Self | None:
        return cls(spec) if spec.topk and spec.multi_label else None

    def columns(self) -> list[Column]:
        return [
            index_column(self.classes, self.topk),
            Column(name="log_odds", dtype="float16", width=self.topk),
            Column(name="rest_log_odds", dtype="float16", width=1),
        ]

    def describe(self) -> str:
        return f"top {self.topk} sigmoids of {self.classes:,} classes"

    def encode(self, output: TeacherOutput) -> Records:
        log_odds = output.log_odds
        assert log_odds is not None
        top, indices = log_odds.topk(self.topk, dim=1)
        rest = mean_log_odds(log_odds.scatter(1, indices, -torch.inf), 1)[:, None]
        return {"indices": indices, "log_odds": _half(top), "rest_log_odds": _half(rest)}

    def decode(self, records: Records, tail: str) -> dict[str, Any]:
        return {"log_odds": self.log_odds(records)}

    def log_odds(self, records: Records) -> Tensor:
        """float32 [B, C]. Each class outside the top k gets the mean probability of those classes."""
        indices = records["indices"].long()
        if indices.device not in self._placed:
            self._placed[indices.device] = torch.tensor(self._known).to(indices.device)
        dense = torch.where(self._placed[indices.device], records["rest_log_odds"].float(), IMPOSSIBLE)
        return dense.scatter(1, indices, records["log_odds"].float())

    def distance(self, records: Records, output: TeacherOutput) -> Distance:
        """sum|p - q| / sum max(p, q) over the stored classes, at temperature 2 and beyond what storing rounds away."""
        assert output.log_odds is not None
        log_odds = output.log_odds.cpu().nan_to_num(IMPOSSIBLE)
        indices, stored = records["indices"].long(), records["log_odds"].float()
        best = log_odds.topk(self.topk)
        # The best values must agree too, or a likelier class may have come in from outside the top k.
        now = torch.stack([log_odds.gather(1, indices), best.values])
        rounding = stored.abs() * FP16_ROUNDING
        unrounded = now - (now - stored).clamp(-rounding, rounding)
        soft, soft_stored = (unrounded / 2).sigmoid(), (stored / 2).sigmoid()
        views = (soft - soft_stored).abs().amax(0).sum(1) / soft.amax(0).maximum(soft_stored).sum(1).clamp(min=1e-30)
        error = float((now[0].sigmoid() - stored.sigmoid()).abs().sum())
        swapped = float((best.indices != indices).sum())
        return Distance(views, {"error": (error, stored.numel()), "diff_rate": (swapped, stored.numel())})

    def validate(self, columns: Columns) -> None:
        indices = columns["indices"]
        finite = np.isfinite(columns["log_odds"]).all() and np.isfinite(columns["rest_log_odds"]).all()
        if indices.min() < 0 or indices.max() >= self.classes or not finite:
            raise ValueError("it holds impossible classes or probabilities")

    def summary(self, columns: Columns) -> Columns:
        top, rest = (torch.tensor(columns[name]).float() for name in ("log_odds", "rest_log_odds"))
        stored = [columns[column.name] for column in self.columns()]
        is_gap = torch.from_numpy(~np.hstack(stored).any(1, keepdims=True))  # a record of zeros
        probs = top.sigmoid().masked_fill(is_gap, 0)
        tail = (rest.sigmoid() * self._others).masked_fill(is_gap, 0)
        return {
            "probs": probs.half().numpy(),
            "log_tail": tail.log().clamp(min=IMPOSSIBLE).half().numpy(),
            "retained": 1 - (tail / (tail + probs.sum(1, keepdim=True)).clamp(min=1e-30))[:, 0].numpy(),
        }


def _half(log_odds: Tensor) -> Tensor:
    return log_odds.clamp(IMPOSSIBLE, -IMPOSSIBLE).half()


def mean_log_odds(log_odds: Tensor, dim: int) -> Tensor:
    """The log-odds of the mean probability along `dim`. Entries of -inf do not count, and alone they give -inf."""
    absent = log_odds == -torch.inf
    yes = torch.nn.functional.logsigmoid(log_odds).masked_fill(absent, -torch.inf).logsumexp(dim)
    no = torch.nn.functional.logsigmoid(-log_odds).masked_fill(absent, -torch.inf).logsumexp(dim)
    return (yes - no).masked_fill(absent.all(dim), -torch.inf)


def two_outcome_kl(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(teacher, student) for each class, from finite log-odds."""
    logsigmoid = torch.nn.functional.logsigmoid
    yes = teacher.sigmoid() * (logsigmoid(teacher) - logsigmoid(student))
    no = (-teacher).sigmoid() * (logsigmoid(-teacher) - logsigmoid(-student))
    return yes + no


def soften(log_odds: Tensor, temperature: float) -> Tensor:
    """Finite log-odds at another temperature. An impossible class stays so."""
    if not 0 < temperature < float("inf"):
        raise ValueError(f"The temperature must be above 0, not {temperature}.")
    return (log_odds / temperature).masked_fill(log_odds <= IMPOSSIBLE, IMPOSSIBLE)


def chosen(log_odds: Tensor) -> Tensor:
    """bool [B, C]: the classes that are likelier than not, and always the likeliest."""
    return (log_odds > 0).scatter(1, log_odds.argmax(1, keepdim=True), True)


def overlap(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of two masks: how many tags both have, and how many either has."""
    return (first & second).sum(1), (first | second).sum(1)
