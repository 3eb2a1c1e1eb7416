"""Finds the fillings of a seam: each is a file in that seam's package, named as in the settings."""

import importlib
import pkgutil
from typing import Any

from logitcache.errors import ConfigError, suggestion


def names(package: str) -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__))


def find(package: str, name: str, key: str) -> Any:
    """The module. `key` is the setting that names it."""
    if name not in (known := names(package)):
        raise ConfigError(f"Unknown value '{name}' for {key}.{suggestion(name, known)} There are: {', '.join(known)}.")
    return importlib.import_module(f"{package}.{name}")


def arguments(module: Any, given: dict[str, Any], key: str) -> Any:
    try:
        return module.Arguments(**{str(name): value for name, value in given.items()})
    except ConfigError as error:
        raise ConfigError(f"In {key}: {error}") from None
