"""A command as a user would type it. `build` does its work through these alone."""

import dataclasses
import importlib
import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from logitcache.config import presets


@dataclass(frozen=True)
class Command:
    name: str
    flags: dict[str, Any]  # by key. A list is a repeated flag, and None leaves it out
    keys: dict[str, Any] = field(default_factory=dict)  # those for `--set`
    preset: str | None = None

    def __str__(self) -> str:
        words = ["logitcache", self.name, *(["-c", self.preset] if self.preset else [])]
        for key, value in self._given().items():
            flag = "--from" if key == "from_cache" else f"--{key.replace('_', '-')}"
            for each in value if isinstance(value, list) else [value]:
                words += [flag] if each is True else [flag, str(each)]
        return shlex.join([*words, *(word for override in self._overrides() for word in ("--set", override))])

    def config(self) -> Any:
        return presets.build(self.name, [self.preset] if self.preset else [], self._overrides(), **self._given())

    def run(self, stage: Callable[[Any], Any] | None = None) -> dict[str, Any]:
        """Returns the result as plain data. `stage` stands in for the command's own function."""
        name = "evaluate" if self.name == "eval" else self.name
        stage = stage or getattr(importlib.import_module(f"logitcache.stages.{name}"), name)
        return json.loads(json.dumps(dataclasses.asdict(stage(self.config()))))

    def _given(self) -> dict[str, Any]:
        return {key: value for key, value in self.flags.items() if value is not None and value != []}

    def _overrides(self) -> list[str]:
        return [f"{key}={_yaml(value)}" for key, value in self.keys.items() if value is not None]


def _yaml(value: Any) -> str:
    is_word = isinstance(value, str | Path) and str(value).replace("/", "").replace("-", "").isidentifier()
    return str(value) if is_word and str(value) not in ("null", "true", "false") else json.dumps(value, default=str)
