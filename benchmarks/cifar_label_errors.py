"""How well `inspect` finds swapped labels, for docs/results.md. It resumes.

python benchmarks/cifar_label_errors.py CIFAR [WORK]

The teacher is a ResNet-18, fine-tuned on other training images than those that it judges.
"""

import csv
import random
import sys
from pathlib import Path

import fixed

import logitcache as lc

SWAPPED = 0.05
JUDGED, FITTED = slice(2000, 2200), slice(2200, 4700)  # of each class's sorted files


def write_list(path: Path, labels: dict[str, str]) -> Path:
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(labels.items())
    return path


def main(cifar: Path, work: Path) -> None:
    folders = sorted((cifar / "train").iterdir())
    fitted, judged = (
        {str(path): f.name for f in folders for path in sorted(f.iterdir())[part]} for part in (FITTED, JUDGED)
    )
    names, chance = [folder.name for folder in folders], random.Random(0)
    swapped = set(chance.sample(sorted(judged), round(SWAPPED * len(judged))))
    judged |= {path: chance.choice([name for name in names if name != judged[path]]) for path in sorted(swapped)}
    work.mkdir(parents=True, exist_ok=True)
    clean, noisy, cache = (
        write_list(work / "fitted.csv", fitted),
        write_list(work / "judged.csv", judged),
        work / "cache",
    )

    tuning = {"pretrained": True, "img_size": 64, "epochs": 1, "batch_size": 64, "lr": 3e-3, "mix_prob": 0}
    teacher = lc.train(fixed.TrainConfig(model="resnet18.a1_in1k", data=clean, output=work / "teacher", **tuning)).model
    lc.save(fixed.SaveConfig(teacher=teacher, data=noisy, cache=cache, epochs=8, mix_prob=0))
    lc.inspect(lc.InspectConfig(cache=cache, html=work / "report.html", suspects=work / "suspects.csv"))

    with open(work / "suspects.csv", newline="") as file:
        suspects = [row["path"] for row in csv.DictReader(file)][: len(swapped)]
    print(f"The teacher's top-1 is {lc.evaluate(lc.EvalConfig(model=teacher, data=cifar)).top1:.1f}.")
    print(f"{len(swapped & set(suspects))} of the first {len(swapped)} suspects are true swaps.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2] if sys.argv[2:] else "runs/label-errors"))
