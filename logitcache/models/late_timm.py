"""timm, imported on first use. It takes longer than torch, and a command that runs an exported file never needs it."""

import importlib
from typing import Any


class _Late:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("timm"), name)


timm: Any = _Late()
