"""Shares with their uncertainty."""

import math

from logitcache.report.markup import Html, tag

Z = 1.959964  # 95% of a normal distribution lies within so many standard deviations


def wilson(hits: int, trials: int) -> tuple[float, float]:
    """The 95% interval in percent. Unlike the normal approximation, it stays honest at none, at all, and on few."""
    centre = hits + Z**2 / 2
    radius = Z * math.sqrt(hits * (trials - hits) / trials + Z**2 / 4)
    return max(0.0, 100 * (centre - radius) / (trials + Z**2)), min(100.0, 100 * (centre + radius) / (trials + Z**2))


def text(hits: int, trials: int) -> str:
    low, high = wilson(hits, trials)
    return f"{100 * hits / trials:.1f}% ({low:.1f}\N{EN DASH}{high:.1f})"


def bar(hits: int, trials: int, if_none: str) -> Html:
    """The share and its counts, above a line from 0 to 100% on which the interval is drawn."""
    if not trials:
        return tag("small", if_none)
    share, (low, high) = 100 * hits / trials, wilson(hits, trials)
    marks = tag("i", style=f"left:{low:.0f}%;right:{100 - high:.0f}%"), tag("b", style=f"left:{share:.0f}%")
    counts = tag("small", f"{hits:,}/{trials:,}")
    value, interval = (tag("span", part) for part in text(hits, trials).split())
    return tag("div", value, " ", interval, " ", counts, tag("div", *marks, class_="bar"), class_="share")
