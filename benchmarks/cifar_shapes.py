"""Student shapes against the plain distilled student, for docs/results.md. It shares cifar_table.py's work.

python benchmarks/cifar_shapes.py CIFAR [WORK]
"""

import json
import sys
from pathlib import Path
from typing import Any

from cifar_table import EPOCHS, STUDENT, Experiment

METHODS: dict[str, dict[str, Any]] = {
    "recalibrate_bn=15": {"recalibrate_bn": 15},
    "auxiliary": {"extra_objectives": {"auxiliary": 0.4}},
    "dbb": {"transform": "dbb"},
    "sandwich": {"transform": "sandwich"},
    "sandwich from the widest": {"transform": "sandwich", "transform_kwargs": {"from_widest": True}},
}


def main(cifar: Path, work: Path) -> None:
    experiment = Experiment(cifar, work, threads=1)
    experiment.teacher()
    cache = experiment.cache("full", EPOCHS)

    def row(name: str, title: str, **settings: Any) -> list[Path]:
        seconds, run = f"{experiment.student(name, cache, **settings)['seconds']:.0f} s", work / f"{name} 0"
        narrow = sorted(run.glob("width-*"), reverse=True, key=lambda folder: float(folder.name.split("-")[1]))
        for folder in (run / "model", *narrow):
            macs, shape = (
                json.loads((folder / "logitcache.json").read_text())["macs"],
                f", {folder.name}" * (folder in narrow),
            )
            print(
                f"| {title}{shape} | {macs / 1e6:.2f} | {experiment.top1(folder, cifar):.1f} | {seconds} |", flush=True
            )
            seconds = ""
        return narrow

    print("| student | M MACs | top-1 | training |\n|---|---|---|---|")
    row("cached", "plain")
    widths = [row(name, name, **settings) for name, settings in METHODS.items()][-1]
    for folder in widths:
        arguments = json.loads((folder / "config.json").read_text())["model_args"]
        shape = {key: arguments[key] for key in STUDENT["model_kwargs"]}
        row(f"plain {folder.name}", f"plain, {folder.name} alone", model_kwargs=shape)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2] if sys.argv[2:] else "runs/cifar-table"))
