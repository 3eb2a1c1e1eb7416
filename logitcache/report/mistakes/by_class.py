"""Recall and precision of each class."""

import numpy as np

from logitcache.report import markup
from logitcache.report.markup import Html, tag
from logitcache.report.mistakes import intervals
from logitcache.report.mistakes.wording import Wording
from logitcache.scoring.outcomes import Outcomes

ROWS = 15


def section(outcomes: Outcomes, names: list[str], words: Wording) -> list[Html]:
    right, expected, given = (each.tolist() for each in outcomes.counts())

    def table(places: list[int]) -> Html:
        rows = (
            (
                names[n],
                intervals.bar(right[n], expected[n], "no examples"),
                intervals.bar(right[n], given[n], "never given"),
            )
            for n in places
        )
        return tag("div", markup.table(["class", "recall", "precision"], rows), class_="classes")

    def folded(summary: str, places: list[int]) -> list[Html]:
        return [tag("details", tag("summary", f"{summary} ({len(places):,})"), table(places))] if places else []

    ranked = sorted(np.flatnonzero(expected).tolist(), key=lambda n: (right[n] / expected[n], -expected[n]))
    only_given = sorted((n for n, count in enumerate(given) if count and not expected[n]), key=lambda n: -given[n])
    note = (
        f"The lowest recall comes first. Recall is how often the model says a class when the {words.reference} does, "
        f"and precision how often the {words.reference} does when the model does. A wide bar means too few to tell."
    )
    if absent := len(names) - len(ranked) - len(only_given):
        note += f" Of the model's classes, {absent:,} cannot be judged on this data."
    return [
        tag("h2", "Recall and precision by class"),
        tag("p", note),
        table(ranked[:ROWS]),
        *folded("the other classes", ranked[ROWS:]),
        *folded("classes that only the model gives", only_given),
    ]
