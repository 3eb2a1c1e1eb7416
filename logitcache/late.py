"""torch and timm, imported on first use. They take seconds, and a command that runs no network needs neither."""

import importlib
from typing import TYPE_CHECKING, Any


class _Late:
    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self.__name), name)


timm: Any = _Late("timm")
if TYPE_CHECKING:
    import torch as torch
else:
    torch = _Late("torch")
