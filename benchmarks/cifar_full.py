"""Cached, live and labels-only students on all of CIFAR-10, for docs/results.md. It wants a GPU to itself.

python benchmarks/cifar_full.py CIFAR10 [WORK] [--epochs N]

CIFAR10 has train/ and val/. Each run's last model is scored on val/, and its time is that of the whole call.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import fixed

import logitcache as lc

NARROW = {"channels": [32, 64, 96, 128], "stem_width": 16, "output_stride": 16}


def main(cifar: Path, work: Path, epochs: int) -> None:
    def row(name: str, stage: Any, config: Any) -> None:
        started = time.perf_counter()
        top1 = getattr(stage(config), "top1", None)
        print(f"| {name} | {f'{top1:.1f}' if top1 else ''} | {time.perf_counter() - started:.0f} s |", flush=True)

    def distilled(name: str, **settings: Any) -> None:
        config = fixed.DistillConfig(
            student="resnet10t", cache=work / "cache", output=work / name, **student, **settings
        )
        row(name, lc.distill, config)

    student = {"model_kwargs": NARROW, "img_size": 32, "batch_size": 512, "epochs": epochs, "val_every": epochs}
    tuned = {"pretrained": True, "img_size": 64, "epochs": 6, "val_every": 6, "batch_size": 256, "lr": 3e-3}
    print("| run | top-1 | wall time |\n|---|---|---|")
    teacher = fixed.TrainConfig(model="resnet18.a1_in1k", data=cifar, output=work / "teacher", mix_prob=0, **tuned)
    row("teacher", lc.train, teacher)
    row("save", lc.save, fixed.SaveConfig(teacher=work / "teacher", data=cifar, cache=work / "cache", epochs=epochs))
    distilled("cached")
    distilled("live", live=True)
    row("labels", lc.train, fixed.TrainConfig(model="resnet10t", data=cifar, output=work / "labels", **student))
    distilled("cached, rendered on the CPU", render="cpu")
    distilled("cached, another seed", seed=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("work", type=Path, nargs="?", default=Path("runs/cifar-full"))
    parser.add_argument("--epochs", type=int, default=20)
    main(**vars(parser.parse_args()))
