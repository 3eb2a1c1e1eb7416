"""Puts the page together."""

from collections.abc import Sequence

from logitcache.data.source import NOUNS
from logitcache.errors import counted
from logitcache.report import markup
from logitcache.report.markup import Html, tag
from logitcache.report.mistakes import by_class, coverage, gallery, intervals, matrix
from logitcache.report.mistakes.wording import Wording, shown_name
from logitcache.scoring.outcomes import Choices, Outcomes

STYLE = """
body{overflow-wrap:anywhere}h1{font-size:1.5rem}summary{cursor:pointer;margin:.5rem 0;color:#2563eb}
.score{font-size:1.15rem;color:inherit;margin-top:.6rem}svg{max-width:100%;height:auto}
figcaption div{white-space:normal}figcaption div:last-child{color:#6b7280;font-size:11px}
td{max-width:28rem}td:last-child{min-width:4.5em}
.classes table{width:100%;max-width:52rem;table-layout:fixed}.classes td{padding-block:4px}
.share span,.share small,.coverage td{white-space:nowrap}
.bar{position:relative;height:6px;margin:2px 0;background:#f3f4f6}.bar>*{position:absolute;top:0;bottom:0}
.bar i{background:#93c5fd}.bar b{width:3px;margin:-2px -1px;background:#1d4ed8}
.matrix{overflow:auto;max-height:95vh}.matrix table{border-collapse:separate;border-spacing:0;font-size:12px}
.matrix td{min-width:22px;height:22px;padding:0 2px;text-align:center;white-space:nowrap;
border-right:1px solid #e5e7eb}
.matrix th{position:sticky;left:0;background:white;font-weight:400;line-height:1.15;padding:2px 6px;text-align:right}
.matrix th div{width:max-content;max-width:min(17rem,36vw);margin-left:auto}
.matrix tr:first-child th{top:0;left:auto;z-index:1;padding:6px 2px;vertical-align:bottom;text-align:left}
.matrix tr:first-child th:first-child{left:0;z-index:2}
.matrix tr:first-child div{writing-mode:vertical-rl;rotate:180deg;width:auto;max-width:none;height:max-content;
max-height:12rem;margin:auto}
"""


def build(title: str, outcomes: Outcomes, words: Wording, facts: Sequence[str], leading: Sequence[Html] = ()) -> bytes:
    """`leading` comes right below the title, and `facts` are sentences below the score."""
    names = [shown_name(name) for name in outcomes.classes]
    scored, share = counted(len(outcomes.samples), NOUNS[outcomes.roots[0].modality]), outcomes.agreeing()
    if isinstance(outcomes, Choices):
        score = f"{words.score.capitalize()} {intervals.text(*share)} on {scored}"
        confusions = matrix.sections(outcomes, names, words)
    else:
        score = f"On {scored}, {intervals.text(*share)} of the tags that the model or the {words.reference} gives "
        score += "are given by both"
        confusions = []
    return markup.document(
        title,
        tag("h1", title),
        *leading,
        tag("p", tag("b", score), class_="score"),
        tag("p", " ".join([*facts, "Ranges are 95% Wilson intervals."])),
        *gallery.section(outcomes, names, words),
        *confusions,
        *by_class.section(outcomes, names, words),
        *coverage.section(outcomes, words),
        style=STYLE,
    )
