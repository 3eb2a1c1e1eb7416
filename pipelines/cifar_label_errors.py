"""How well `inspect` finds swapped labels, for docs/results.md. Needs the `transformers` extra.

python pipelines/cifar_label_errors.py CIFAR [WORK]

The teacher is a head on DINOv2, fitted on other training images than those that it judges.
"""

import csv
import random
import sys
from pathlib import Path

import torch
import transformers

import logitcache as lc

SIZE, SWAPPED = 112, 0.05
FITTED, JUDGED = slice(0, 100), slice(2000, 2200)  # of each class's sorted files


class Probe(torch.nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.backbone = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
        self.head = torch.nn.Linear(self.backbone.config.hidden_size, classes)
        torch.nn.init.zeros_(self.head.weight)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.backbone(pixel_values=images).pooler_output)


def write_list(path: Path, labels: dict[str, str]) -> Path:
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(labels.items())
    return path


if __name__ == "__main__":
    folders, work = (
        sorted(Path(sys.argv[1], "train").absolute().iterdir()),
        Path(sys.argv[2] if sys.argv[2:] else "runs/label-errors"),
    )
    fitted, judged = (
        {str(path): f.name for f in folders for path in sorted(f.iterdir())[part]} for part in (FITTED, JUDGED)
    )
    names, chance = [folder.name for folder in folders], random.Random(0)
    swapped = set(chance.sample(sorted(judged), round(SWAPPED * len(judged))))
    judged |= {path: chance.choice([name for name in names if name != judged[path]]) for path in sorted(swapped)}
    work.mkdir(parents=True, exist_ok=True)

    teacher, recipe = lc.Teacher(Probe(len(names)), SIZE, classes=names), {"mix_prob": 0}
    head = {"epochs": 2, "freeze_epochs": 2, "lr": 2e-3, "batch_size": 25, "img_size": SIZE}
    lc.train(
        lc.TrainConfig(
            model=teacher, data=write_list(work / "fitted.csv", fitted), output=work / "teacher", **head, **recipe
        )
    )
    lc.save(
        lc.SaveConfig(
            teacher=teacher, data=write_list(work / "judged.csv", judged), cache=work / "cache", epochs=2, **recipe
        )
    )
    lc.inspect(lc.InspectConfig(cache=work / "cache", html=work / "report.html", suspects=work / "suspects.csv"))

    with open(work / "suspects.csv", newline="") as file:
        suspects = [row["path"] for row in csv.DictReader(file)][: len(swapped)]
    print(f"{len(swapped & set(suspects))} of the first {len(swapped)} suspects are true swaps")
