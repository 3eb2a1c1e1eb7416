"""Features from unlabelled CIFAR-10 images, for docs/results.md. Needs the `transformers` extra. It resumes.

python benchmarks/cifar_features.py CIFAR [WORK]

No run sees a label. Each model is then scored on val/ by a vote of its 20 nearest neighbours among the training images.
"""

import csv
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import timm
import torch

import logitcache as lc

TEACHER, TEACHER_SIZE = "hf-hub:facebook/dinov2-small", 84
IMAGES, STORED_EPOCHS, EPOCHS = slice(0, 600), 4, 24  # of each class's sorted files
SHAPE = {"channels": [32, 64, 96, 128], "stem_width": 16, "output_stride": 16}
STUDENT = ["--img-size", 32, "-b", 128, "--epochs", EPOCHS, "--set", f"model_kwargs={json.dumps(SHAPE)}"]
STRONG = ["--set", "augment=strong"]
STUDENT += [*STRONG, "--val-fraction", 0]
# MoCo's own defaults suit runs of a million steps.
SHORT_MOCO = "extra_objectives.moco={momentum: 0.99, temperature: 0.2, queue: 2048}"


def run(work: Path, name: str, *arguments: Any) -> dict[str, Any]:
    if not (path := work / f"{name}.json").exists():
        command = [sys.executable, "-m", "logitcache", *map(str, arguments), "--json"]
        path.write_bytes(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return json.loads(path.read_text())


def main(cifar: Path, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    paths = [path for folder in sorted((cifar / "train").iterdir()) for path in sorted(folder.iterdir())[IMAGES]]
    images, voters, cache = work / "images.csv", work / "voters.csv", work / "cache"
    for target, rows in ((images, [[path] for path in paths]), (voters, [[path, path.parent.name] for path in paths])):
        with open(target, "w", newline="") as file:
            csv.writer(file).writerows(rows)

    def row(name: str, model: Any, seconds: str = "", **settings: Any) -> None:
        top1 = lc.evaluate(lc.EvalConfig(model=model, data=cifar, reference=voters, **settings)).top1
        print(f"| {name} | {top1:.1f} | {seconds} |", flush=True)

    print("| model | k-NN top-1 | wall time |\n|---|---|---|")
    source = ["--teacher", TEACHER, "--img-size", TEACHER_SIZE, "--data", images, "--epochs", STORED_EPOCHS]
    saved = run(work, "save", "save", "-c", "embeddings", *source, "--cache", cache, "--set", "mix_prob=0.5", *STRONG)
    for name in ("embeddings", "contrastive"):
        options = ["-c", name, "--student", "resnet10t", "--cache", cache, "--output", work / name]
        result = run(work, name, "distill", *options, *STUDENT)
        row(f"`distill -c {name}`", result["model"], f"{result['seconds']:.0f} s")
    for name, more in (("simclr", []), ("moco", ["--set", SHORT_MOCO])):
        options = ["-c", name, "--model", "resnet10t", "--data", images, "--output", work / name]
        result = run(work, name, "train", *options, *STUDENT, *more)
        row(f"`train -c {name}`", result["model"], f"{result['seconds']:.0f} s")
    torch.manual_seed(0)
    row("a random student", timm.create_model("resnet10t", num_classes=0, **SHAPE), img_size=32)
    row(
        "the teacher",
        TEACHER,
        f"`save`: {saved['seconds']:.0f} s, {saved['bytes'] / 1e6:.1f} MB",
        img_size=TEACHER_SIZE,
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2] if sys.argv[2:] else "runs/cifar-features").absolute())
