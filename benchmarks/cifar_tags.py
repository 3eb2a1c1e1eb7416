"""Multi-label distillation against labels alone, for docs/results.md. Run it again to resume.

python benchmarks/cifar_tags.py CIFAR10 [WORK] [--mosaics N] [--epochs N] [--set KEY=VALUE ...]

CIFAR10 has train/ and val/. A mosaic is two of its images side by side, tagged with their classes. No run sees the
mosaics of val/: each one's last model is scored on them afterwards. Other mosaics of train/ choose the labels' recipe.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import fixed
import numpy as np
from PIL import Image

import logitcache as lc
from logitcache.config import presets

NARROW = {"channels": [32, 64, 96, 128], "stem_width": 16}
RECIPES = {"crop and flip": {"mix_prob": 0}, "mixing": {"mix_prob": 1}}
SEEDS = (0, 1, 2)
STORED_EPOCHS = 12


def mosaics(images: list[Path], folder: Path) -> Path:
    """Writes the pictures, and a list of their tags."""
    if not (folder / "tags.csv").exists():
        folder.mkdir(parents=True, exist_ok=True)
        rows = ["path,tags"]
        for number, pair in enumerate(zip(images[::2], images[1::2])):
            Image.fromarray(np.hstack([Image.open(path) for path in pair])).save(folder / f"{number}.png")
            rows.append(f"{number}.png,{'|'.join({path.parent.name for path in pair})}")
        (folder / "tags.csv").write_text("\n".join(rows))
    return folder


def shuffled(folder: Path) -> list[Path]:
    paths = sorted(folder.glob("*/*"))
    return [paths[n] for n in np.random.RandomState(0).permutation(len(paths))]


def main(cifar: Path, work: Path, count: int, epochs: int, overrides: list[str]) -> None:
    def config(command: str, **settings: Any) -> Any:
        return presets.build(command, overrides=overrides, **fixed.KEYS.get(command, {}) | settings)

    def score(model: str, data: Path) -> float:
        return lc.evaluate(config("eval", model=model, data=data)).map

    def row(name: str, models: list[str]) -> None:
        scores = [score(model, val) for model in models]
        print(f"| {name} | {statistics.mean(scores):.1f} | {', '.join(f'{s:.1f}' for s in scores)} |", flush=True)

    def from_labels(recipe: str, seed: int) -> str:
        settings = {**student, **RECIPES[recipe], "seed": seed, "output": work / f"labels {recipe} {seed}"}
        return lc.train(config("train", model="resnet10t", data=labelled, epochs=epochs, **settings)).model

    def distilled(seed: int) -> str:
        settings = {**student, "cache": work / "cached", "seed": seed, "output": work / f"cached {seed}"}
        return lc.distill(config("distill", student="resnet10t", epochs=epochs, **settings)).model

    images = shuffled(cifar / "train")
    labelled = mosaics(images[: 2 * count], work / "labelled")
    tuning, val = mosaics(images[-2000:], work / "tuning"), mosaics(shuffled(cifar / "val"), work / "val")
    student = {"model_kwargs": NARROW, "img_size": "32x64", "batch_size": 64, "val_every": epochs, "log_every": 1000}

    print("| model | mAP | by seed |\n|---|---|---|")
    tuned = {"pretrained": True, "img_size": "64x128", "epochs": 5, "batch_size": 32, "lr": 2e-3, "mix_prob": 0}
    teacher = lc.train(config("train", model="resnet18.a1_in1k", data=labelled, output=work / "teacher", **tuned)).model
    row("teacher", [teacher])
    lc.save(
        config("save", teacher=teacher, data=labelled, cache=work / "cached", epochs=STORED_EPOCHS, topk=5, mix_prob=1)
    )
    recipe = max(RECIPES, key=lambda recipe: score(from_labels(recipe, 0), tuning))
    row(f"labels alone (better recipe: {recipe})", [from_labels(recipe, seed) for seed in SEEDS])
    row("cached, k = 5", [distilled(seed) for seed in SEEDS])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("work", type=Path, nargs="?", default=Path("runs/cifar-tags"))
    parser.add_argument("--mosaics", dest="count", type=int, default=2000)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--set", dest="overrides", action="append", default=[])
    main(**vars(parser.parse_args()))
