"""Reproduces the ESC-10 table of docs/results.md, on one core. Run it again to resume.

python benchmarks/esc10.py ESC10 [--work DIR] [--epochs N] [--tune]

ESC10 holds a folder per class, and a file's name begins with its fold. Models train on folds 1 to 4, and their last
epoch is scored on fold 5. With --tune, students from labels alone train on folds 1 to 3 with mixup and without, and are
scored on fold 4.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fixed

import logitcache as lc

RUNTIME = {"workers": 0, "threads": 1, "precision": "bf16"}
CLIPS = {"modality": "audio", "clip_seconds": 2.5, "mix_prob": 0}
TEACHER = {"model": "resnet18.a1_in1k", "pretrained": True, "epochs": 24, "lr": 2e-3, "batch_size": 16}
STUDENT = {"model_kwargs": {"channels": [16, 32, 64, 128], "stem_width": 8}, "batch_size": 32, "lr": 5e-3}
SEEDS = (0, 1, 2)
DISTILLED = {"student": "resnet10t", "extra_objectives": {"embeddings": 15}, **STUDENT}  # the weight of small-folder


class Experiment:
    def __init__(self, esc10: Path, work: Path, epochs: int, scored_fold: int) -> None:
        self.work = work
        self.epochs = epochs
        work.mkdir(parents=True, exist_ok=True)
        paths = sorted(esc10.absolute().glob("*/*.ogg"))
        for name, folds in {"training": range(1, scored_fold), "scored": [scored_fold]}.items():
            rows = [f'"{path}",{path.parent.name}\n' for path in paths if int(path.name[0]) in folds]
            (work / f"{name}.csv").write_text("path,label\n" + "".join(rows))
        self.common = {"data": work / "training.csv", **CLIPS, **RUNTIME}

    def run(self, name: str, stage: Callable[[Any], Any], config: Callable[..., Any], **settings: Any) -> float:
        path, started = self.work / f"{name}.json", time.process_time()
        if not path.exists():
            defaults = {"output": self.work / name, "epochs": self.epochs, "val_every": 9999, **self.common}
            model = stage(config(**defaults | settings)).model
            seconds = round(time.process_time() - started)
            scores = lc.evaluate(lc.EvalConfig(model=model, data=self.work / "scored.csv", workers=0, threads=1))
            path.write_text(json.dumps({"top1": scores.top1, "loss": round(scores.loss, 3), "cpu_seconds": seconds}))
        print(f"{name}: {path.read_text()}", flush=True)
        return json.loads(path.read_text())["top1"]

    def teach(self) -> float:
        top1, started = self.run("teacher", lc.train, fixed.TrainConfig, **TEACHER), time.process_time()
        places = {"teacher": self.work / "teacher", "cache": self.work / "cache"}
        saved = lc.save(fixed.SaveConfig(epochs=self.epochs, embeddings="fp16", **places, **self.common))
        print(f"cache: {saved.bytes:,} bytes in {time.process_time() - started:.0f} CPU seconds", flush=True)
        return top1

    def labels(self, name: str, **settings: Any) -> float:
        return self.run(f"labels {name}", lc.train, fixed.TrainConfig, model="resnet10t", **STUDENT | settings)

    def cached(self, name: str, **settings: Any) -> float:
        settings = {"cache": self.work / "cache", **DISTILLED, **settings}
        return self.run(f"cached {name}", lc.distill, fixed.DistillConfig, **settings)

    def live(self, name: str, **settings: Any) -> float:
        settings = {"teacher": self.work / "teacher", **DISTILLED, **settings}
        return self.run(f"live {name}", lc.distill, fixed.DistillConfig, live=True, **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("esc10", type=Path)
    parser.add_argument("--work", type=Path, default=Path("esc10-work"))
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--tune", action="store_true")
    given = parser.parse_args()
    experiment = Experiment(given.esc10, given.work, given.epochs, 4 if given.tune else 5)
    if given.tune:
        rows = {f"mix_prob={share}": [experiment.labels(f"mix_prob={share}", mix_prob=share)] for share in (1, 0)}
    else:
        rows = {"teacher": [experiment.teach()]}
        rows["cached"] = [experiment.cached(str(seed), seed=seed) for seed in SEEDS]
        rows["labels alone"] = [experiment.labels(str(seed), seed=seed) for seed in SEEDS]
        rows["live"] = [experiment.live(str(seed), seed=seed) for seed in SEEDS]
    for name, top1 in rows.items():
        print(f"| {name} | {statistics.mean(top1):.1f} | {', '.join(f'{value:.2f}' for value in top1)} |")


if __name__ == "__main__":
    main()
