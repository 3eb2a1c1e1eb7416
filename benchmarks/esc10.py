"""Reproduces the ESC-10 table of docs/audio.md. Run it again to resume.

python benchmarks/esc10.py ESC10 [--work DIR] [--jobs N] [--tune]

ESC10 holds a folder per class, and a file's name begins with its fold. Models train on folds 1 to 4, and their last
epoch is scored on fold 5. With --tune they train on folds 1 to 3 and are scored on fold 4, once for each recipe.
"""

import argparse
import json
import multiprocessing
import statistics
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import logitcache as lc

STRONG = {"gain_db": 12, "time_mask": 0.2, "freq_mask": 0.2, "mixup": 2}
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "strong": STRONG,
    "short": {"clip_seconds": 2.5},
    "short-strong": {"clip_seconds": 2.5, **STRONG},
}
TEACHER = {
    "model": "resnet18.a1_in1k",
    "pretrained": True,
    "lr": 1e-3,
    "batch_size": 32,
    "smoothing": 0,
    "mix_prob": 0.5,
}
STUDENT = {"model_kwargs": {"channels": [16, 32, 64, 128], "stem_width": 8}, "batch_size": 32, "lr": 3e-3}


@dataclass(frozen=True)
class Experiment:
    work: Path
    epochs: int
    teacher_epochs: int
    workers: int

    def measured(self, kind: str, recipe: str, seed: int = 0) -> float | None:
        """A run's top-1. One that fails does not stop the others."""
        path, started = self.work / f"{kind}-{recipe}-{seed}.json", time.monotonic()
        try:
            if not path.exists():
                model = getattr(self, kind)(recipe, seed, output=path.with_suffix(""), log_every=1000).model
                scores = lc.evaluate(lc.EvalConfig(model=model, data=self.work / "scored.csv", workers=0))
                path.write_text(json.dumps({"top1": scores.top1, "loss": round(scores.loss, 3)}))
            print(
                f"{kind}, {recipe}, seed {seed}: {path.read_text()} in {time.monotonic() - started:.0f} s", flush=True
            )
            return json.loads(path.read_text())["top1"]
        except Exception:
            traceback.print_exc()
            return None

    def settings(self, recipe: str, epochs: int) -> dict[str, Any]:
        data = {"modality": "audio", "data": self.work / "training.csv", **RECIPES[recipe]}
        return {**data, "epochs": epochs, "workers": self.workers, "threads": 1}

    def teacher(self, recipe: str, seed: int, **run: Any) -> Any:
        size = (128, round(102.4 * RECIPES[recipe].get("clip_seconds", 5)))
        settings = {**self.settings(recipe, self.teacher_epochs), **TEACHER, "val_every": self.teacher_epochs}
        return lc.train(lc.TrainConfig(img_size=size, seed=seed, **settings, **run))

    def save(self, recipe: str) -> None:
        teacher, cache = self.work / f"teacher-{recipe}-0", self.work / f"cache-{recipe}"
        result = lc.save(lc.SaveConfig(teacher=teacher, cache=cache, mix_prob=1, **self.settings(recipe, self.epochs)))
        ok = lc.check(lc.CheckConfig(cache=cache, workers=0)).ok
        print(f"cache, {recipe}: {result.bytes:,} bytes in {result.seconds:.0f} s; check: {ok}", flush=True)

    def labels(self, recipe: str, seed: int, **run: Any) -> Any:
        settings = {**self.settings(recipe, self.epochs), **STUDENT, "val_every": self.epochs}
        return lc.train(lc.TrainConfig(model="resnet10t", seed=seed, **settings, **run))

    def cached(self, recipe: str, seed: int, **run: Any) -> Any:
        return self.distilled(recipe, seed, cache=self.work / f"cache-{recipe}", **run)

    def live(self, recipe: str, seed: int, **run: Any) -> Any:
        teacher = self.work / f"teacher-{recipe}-0"
        return self.distilled(recipe, seed, live=True, teacher=teacher, mix_prob=1, **run)

    def distilled(self, recipe: str, seed: int, **run: Any) -> Any:
        settings = {**self.settings(recipe, self.epochs), **STUDENT, "val_every": self.epochs}
        return lc.distill(lc.DistillConfig(student="resnet10t", seed=seed, **settings, **run))

    def tune(self, recipe: str, seeds: int) -> None:
        self.measured("teacher", recipe)
        self.save(recipe)
        for seed in range(seeds):
            self.measured("cached", recipe, seed)
            self.measured("labels", recipe, seed)


def write_lists(esc10: Path, work: Path, scored_fold: int) -> None:
    paths = sorted(esc10.absolute().glob("*/*.ogg"))
    for name, folds in {"training": range(1, scored_fold), "scored": [scored_fold]}.items():
        rows = [f'"{path}",{path.parent.name}\n' for path in paths if int(path.name[0]) in folds]
        (work / f"{name}.csv").write_text("path,label\n" + "".join(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("esc10", type=Path)
    parser.add_argument("--work", type=Path, default=Path("esc10-work"))
    parser.add_argument("--jobs", type=int, default=4, help="runs side by side")
    parser.add_argument("--workers", type=int, default=0, help="loader processes of each run")
    parser.add_argument("--epochs", type=int, default=150)
    parser.add_argument("--teacher-epochs", type=int, default=40)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--recipe", choices=RECIPES, default="default", help="for the teacher and its students")
    parser.add_argument("--labels-recipe", choices=RECIPES, default="default")
    parser.add_argument("--tune", action="store_true")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    write_lists(given.esc10, given.work, 4 if given.tune else 5)
    experiment = Experiment(given.work, given.epochs, given.teacher_epochs, given.workers)
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        if given.tune:
            list(pool.map(experiment.tune, RECIPES, [given.seeds] * len(RECIPES)))
            return

        def start(kind: str, recipe: str) -> list[Any]:
            return [pool.submit(experiment.measured, kind, recipe, seed) for seed in range(given.seeds)]

        rows = {"teacher": [pool.submit(experiment.measured, "teacher", given.recipe)]}
        rows["labels"] = start("labels", given.labels_recipe)
        rows["teacher"][0].result()
        saving = pool.submit(experiment.save, given.recipe)
        rows["live"] = start("live", given.recipe)
        saving.result()
        rows["cached"] = start("cached", given.recipe)
        for kind, runs in rows.items():
            if top1 := [value for run in runs if (value := run.result()) is not None]:
                print(f"| {kind} | {statistics.mean(top1):.1f} | {', '.join(f'{value:.2f}' for value in top1)} |")


if __name__ == "__main__":
    main()
