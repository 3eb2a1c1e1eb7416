"""The mistakes that the model was surest of, as pictures."""

from collections import Counter
from collections.abc import Iterable

from logitcache.report import galleries
from logitcache.report.markup import Html, tag
from logitcache.report.mistakes.wording import Wording
from logitcache.scoring.outcomes import Mistake, Outcomes

SHOWN = 24
ALIKE = 4  # of one confusion, unless there are too few others


def section(outcomes: Outcomes, names: list[str], words: Wording) -> list[Html]:
    title, mistakes = tag("h2", f"Confident {words.mistake}s"), list(outcomes.mistakes())
    if not mistakes:
        return [title, tag("p", "There are none.")]
    note = f"The model's answer is in bold, with its confidence. {words.caveat}"
    if len(mistakes) > SHOWN:
        note = f"The surest {SHOWN} of {len(mistakes):,}, leaving out repeats to make room for other kinds. {note}"
    figures = []
    for mistake in _varied(mistakes):
        answer = f"{mistake.confidence:.0%} {'not ' * mistake.is_missed}{names[mistake.about]}"
        expected = f"{words.reference}: {', '.join(names[place] for place in mistake.expected) or 'no tags'}"
        lines = tag("div", tag("b", answer)), tag("div", expected)
        figures.append(galleries.whole_image(outcomes, mistake.position, *lines))
    return [title, tag("p", note), tag("div", *figures, class_="row")]


def _varied(mistakes: Iterable[Mistake]) -> list[Mistake]:
    seen, first, repeats = Counter[object](), list[Mistake](), list[Mistake]()
    for mistake in mistakes:
        seen[kind := (mistake.expected, mistake.about)] += 1
        (first if seen[kind] <= ALIKE else repeats).append(mistake)
    return sorted((first + repeats)[:SHOWN], key=lambda mistake: -mistake.confidence)
