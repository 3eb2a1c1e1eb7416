"""The failures a user can cause. Each carries the exit status of the command line."""

import difflib
import re
from collections.abc import Iterable, Sequence

# A message may quote a user's text, so no pattern here may scan far, fail, and start again a little further on.
_UP_TO_LAST_AT = re.compile(r"(?<!\S)\S*@")
_LOGIN = re.compile(r"(?<=[\w+.-]{2})(://?)(?:[^\s/?]*|[^\s/@:]*:(?!\d+/)[^\s@]*)@")
_QUERY = re.compile(r"(?<=[\w+.-]{2})(:/[^?\n]*)(?:\?\S*[^\s.,:'\")\]])?")
_LONGEST_COMPARED = 100  # letters; difflib takes quadratic time


def without_secrets(text: str) -> str:
    """Takes the password and the query string, which may be a signature, out of every URL in a message."""
    if ":/" not in text:
        return text
    return _QUERY.sub(r"\1", _UP_TO_LAST_AT.sub(lambda word: _LOGIN.sub(r"\1", word[0]), text))


class LogitcacheError(Exception):
    """A failure whose message names the cause and the way out."""

    status = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(each) if isinstance(each, str) else each for each in args))

    def __reduce__(self) -> tuple[object, ...]:
        """Workers and ranks send errors to each other, whatever arguments a subclass takes."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class ConfigError(LogitcacheError):
    """A setting, or a file of settings, cannot be used."""

    status = 2


class CacheError(LogitcacheError):
    """The cache is damaged, or does not match the images, the teacher or the settings.

    `kind` is the name under which `check` lists the problem.
    """

    status = 3

    def __init__(self, message: str, kind: str = "mismatch") -> None:
        super().__init__(message)
        self.kind = kind


class RemoteError(LogitcacheError):
    """A server refuses, or keeps failing. It is no fault of a cache, so `check --repair` deletes nothing for it."""


def some(names: Sequence[object], limit: int = 5) -> str:
    """The first few names, for a message."""
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(str(name) for name in names[:limit]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word[:_LONGEST_COMPARED], list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def missing_extra(extra: str, purpose: str) -> ConfigError:
    return ConfigError(f"{purpose} needs the '{extra}' extra. In logitcache's source folder: pip install '.[{extra}]'")


def first_line(error: BaseException) -> str:
    """A library's error, short enough for a message of one line."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")[:200]
