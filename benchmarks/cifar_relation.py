"""What the relation losses add to logits alone, for docs/results.md. Needs the `transformers` extra. It resumes.

python benchmarks/cifar_relation.py CIFAR [WORK]

The teacher is a head on DINOv2 at 56 px, and the student a small ViT at 32 px. Both have 4×4 patches and a class token.
"""

import sys
from pathlib import Path

import fixed
import torch
import transformers
from cifar_table import Experiment

import logitcache as lc

SIZE, EPOCHS, SEEDS = 56, 20, (0, 1)
SHAPE = {"patch_size": 8, "embed_dim": 96, "depth": 4, "num_heads": 3}


class Probe(torch.nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.backbone = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
        self.head = torch.nn.Linear(self.backbone.config.hidden_size, classes)
        torch.nn.init.zeros_(self.head.weight)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.backbone(pixel_values=images).pooler_output)


def main(cifar: Path, work: Path) -> None:
    experiment = Experiment(cifar, work, threads=1)
    names, cache = sorted(folder.name for folder in (cifar / "train").iterdir()), work / "views"
    teacher, images = lc.Teacher(Probe(len(names)), SIZE, classes=names), {"data": experiment.labelled}
    head = {"epochs": 3, "freeze_epochs": 3, "lr": 2e-3, "batch_size": 25, "img_size": SIZE, "mix_prob": 0}
    lc.train(fixed.TrainConfig(model=teacher, output=work / "teacher", **images, **head))
    lc.save(fixed.SaveConfig(teacher=teacher, cache=cache, epochs=0, mix_prob=0, **images))
    print("| model | top-1 by seed | training |\n|---|---|---|")
    student = {"student": "vit_tiny_patch16_224", "model_kwargs": SHAPE, "img_size": 32, "batch_size": 32, "lr": 1e-3}
    student |= {"live": True, "teacher": teacher, "cache": cache, "epochs": EPOCHS, "val_every": EPOCHS}
    for name, weight in (("logits alone", 0), ("logits and relations", 1)):
        runs = [
            experiment.run(
                f"{name} {seed}",
                lc.distill,
                fixed.DistillConfig,
                seed=seed,
                extra_objectives={"relation": weight},
                **student,
            )
            for seed in SEEDS
        ]
        print(
            f"| {name} | {', '.join(format(run['top1'], '.1f') for run in runs)} | {runs[0]['seconds']:.0f} s |",
            flush=True,
        )
    print(f"| the teacher | {experiment.top1(teacher, cifar):.1f} | |")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2] if sys.argv[2:] else "runs/cifar-relation"))
