"""When two class names are the same, and in which order classes come."""

import re
import unicodedata
from collections.abc import Iterable

_WHOLE_NUMBER = re.compile(r"([0-9]+)(?:\.0+)?|[0-9](?:\.[0-9]+)?[eE]\+0[0-9]")


def canonical(name: str) -> str:
    """One spelling for names that mean the same: 7, 007, 7.0 and 7.00E+00, or an accent in either of Unicode's ways."""
    number = _WHOLE_NUMBER.fullmatch(name)
    if number and number[1]:
        return number[1].lstrip("0") or "0"
    return f"{float(name):.0f}" if number and float(name).is_integer() else unicodedata.normalize("NFC", name)


def natural_order(names: Iterable[str]) -> list[str]:
    """Distinct names with numbers in numeric order, as timm sorts class folders."""

    def key(name: str) -> tuple[list[str | tuple[int, str]], str]:
        parts = re.split(r"([0-9]+)", canonical(name).lower())
        return [_by_value(part) if n % 2 else part for n, part in enumerate(parts)], name

    distinct: dict[str, str] = {}
    for name in sorted(set(names), key=key):
        distinct.setdefault(canonical(name), name)
    return list(distinct.values())


def _by_value(digits: str) -> tuple[int, str]:
    """Sorts as `int` would, which refuses very long numbers."""
    digits = digits.lstrip("0")
    return len(digits), digits
