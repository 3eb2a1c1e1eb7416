"""Every guess about the layout of data is made once. A cache stores the answers, and opening it obeys them.

The subjects and the questions are part of the stored format, so their words stay. The guesses may change freely.
The record is found through the context, because a guess may lie below any source's `list`, which takes only settings.
"""

import contextlib
import contextvars
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from logitcache.errors import ConfigError, some

Record = dict[str, dict[str, Any]]  # by subject, such as a file's path within the data; then by question
Answer = TypeVar("Answer")
MOST_NAMES = 100_000  # more, such as a folder for each image, would make every opening of the cache slow


class _Context(NamedTuple):
    stored: Record
    new: Record  # kept apart, so that a first reading is not swayed by its own answers
    subject: str


_current = contextvars.ContextVar[_Context]("the decisions about the data that is being listed")


def _context() -> _Context:
    return _current.get(None) or _Context({}, defaultdict(dict), "")


@contextlib.contextmanager
def _within(context: _Context) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)


@contextlib.contextmanager
def following(record: Record) -> Iterator[None]:
    """Obeys the record's answers. Unless an error is raised, those to new questions are then added to it."""
    with _within(context := _Context(record, defaultdict(dict), "")):
        yield
    for subject, answers in context.new.items():
        record[subject] = answers | record.get(subject, {})


def about(name: str) -> contextlib.AbstractContextManager[None]:
    """Within it, questions are about this part of the present subject."""
    context = _context()
    return _within(context._replace(subject=f"{context.subject}/{name}"))


def stored() -> Mapping[str, Any]:
    """The answers to obey for the present subject."""
    context = _context()
    return context.stored.get(context.subject, {})


def note(question: str, answer: Any) -> None:
    """`answer` is made of what msgpack can store. It does not replace a stored one."""
    context = _context()
    context.new[context.subject][question] = answer


def forget() -> None:
    """Drops the new answers about the present subject, which has turned out to be no part of the data."""
    context = _context()
    context.new.pop(context.subject, None)


def once(question: str, guess: Callable[[], Answer]) -> Answer:
    """The stored answer, or else the guess."""
    if question in stored():
        return stored()[question]
    note(question, answer := guess())
    return answer


def settle(question: str, guessed: Answer) -> Answer:
    """The same, for a guess that costs nothing and cannot fail."""
    return once(question, lambda: guessed)


def once_each(names: Collection[str], guess: Callable[[], dict[str, Any]], warnings: list[str]) -> dict[str, Any]:
    """The stored answer for each name. Only if some are new is there a `guess`, which answers for all.

    New names that make the whole too doubtful to guess get no answer, and the others keep theirs.
    """
    known = {name: stored()[name] for name in names if name in stored()}
    if known and len(known) == len(names):
        return known
    try:
        answers = guess() | known
    except ConfigError as error:
        if not known:
            raise
        new = sorted(name for name in names if name not in known)
        warnings.append(f"What has been added to the data is not used ({some(new, 3)}): {error}")
        return known
    if len(answers) <= MOST_NAMES:
        for name, answer in answers.items():
            note(name, answer)
    return answers
