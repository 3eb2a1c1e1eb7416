"""Prints the int8 table of docs/results.md. Run it again to resume.

python benchmarks/cifar_int8.py CIFAR10 [WORK]

CIFAR10 has train/ and val/. val/ decides nothing: a held-out part of train/ chooses the layers that stay in float.
"""

import argparse
from pathlib import Path
from typing import Any

import fixed
from cifar_full import NARROW

import logitcache as lc
from logitcache.cli import summaries

RUN = {"batch_size": 64, "workers": 0, "threads": 1}
VIEWS = {"augment": "mild", "mix_prob": 0}
HELD_OUT = 0.06


def main(cifar: Path, work: Path) -> None:
    mobilenet, resnet, qat, cache = (work / name for name in ("mobilenet", "resnet", "qat", "cache"))
    data = {"data": cifar / "train", "val_fraction": HELD_OUT}
    tuned = {"model": "mobilenetv3_small_100.lamb_in1k", "pretrained": True, "img_size": 64, "epochs": 2, "lr": 2e-3}
    lc.train(fixed.TrainConfig(output=mobilenet, **tuned, **data, **VIEWS, **RUN))
    lc.save(fixed.SaveConfig(teacher=mobilenet, cache=cache, epochs=4, threads=1, **data, **VIEWS))
    taught = {"cache": cache, "augment": "auto", **RUN}
    narrow = {"student": "resnet10t", "model_kwargs": NARROW, "img_size": 32, "label_weight": 0.5}
    lc.distill(fixed.DistillConfig(output=resnet, epochs=8, **narrow, **taught))
    lc.distill(fixed.DistillConfig(student=mobilenet, output=qat, transform="qat", epochs=4, lr_base=2e-3, **taught))

    def exported(run: Path, ending: str, **settings: Any) -> Path:
        if not (file := work / f"{run.name}-{ending}.onnx").exists():
            lc.export(lc.ExportConfig(model=run, output=file, threads=1, **settings))
        return file

    int8 = {"int8": True, "cache": cache}
    files = [exported(run, "float") for run in (resnet, mobilenet)]
    files += [exported(run, "int8", max_loss=100, **int8) for run in (resnet, mobilenet, qat)]
    files.append(exported(mobilenet, "partly-int8", **int8))
    print(summaries.compare(lc.compare(lc.CompareConfig(model=files, data=cifar / "val", threads=1, timing_seconds=3))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("work", type=Path, nargs="?", default=Path("runs/cifar-int8"))
    main(**vars(parser.parse_args()))
