"""Between what a teacher says and the few numbers that are stored of it."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

IMPOSSIBLE = -3e4  # a log-probability that is zero at any temperature, yet safe to multiply by zero, also in fp16
RIDGE = 0.01  # relative to the mean squared length of the head's rows
# The stored classes' excess over the tail is mostly a sign of what is in the picture; its size is noisy, and is shrunk.
GAIN, OFFSET = 0.7, 2.1


class Answer(NamedTuple):
    """What a teacher says about a batch, in float32."""

    log_probs: Tensor | None  # [B, C] at temperature 1; None from a headless teacher
    embeddings: Tensor | None = None  # [B, D]
    layers: Mapping[str, Tensor] = MappingProxyType({})  # outputs of a live teacher's inner layers


def columns(answer: Answer, topk: int, embeddings: str | None) -> dict[str, Tensor]:
    """`embeddings` is the format to store them in."""
    stored = {} if answer.log_probs is None else compress(answer.log_probs, topk)
    if answer.embeddings is None:
        return stored
    # Each is divided by its own peak, so that neither format overflows or runs out of small numbers.
    scale = answer.embeddings.abs().amax(1, keepdim=True).clamp(min=1e-30) / (127 if embeddings == "int8" else 1)
    values = answer.embeddings / scale
    values = values.round().to(torch.int8) if embeddings == "int8" else values.half()
    return stored | {"embedding": values, "embedding_scale": scale}


def embeddings(records: dict[str, Tensor]) -> Tensor:
    return records["embedding"].float() * records["embedding_scale"]


def compress(log_probs: Tensor, topk: int) -> dict[str, Tensor]:
    top, indices = log_probs.topk(topk, dim=1)
    probs = top.exp().half()
    # A probability that rounds to 0 counts as tail.
    tail = log_probs.scatter(1, indices, torch.where(probs > 0, -torch.inf, top)).logsumexp(1, keepdim=True)
    return {"indices": indices, "probs": probs, "log_tail": tail.clamp(IMPOSSIBLE, 0).half()}


class Rebuilder:
    """Makes whole distributions from records, on the records' device and with no host synchronisation."""

    def __init__(self, classes: int, absent: Sequence[int] = (), head: np.ndarray | None = None) -> None:
        """`head` holds the teacher's centred classifier rows, and gives the tail its shape."""
        self._known = torch.ones(classes, dtype=torch.bool)
        self._known[list(absent)] = False
        self._head = None if head is None else torch.tensor(head)
        self._placed: dict[torch.device, tuple[Tensor, Tensor | None]] = {}

    def log_probs(self, records: dict[str, Tensor], shaped: bool = True) -> Tensor:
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
            head = None if self._head is None else self._head.to(device, torch.float32)
            self._placed[device] = self._known.to(device), head
        return self._placed[device]


def _regress(head: Tensor, indices: Tensor, excess: Tensor, stored: Tensor) -> Tensor:
    """Every class's logit, for the shortest feature vector that explains the stored classes' excess over the tail."""
    rows = head[indices] * stored[..., None]  # [B, k, D]
    gram = rows @ rows.mT
    gram.diagonal(dim1=1, dim2=2).add_(RIDGE)  # `unit_head` has scaled the rows
    weights = torch.linalg.solve_ex(gram, excess[..., None]).result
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
