"""Which classes are taken for which: the commonest pairs, and the confusion matrix."""

import numpy as np

from logitcache.report import markup
from logitcache.report.markup import Html, tag
from logitcache.report.mistakes.wording import Wording
from logitcache.scoring.outcomes import CONFUSIONS, Choices, confused_pairs

AT_A_GLANCE = 24  # classes
WHOLE = 120  # with more classes, the whole matrix is too large to read at all
DARK = 0.6  # from this share on, a cell's text is white

Pairs = list[tuple[tuple[int, int], int]]


def sections(outcomes: Choices, names: list[str], words: Wording) -> list[Html]:
    pairs, counts = confused_pairs(outcomes.expected, outcomes.given), outcomes.counts()
    occurring = np.flatnonzero(counts.expected + counts.given).tolist()
    parts = []
    if pairs:
        rows = [(names[a], names[b], f"{count:,} of {counts.expected[a]:,}") for (a, b), count in pairs[:CONFUSIONS]]
        parts += [tag("h2", "Commonest confusions"), markup.table([words.reference, "model", "count"], rows)]
    parts.append(tag("h2", "Confusion matrix"))
    note = f"A row is what the {words.reference} says, and a column what the model says. "
    note += "Blue is where they agree, and darker is more of the row."
    if len(occurring) <= AT_A_GLANCE:
        return [*parts, tag("p", note), _matrix(outcomes, occurring, names)]
    if pairs:
        shown = _most_confused(pairs)
        note += f" These are the {len(shown)} most confused of {len(occurring):,} classes."
        parts += [tag("p", note), _matrix(outcomes, shown, names)]
    else:
        parts.append(tag("p", "No class is taken for another."))
    if len(occurring) <= WHOLE:
        parts.append(
            tag("details", tag("summary", f"all {len(occurring)} classes"), _matrix(outcomes, occurring, names))
        )
    return parts


def _most_confused(pairs: Pairs) -> list[int]:
    """The classes of the commonest pairs. Those that are taken for each other stand together."""
    groups: list[list[int]] = []
    for pair, _ in pairs:
        new = [place for place in pair if not any(place in group for group in groups)]
        if sum(map(len, groups)) + len(new) > AT_A_GLANCE:
            break
        linked = [group for group in groups if set(pair) & set(group)]
        first = groups.index(linked[0]) if linked else len(groups)
        groups = [group for group in groups if group not in linked]
        groups.insert(first, [place for group in [*linked, new] for place in group])
    return [place for group in groups for place in group]


def _matrix(outcomes: Choices, shown: list[int], names: list[str]) -> Html:
    """Answers that name none of the `shown` classes share a last column. A class with no images has no row."""
    size = len(shown)
    places = np.full(len(names), size)
    places[shown] = np.arange(size)
    cells = np.zeros((size + 1, size + 1), int)
    np.add.at(cells, (places[outcomes.expected], places[outcomes.given]), 1)
    titles = [names[place] for place in shown]
    if cells[:size, size].any():
        titles.append("all the rest")
    rows = [tag("tr", tag("th"), *(tag("th", tag("div", title), scope="col") for title in titles))]
    for n in np.flatnonzero(cells[:size].sum(1)).tolist():
        own = (
            _cell(count, count / cells[n].sum(), m == n, f"{titles[n]} \N{RIGHTWARDS ARROW} {title}")
            for m, (count, title) in enumerate(zip(cells[n].tolist(), titles))
        )
        rows.append(tag("tr", tag("th", tag("div", titles[n]), scope="row"), *own))
    return tag("div", tag("table", *rows), class_="matrix", tabindex=0)


def _cell(count: int, share: float, is_right: bool, title: str) -> Html:
    if not count:
        return tag("td")
    colour = f"{markup.COLOURS[0 if is_right else 1]}{round(40 + 215 * share):02x}"
    style = f"background:{colour}" + (";color:white" if is_right and share >= DARK else "")
    return tag("td", f"{count:,}", style=style, title=f"{title}: {share:.0%}")
