"""Accuracy against coverage: what an app gains by acting only on the model's surer answers."""

from typing import NamedTuple

import numpy as np

from logitcache.report import markup
from logitcache.report.markup import Html, tag
from logitcache.report.mistakes import intervals
from logitcache.report.mistakes.wording import Wording
from logitcache.scoring.outcomes import Outcomes

LISTED = (1, 0.9, 0.75, 0.5, 0.25)  # shares of the answers
DRAWN = np.linspace(0.05, 1, 96)


class Cut(NamedTuple):
    threshold: float
    kept: int
    right: int


def cuts(confidence: np.ndarray, is_right: np.ndarray, shares: np.ndarray) -> list[Cut]:
    """The highest thresholds that keep these shares or more. No threshold parts answers of equal confidence."""
    order = np.argsort(-confidence)
    ranked, right = confidence[order], is_right[order].cumsum()
    thresholds = ranked[np.ceil(shares * len(ranked)).astype(int) - 1]
    kept = np.unique(np.searchsorted(-ranked, -thresholds, side="right"))
    return [Cut(float(ranked[count - 1]), count, int(right[count - 1])) for count in kept.tolist()]


def section(outcomes: Outcomes, words: Wording) -> list[Html]:
    confidence, is_right = outcomes.answers()
    if not (total := len(confidence)):
        return []
    points = [
        (100 * kept / total, 100 * right / kept, *intervals.wilson(right, kept))
        for _, kept, right in cuts(confidence, is_right, DRAWN)
    ]
    rows = [
        (f"{kept / total:.0%}", _rounded_down(threshold), intervals.text(right, kept))
        for threshold, kept, right in reversed(cuts(confidence, is_right, np.array(LISTED)))
    ]
    chart = markup.band(f"{words.score} (%)", points, "all answers kept")
    table = markup.table(["kept", "confidence from", words.score], rows)
    note = f"Of the answers that reach some confidence, how many are {words.right}. The surest are kept first."
    title = f"{words.score.capitalize()} against coverage"
    return [tag("h2", title), tag("p", note), tag("div", chart, table, class_="row wide coverage")]


def _rounded_down(threshold: float) -> str:
    """Near 1 it takes more digits, since that is where a sure model's answers crowd."""
    digits = 3 if threshold < 0.99 else 6
    return f"{np.floor(threshold * 10**digits) / 10**digits:.{digits}f}"
