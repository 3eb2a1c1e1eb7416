"""What `compare` has measured, and which models are worth picking."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from logitcache.console import size_text
from logitcache.errors import counted


@dataclass(frozen=True)
class Candidate:
    model: str
    """As it was given."""
    top1: float | None
    """In percent. None with no labels."""
    agreement: float | None
    """With no labels: how often its top class is the teacher's, in percent."""
    latency_ms: float
    """The median at batch 1."""
    quartiles_ms: tuple[float, float]
    calls: int
    """How many were timed."""
    bytes: int
    macs: int | None
    """None for a file from version 0.1.0, which does not state them."""
    runtime: str
    precision: str
    img_size: tuple[int, int]
    unbeaten: bool = False
    """No other model is at least as good in both accuracy and latency, and better in one."""
    map: float | None = None
    """Mean average precision, for a multi-label model."""
    false_accepts: float | None = None
    """Of the images that belong to its catch-all class, the percent that got another."""

    @property
    def score(self) -> float | None:
        return next((each for each in (self.map, self.top1, self.agreement) if each is not None), None)


@dataclass(frozen=True)
class CompareResult:
    models: list[Candidate]
    """In the order given."""
    best: str | None
    """The most accurate model within the budget. None if none fits, or there are no images to score on."""
    budget_ms: float | None
    ranked_by: str | None
    """`top1`; `map` for tags; or `agreement` with no labels."""
    images: int
    scored_on: str | None
    """Which images those are, in words."""
    threads: int
    processor: str
    clock: str = "wall"
    """`cpu` if the machine was busy, so that the latencies are CPU time."""

    @property
    def score_title(self) -> str:
        return {"agreement": "agreement", "map": "mAP"}.get(self.ranked_by or "", "top-1")

    def table(self) -> list[list[str]]:
        """Returns the titles, then a row for each model."""
        rows = [["model", self.score_title, "ms", "quartiles", "size", "M MACs", "input", "runs in", ""]]
        for each in self.models:
            marks = {"unbeaten": each.unbeaten, "best": each.model == self.best}
            rows.append(
                [
                    each.model,
                    "-" if each.score is None else f"{each.score:.2f}",
                    milliseconds(each.latency_ms),
                    " to ".join(map(milliseconds, each.quartiles_ms)),
                    size_text(each.bytes),
                    "-" if each.macs is None else f"{each.macs / 1e6:,.1f}",
                    "x".join(map(str, each.img_size)),
                    f"{each.runtime}, {each.precision}",
                    ", ".join(mark for mark, holds in marks.items() if holds),
                ]
            )
        if any(each.false_accepts is not None for each in self.models):
            shares = ("-" if each.false_accepts is None else f"{each.false_accepts:.1f}" for each in self.models)
            for row, cell in zip(rows, ["false accepts", *shares]):
                row.insert(2, cell)
        return rows

    def conditions(self) -> list[str]:
        fewest = min(each.calls for each in self.models)
        lines = [
            f"Latency is the median of at least {fewest:,} calls at batch 1, with {counted(self.threads, 'thread')} "
            f"of this machine's {self.processor}."
        ]
        if self.clock == "cpu":
            lines.append("The machine was busy, so it is CPU time: the waits for other jobs are left out.")
        if self.ranked_by:
            what = {"agreement": "Agreement with the teacher", "map": "mAP", "top1": "Top-1"}[self.ranked_by]
            lines.append(f"{what} is on {self.images:,} {self.scored_on}. No model beats an unbeaten one on both.")
        return lines

    def verdict(self) -> str:
        fastest = min(self.models, key=lambda each: each.latency_ms)
        if self.budget_ms is not None and fastest.latency_ms > self.budget_ms:
            time = milliseconds(fastest.latency_ms)
            return f"No model fits {self.budget_ms:g} ms. The fastest, {fastest.model}, takes {time} ms."
        if self.best is None:
            return "There are no images to score on, so no model is picked. Give --data or --cache."
        if self.budget_ms is None:
            return f"The most accurate is {self.best}. With --budget-ms, it is the best that fits."
        return f"The best within {self.budget_ms:g} ms is {self.best}."


def milliseconds(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def ranked(
    candidates: Sequence[Candidate],
    budget_ms: float | None,
    images: int,
    scored_on: str | None,
    threads: int,
    processor: str,
) -> CompareResult:
    """Either all of the candidates have a score, or none has."""
    if candidates[0].score is None:
        return CompareResult(list(candidates), None, budget_ms, None, images, scored_on, threads, processor)
    points = [(each.score or 0, -each.latency_ms) for each in candidates]  # more is better in both
    marked = []
    for each, own in zip(candidates, points):
        beaten = any(other != own and other[0] >= own[0] and other[1] >= own[1] for other in points)
        marked.append(replace(each, unbeaten=not beaten))
    fitting = [(own, each.model) for each, own in zip(marked, points) if each.latency_ms <= (budget_ms or math.inf)]
    best = max(fitting)[1] if fitting else None
    ranked_by = next(key for key in ("map", "top1", "agreement") if getattr(candidates[0], key) is not None)
    return CompareResult(marked, best, budget_ms, ranked_by, images, scored_on, threads, processor)
