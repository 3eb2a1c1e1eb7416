"""Names and users' text as they may stand in pages and cards, which get passed on: no local folders, and no markup."""

import re

from logitcache.console import printable


def name(path: str) -> str:
    """Of a path or a MODEL, only the last part stays. A run's model keeps the name of the run."""
    if path.startswith("hf-hub:"):
        return path
    parts = []
    for part in path.split("@", 1) if not re.search(r"[/\\].*@", path[:4096]) else [path]:
        *folders, last = re.split(r"[/\\]", part.rstrip("/\\"))
        parts.append(f"{folders[-1]}-model" if last == "model" and folders else last)
    return "@".join(parts)


def code(text: str) -> str:
    """As a code span of Markdown. It holds no backtick, which would end it, and starts no comment."""
    plain = printable(" ".join(text.split())).replace("`", "'").replace("<!--", "<! --")
    return f"`{plain or ' '}`"
