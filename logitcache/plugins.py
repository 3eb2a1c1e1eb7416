"""Finds the classes of a package in which each file is one plug-in, named after that file."""

import functools
import importlib
import pkgutil
from typing import Any


@functools.cache
def discover(package: str, base: type) -> dict[str, Any]:
    """For each file of `package` that defines a subclass of `base`: the file's name, and the last such class."""
    found = {}
    files = [entry for entry in pkgutil.iter_modules(importlib.import_module(package).__path__) if not entry.ispkg]
    for entry in sorted(files, key=lambda entry: entry.name):
        module = importlib.import_module(f"{package}.{entry.name}")
        for value in vars(module).values():
            defined_here = isinstance(value, type) and value.__module__ == module.__name__
            if defined_here and issubclass(value, base) and value is not base:
                found[entry.name] = value
    return found
