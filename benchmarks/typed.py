"""Runs commands as a user types them, each on one thread, and keeps their results so that a benchmark resumes."""

import json
import os
import resource
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


class Work:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        (self.folder / "results").mkdir(parents=True, exist_ok=True)

    def once(self, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        path = self.folder / "results" / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def command(self, name: str, *words: Any) -> dict[str, Any]:
        """Its result, with the CPU seconds from its start to its exit as `cpu`."""

        def cpu() -> float:
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

        def run() -> dict[str, Any]:
            print("logitcache", shlex.join(map(str, words)), file=sys.stderr, flush=True)
            before, command = cpu(), [sys.executable, "-m", "logitcache", *map(str, words), "--json"]
            one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
            output = subprocess.run(command, cwd=self.folder, env=one_thread, stdout=subprocess.PIPE, check=True).stdout
            return json.loads(output) | {"cpu": cpu() - before}

        return self.once(name, run)

    def top1(self, model: str, data: Path) -> float:
        return self.command(f"eval-{model}-{data.name}", "eval", "--model", model, "--data", data)["top1"]

    def class_folders(self, name: str, paths: Iterable[Path]) -> Path:
        """A copy of these files, each in a folder named like its own."""
        if not (self.folder / name).exists():
            for path in paths:
                (self.folder / name / path.parent.name).mkdir(parents=True, exist_ok=True)
                shutil.copy(path, self.folder / name / path.parent.name / f"{path.parent.parent.name}-{path.name}")
        return self.folder / name


def first_of_each_class(folder: Path, count: int) -> list[Path]:
    return [path for each in sorted(folder.iterdir()) for path in sorted(each.iterdir())[:count]]
