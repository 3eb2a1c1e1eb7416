"""The sections of the page that differ for a multi-label cache."""

import numpy as np

from logitcache.replay.view_loader import ViewLoader
from logitcache.report import galleries, markup
from logitcache.report.markup import Html, tag
from logitcache.report.tag_evidence import Doubts

SHOWN = 16
ROWS = 10


def teacher(precisions: dict[int, float], names: list[str]) -> list[Html]:
    rows = [(names[place], f"{value:.1f}") for place, value in sorted(precisions.items(), key=lambda item: item[1])]
    header = ["class, worst first", "average precision (%)"]
    mean = sum(precisions.values()) / len(precisions)
    note = f"Its mAP is {mean:.1f} on stored views that mostly show one image. A crop may have cut a tag's subject off."
    parts = [tag("h2", "The teacher"), tag("p", note), markup.table(header, rows[:ROWS])]
    if len(rows) > ROWS:
        parts.append(tag("details", tag("summary", "the other classes"), markup.table(header, rows[ROWS:])))
    return parts


def suspects(loader: ViewLoader, lost: np.ndarray, doubts: Doubts, names: list[str]) -> list[Html]:
    ranked, figures = doubts.suspects(), []
    for n in ranked[~np.isin(ranked, lost)][:SHOWN].tolist():
        own, suggestion = doubts.verdict(n, names)
        label = tag("div", tag("b", own), title=own)
        figures.append(galleries.whole_image(loader, n, label, f"{doubts.support[n]:.2f} {suggestion}?"))
    note = (
        "By the teacher's mean probability that the labels are right about the tag it doubts most. "
        "A teacher trained on these labels hides their errors."
    )
    return [tag("h2", "Likeliest mislabelled images"), tag("p", note), tag("div", *figures, class_="row")]
