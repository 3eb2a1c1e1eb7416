"""Reproduces the CIFAR-10 table and plot of docs/results.md. Run it again to resume.

python benchmarks/cifar_table.py CIFAR [--work DIR] [--plot FILE] [--threads N]

CIFAR holds train/ and val/, each with a folder per class. No run sees val/: each one's last model is scored on it
afterwards, and the labels-only recipe is chosen on other training images.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fixed

import logitcache as lc

LABELLED, UNLABELLED, TUNING = slice(0, 100), slice(100, 1200), slice(4700, 5000)  # of each class's sorted files
EPOCHS = 96
STUDENT = {
    "model_kwargs": {"channels": [32, 64, 96, 128], "stem_width": 16, "output_stride": 16},
    "img_size": 32,
    "batch_size": 64,
    "val_every": EPOCHS,
    "log_every": 1000,
}
STRONG = {"aa": "rand-m9-mstd0.5-inc1", "reprob": 0.25}
RECIPES = {"crop and flip": {"mix_prob": 0}, "mixing": {}, "RandAugment": {**STRONG, "mix_prob": 0}, "both": STRONG}
SEEDS = (0, 1, 2)


class Experiment:
    def __init__(self, cifar: Path, work: Path, threads: int | None) -> None:
        self.cifar, self.work, self.runtime = cifar.absolute(), work, {"threads": threads}
        (work / "results").mkdir(parents=True, exist_ok=True)
        self.labelled, self.unlabelled = self.subset("labelled", LABELLED), self.subset("unlabelled", UNLABELLED)

    def subset(self, name: str, chosen: slice) -> Path:
        folders = sorted((self.cifar / "train").iterdir())
        rows = [f'"{path}",{folder.name}\n' for folder in folders for path in sorted(folder.iterdir())[chosen]]
        (self.work / f"{name}.csv").write_text("".join(rows))
        return self.work / f"{name}.csv"

    def once(self, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        path = self.work / "results" / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def top1(self, model: Any, data: Path) -> float:
        return lc.evaluate(lc.EvalConfig(model=model, data=data, **self.runtime)).top1

    def run(
        self, name: str, stage: Callable[[Any], lc.TrainResult], config: Callable[..., Any], **settings: Any
    ) -> dict[str, Any]:
        def measure() -> dict[str, Any]:
            result = stage(config(output=self.work / name, **settings, **self.runtime))
            return {"top1": self.top1(result.model, self.cifar), "seconds": result.seconds, "steps": result.steps}

        return self.once(name, measure)

    def teacher(self) -> dict[str, Any]:
        settings = {"img_size": 64, "epochs": 12, "val_every": 12, "batch_size": 32, "lr": 2e-3, "mix_prob": 0}
        return self.run(
            "teacher",
            lc.train,
            fixed.TrainConfig,
            model="resnet18.a1_in1k",
            pretrained=True,
            data=self.labelled,
            **settings,
        )

    def labels(self, recipe: str, seed: int) -> dict[str, Any]:
        settings = {**STUDENT, **RECIPES[recipe], "epochs": EPOCHS, "seed": seed}
        return self.run(
            f"labels {recipe} {seed}", lc.train, fixed.TrainConfig, model="resnet10t", data=self.labelled, **settings
        )

    def best_recipe(self) -> str:
        def score(recipe: str) -> float:
            self.labels(recipe, 0)
            model, data = self.work / f"labels {recipe} 0", self.subset("tuning", TUNING)
            return self.once(f"tuning {recipe}", lambda: {"top1": self.top1(model, data)})["top1"]

        return max(RECIPES, key=score)

    def cache(self, name: str, epochs: int, **settings: Any) -> dict[str, Any]:
        def measure() -> dict[str, Any]:
            sources = {"teacher": self.work / "teacher", "data": self.labelled, "cache": self.work / f"cache {name}"}
            result = lc.save(fixed.SaveConfig(epochs=epochs, mix_prob=1, **sources, **settings, **self.runtime))
            return {"folder": result.cache, "seconds": result.seconds, "bytes": result.bytes}

        return self.once(f"cache {name} {epochs}", measure)

    def student(self, name: str, cache: dict[str, Any], seed: int = 0, **settings: Any) -> dict[str, Any]:
        settings = {**STUDENT, "epochs": EPOCHS, "seed": seed, **settings}
        result = self.run(
            f"{name} {seed}", lc.distill, fixed.DistillConfig, student="resnet10t", cache=cache["folder"], **settings
        )
        return result if settings.get("live") else result | {"cache": cache}

    def rows(self) -> dict[str, list[dict[str, Any]]]:
        rows = {"teacher": [self.teacher()]}
        recipe = self.best_recipe()
        rows[f"labels alone (best recipe: {recipe})"] = [self.labels(recipe, seed) for seed in SEEDS]
        # The full cache grows out of the short one, so the short one's student comes first.
        short = self.cache("full", EPOCHS // 4)
        quarter = self.student("quarter", short)
        full = self.cache("full", EPOCHS)
        full["seconds"] += short["seconds"]
        rows["cached, k = C"] = [self.student("cached", full, seed) for seed in SEEDS]
        rows["cached, a quarter of the epochs stored"] = [quarter]
        epochs = EPOCHS * LABELLED.stop // UNLABELLED.stop
        extra = self.cache("unlabelled", epochs, unlabelled=self.unlabelled)
        rows["cached, 11,000 more images with no labels"] = [self.student("unlabelled", extra, epochs=epochs)]
        rows["live teacher"] = [self.student("live", full, seed, live=True) for seed in SEEDS]
        rows["cached, k = 3"] = [self.student("top3", self.cache("top3", EPOCHS, topk=3))]
        for objective in ("hard", "dist", "dkd"):
            rows[f"cached, objective {objective}"] = [self.student(objective, full, objective=objective)]
        for temperature in (1, 4):
            rows[f"cached, temperature {temperature}"] = [
                self.student(f"T{temperature}", full, temperature=temperature)
            ]
        rows["cached, four views per decode"] = [
            self.student("shared", full, seed, views_per_decode=4) for seed in SEEDS
        ]
        rows["cached, growing from 16 px"] = [self.student("growing", full, start_size=16)]
        return rows


def table(rows: dict[str, list[dict[str, Any]]]) -> str:
    lines = ["| row | top-1 | range | steps | training | `save`, once | cache |", "|---|---|---|---|---|---|---|"]
    for name, runs in rows.items():
        scores, cache = [run["top1"] for run in runs], runs[0].get("cache")
        spread = f"{min(scores):.1f} to {max(scores):.1f}" if len(runs) > 1 else ""
        cost = f"{cache['seconds']:.0f} s | {cache['bytes'] / 1e6:.1f} MB" if cache else "|"
        seconds = statistics.mean(run["seconds"] for run in runs)
        lines.append(
            f"| {name} | {statistics.mean(scores):.1f} | {spread} | {runs[0]['steps']:,} | {seconds:.0f} s | {cost} |"
        )
    return "\n".join(lines)


def plot(rows: dict[str, list[dict[str, Any]]], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7.5, 3.8), layout="constrained")
    shown = [name for name in rows if name.startswith(("labels", "live", "cached, k = C", "cached, a q", "cached, 11"))]
    for name in shown:
        top1, seconds = (statistics.mean(run[key] for run in rows[name]) for key in ("top1", "seconds"))
        scores = [run["top1"] for run in rows[name]]
        colour = axes.errorbar(seconds, top1, [[top1 - min(scores)], [max(scores) - top1]], fmt="o", label=name)[
            0
        ].get_color()
        if cache := rows[name][0].get("cache"):
            axes.plot([seconds, seconds + cache["seconds"]], [top1] * 2, ":o", color=colour, fillstyle="none")
    axes.plot([], [], ":o", color="grey", fillstyle="none", label="with the one-off save added")
    axes.set(
        xlabel="wall time of one student (s)",
        ylabel="CIFAR-10 top-1 (%)",
        xlim=0,
        title="1,000 labels, equal steps; bars span three seeds",
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("--work", type=Path, default=Path("runs/cifar-table"))
    parser.add_argument("--plot", type=Path, help="a PNG file to write; needs matplotlib")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    results = Experiment(arguments.cifar, arguments.work, arguments.threads).rows()
    print(table(results))
    if arguments.plot:
        plot(results, arguments.plot)
