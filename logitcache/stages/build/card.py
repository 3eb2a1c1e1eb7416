"""What a built file was made from: in the project's README.md, and at the top of its report."""

from pathlib import Path
from typing import Any

from logitcache import console, public
from logitcache.config.commands import EvalConfig
from logitcache.outputs import RunFiles
from logitcache.report import markup
from logitcache.stages.build.photos import Photos
from logitcache.stages.build.project import Project
from logitcache.stages.evaluate import EvalResult, evaluate_with


def chain(file: Path, choice: dict[str, Any], exported: dict[str, Any], latency: float) -> dict[str, str]:
    again = ", starting from the last student" if choice["after"] else ""
    size = console.size_text(exported["bytes"])
    return {
        "file": f"{file.name}: {size} in {exported['precision']}, {latency:.3g} ms",
        "student": f"{public.name(choice['student'])} at {choice['size']} px, {choice['epochs']} epochs{again}",
    }


def about(photos: Photos) -> dict[str, str]:
    return {"photos": f"{photos.count:,}, of which {photos.labelled:,} have labels"}


def report(config: EvalConfig, facts: dict[str, str]) -> EvalResult:
    return evaluate_with(config, [markup.table(["made from", ""], list(facts.items()))])


def write(project: Project, facts: dict[str, str]) -> None:
    lines = "".join(f"- **{name}**: {public.code(value)}\n" for name, value in facts.items())
    again = "The same `build` command, with this folder and the photos, gives the same file."
    text = f"# A model from `logitcache build`\n\n{lines}\n{again}\n"
    RunFiles(project.folder).write(project.folder / "README.md", text.encode(errors="backslashreplace"))
