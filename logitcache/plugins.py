"""Finds the classes of a package in which each file is one plug-in, named after that file."""

import functools
import importlib
import pkgutil
from typing import Any

from logitcache.errors import ConfigError, suggestion


@functools.cache
def discover(package: str, base: type) -> dict[str, Any]:
    """For each file of `package` that defines a subclass of `base`: the file's name, and the last such class."""
    found = {}
    for entry in sorted(pkgutil.iter_modules(importlib.import_module(package).__path__), key=lambda entry: entry.name):
        module = importlib.import_module(f"{package}.{entry.name}")
        for value in vars(module).values():
            defined_here = isinstance(value, type) and value.__module__ == module.__name__
            if defined_here and issubclass(value, base) and value is not base:
                found[entry.name] = value
    return found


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
