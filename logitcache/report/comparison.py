"""The page of `compare`: accuracy against latency, and the table."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from logitcache import public
from logitcache.exporting.ranking import CompareResult
from logitcache.report.markup import COLOURS, Html, document, table, tag

WIDTH, HEIGHT, LEFT, TOP = 760, 340, 56, 16
GREY, GRID = "#6b7280", "#e5e7eb"
LINE, LETTER = 14, 6.6  # pixels that a label takes


@dataclass(frozen=True)
class Axes:
    """Latency on a logarithmic scale, and accuracy on a linear one."""

    fastest: float
    slowest: float
    lowest: float
    highest: float

    def x(self, latency: float) -> float:
        return round(LEFT + WIDTH * math.log(latency / self.fastest) / math.log(self.slowest / self.fastest), 1)

    def y(self, score: float) -> float:
        return round(TOP + HEIGHT * (self.highest - score) / (self.highest - self.lowest), 1)


def page(result: CompareResult) -> bytes:
    result = _without_folders(result)
    titles, *rows = result.table()
    plot = _plot(result) if result.ranked_by else Html()
    notes = [tag("p", line) for line in result.conditions()]
    title = "Accuracy against latency"
    return document(title, tag("h1", title), tag("h2", result.verdict()), plot, table(titles, rows), *notes)


def _without_folders(result: CompareResult) -> CompareResult:
    """Models that then have the same name are numbered."""
    short = {each.model: public.name(each.model) for each in result.models}
    counts = Counter(short.values())
    names = {path: own if counts[own] == 1 else f"{own} ({n})" for n, (path, own) in enumerate(short.items(), 1)}
    kind, of, data = (result.scored_on or "").partition("images of ")
    models = [replace(each, model=names[each.model]) for each in result.models]
    return replace(result, models=models, best=names.get(result.best or ""), scored_on=kind + of + public.name(data))


def _plot(result: CompareResult) -> Html:
    times = [time for each in result.models for time in each.quartiles_ms]
    if result.budget_ms:
        times.append(result.budget_ms)
    scores = [each.score or 0 for each in result.models]
    margin = max(np.ptp(scores) / 8, 0.5)
    axes = Axes(min(times) / 1.3, max(times) * 1.3, min(scores) - margin, max(scores) + margin)
    marks = _grid(axes, result.score_title)
    if result.budget_ms:
        x = axes.x(result.budget_ms)
        marks.append(tag("path", d=f"M{x} {TOP}v{HEIGHT}", stroke=COLOURS[1], stroke_dasharray="5 4"))
        label = f"budget: {result.budget_ms:g} ms"
        side = {"x": x - 5, "text_anchor": "end"} if x > LEFT + WIDTH / 2 else {"x": x + 5}
        marks.append(tag("text", label, y=TOP + HEIGHT - 6, fill=COLOURS[1], **side))
    front = sorted((axes.x(each.latency_ms), axes.y(each.score or 0)) for each in result.models if each.unbeaten)
    steps = "".join(f"H{x}V{y}" for x, y in front[1:])
    marks.append(tag("path", d=f"M{front[0][0]} {front[0][1]}{steps}", fill="none", stroke=COLOURS[0], opacity=0.3))
    marks += _points(result, axes)
    legend = "Blue models are unbeaten, and the best has a ring. Bars span the quartiles of the latency."
    picture = tag("svg", *marks, width=LEFT + WIDTH + 20, height=TOP + HEIGHT + 44, role="img", style="font-size:12px")
    return tag("div", picture, tag("p", legend))


def _grid(axes: Axes, title: str) -> list[Html]:
    marks, bottom = [], TOP + HEIGHT
    span = axes.slowest / axes.fastest
    digits = (1,) if span > 1000 else (1, 2, 5) if span > 10 else (1, 1.5, 2, 3, 4, 5, 7)
    for time in (digit * 10.0**power for power in range(-6, 7) for digit in digits):
        if axes.fastest <= time <= axes.slowest:
            marks.append(tag("path", d=f"M{axes.x(time)} {TOP}V{bottom}", stroke=GRID))
            marks.append(tag("text", f"{time:g}", x=axes.x(time), y=bottom + 16, text_anchor="middle"))
    step = next(step for step in (0.2, 0.5, 1, 2, 5, 10, 20) if (axes.highest - axes.lowest) / step <= 8)
    for number in range(math.ceil(max(axes.lowest, 0) / step), math.floor(min(axes.highest, 100) / step) + 1):
        y = axes.y(number * step)
        marks.append(tag("path", d=f"M{LEFT} {y}h{WIDTH}", stroke=GRID))
        marks.append(tag("text", f"{number * step:g}", x=LEFT - 6, y=y + 4, text_anchor="end"))
    marks.append(tag("path", d=f"M{LEFT} {TOP}V{bottom}h{WIDTH}", fill="none", stroke=GREY))
    marks.append(tag("text", "latency at batch 1 (ms)", x=LEFT + WIDTH / 2, y=bottom + 36, text_anchor="middle"))
    turned = f"translate(14 {TOP + HEIGHT / 2}) rotate(-90)"
    return [*marks, tag("text", f"{title} (%)", transform=turned, text_anchor="middle")]


def _points(result: CompareResult, axes: Axes) -> list[Html]:
    marks = []
    places = [(axes.x(each.latency_ms), axes.y(each.score or 0)) for each in result.models]
    taken = [(x - 6, x + 6, y + 4) for x, y in places]  # left, right and baseline of what a label must not cover
    for each, (x, y) in zip(result.models, places):
        colour = COLOURS[0] if each.unbeaten else GREY
        low, high = map(axes.x, each.quartiles_ms)
        marks.append(tag("path", d=f"M{low} {y}H{high}", stroke=colour, stroke_width=2))
        marks.append(tag("circle", tag("title", each.model), cx=x, cy=y, r=4, fill=colour))
        if each.model == result.best:
            marks.append(tag("circle", cx=x, cy=y, r=8, fill="none", stroke=colour, stroke_width=1.5))
        name = each.model if len(each.model) <= 40 else f"…{each.model[-39:]}"
        left, baseline = _free_place(x, y, LETTER * len(name), taken)
        taken.append((left, left + LETTER * len(name), baseline))
        side = {"x": left} if left > x else {"x": x - 10, "text_anchor": "end"}
        marks.append(tag("text", name, y=baseline, fill=colour, **side))
    return marks


def _free_place(x: float, y: float, width: float, taken: list[tuple[float, float, float]]) -> tuple[float, float]:
    """Returns the left end and the baseline of a label, as near to its point as the others allow."""
    lefts = [left for left in (x + 10, x - 10 - width) if LEFT <= left <= LEFT + WIDTH + 20 - width]
    shifts = [sign * LINE * lines for lines in (0.7, 1.7, 2.7, 3.7) for sign in (-1, 1)]
    options = [(left, y + 4 + shift) for shift in shifts for left in lefts if y + shift > TOP - LINE / 2]
    for left, baseline in options:
        if all(left > end or left + width < start or abs(baseline - line) >= LINE for start, end, line in taken):
            return left, baseline
    return options[0]
