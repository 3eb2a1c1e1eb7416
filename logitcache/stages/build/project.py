"""A project's folder: what each step was last given and gave, so that it runs again only if that changes."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logitcache import console, files
from logitcache.errors import ConfigError
from logitcache.stages.build.commands import Command
from logitcache.training.output.lock import LOCK

STATE, LOG, LABELS, NAMES = "build.json", "build.log", "labels.csv", "names.json"
FOR_REVIEW = "for review"  # its entry in the state
OTHER = "other"  # the catch-all class that `review` offers where there is none


@dataclass(frozen=True)
class Step:
    name: str
    ran: bool
    """False if its earlier result still holds."""
    command: str
    seconds: float


def key_of(*inputs: Any) -> str:
    return files.checksum(json.dumps(inputs, default=str, sort_keys=True).encode())[:8]


def read_state(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / STATE).read_bytes())
    except ValueError as error:
        raise ConfigError(f"{folder / STATE} is damaged. Delete the project, or give another one.") from error


class Project:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.steps: list[Step] = []
        self._state: dict[str, Any] = {}
        if (folder / STATE).is_file():
            self._state = read_state(folder)
        elif others := [path.name for path in folder.iterdir() if path.name not in (LOCK, LABELS, NAMES)]:
            raise ConfigError(f"{folder} holds {others[0]}, and is no project. Give another --project.")
        self._write()

    def last(self, name: str) -> Any:
        """What was last kept under this name, whatever it was made from."""
        return self._state.get(name, {}).get("value")

    def keep(self, name: str, key: str, value: Any) -> None:
        self._state[name] = {"key": key, "value": value}
        self._write()

    def decided(self, name: str, key: str, decide: Callable[[], Any]) -> Any:
        """A choice goes by timings, so it is made once for these inputs, and a command that resumes obeys it."""
        if self._state.get(name, {}).get("key") != key:
            self.keep(name, key, decide())
        return self.last(name)

    def step(
        self,
        name: str,
        key: str,
        command: Command,
        makes: Path | None = None,
        stage: Callable[[Any], Any] | None = None,
    ) -> dict[str, Any]:
        """Returns the command's result. `key` stands for all that it reads, and `makes` is what it leaves."""
        started = time.monotonic()
        if ran := self._state.get(name, {}).get("key") != key or not (makes is None or makes.exists()):
            console.say(f"{name}: {command}")
            with console.diverted(self.folder / LOG):
                console.say(f"$ {command}")
                self.keep(name, key, command.run(stage))
        self.steps.append(Step(name, ran, str(command), time.monotonic() - started))
        return self.last(name)

    def _write(self) -> None:
        files.write_atomic(self.folder / STATE, json.dumps(self._state, indent=1).encode())
