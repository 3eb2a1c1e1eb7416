"""`demo`: the whole story in a few minutes, through the same stages as the commands."""

import math
from dataclasses import dataclass
from typing import Any

from logitcache import console
from logitcache.config.commands import (
    CheckConfig,
    DemoConfig,
    DistillConfig,
    EvalConfig,
    Runtime,
    SaveConfig,
    TrainConfig,
)
from logitcache.errors import CacheError
from logitcache.stages import demo_data
from logitcache.stages.check import check
from logitcache.stages.distill import distill
from logitcache.stages.evaluate import evaluate
from logitcache.stages.save import save
from logitcache.stages.train import train

STUDENT = {"channels": [32, 48, 64, 96], "stem_width": 16, "output_stride": 16}
TEACHER_EPOCHS, STORED_EPOCHS, STUDENT_EPOCHS = 36, 4, 16
BATCH = 64


@dataclass(frozen=True)
class Contestant:
    name: str
    top1: float
    parameters: int
    steps: int
    saw: str


@dataclass(frozen=True)
class DemoResult:
    models: list[Contestant]
    test_images: int


def demo(config: DemoConfig) -> DemoResult:
    data, work = config.output / "data", config.output / f"seed-{config.seed}"
    runtime = {key: getattr(config, key) for key in Runtime.model_fields if key != "batch_size"}
    labelled, unlabelled, cache = data / "labelled", data / "unlabelled", work / "cache"
    few, more = demo_data.PARTS["labelled"], demo_data.PARTS["unlabelled"]
    demo_data.unpack(data)

    def fitting(name: str, epochs: int, **settings: Any) -> dict[str, Any]:
        return {
            **runtime,
            "output": work / name,
            "seed": config.seed,
            "epochs": epochs,
            "val_every": math.ceil(epochs / 4),
            **settings,
        }

    console.say(f"\n[1/5] train: fine-tune {config.backbone} on {few} labelled Fashion-MNIST images (Zalando Research)")
    tuning = fitting("teacher", TEACHER_EPOCHS, batch_size=32, img_size=64, lr=2e-3, mix_prob=0)
    teacher = train(TrainConfig(model=config.backbone, pretrained=True, data=labelled, **tuning))

    console.say(f"\n[2/5] save: run the teacher once, on those and on {more:,} unlabelled images")
    sources = {"data": labelled, "unlabelled": unlabelled, "cache": cache}
    save(SaveConfig(teacher=teacher.model, epochs=STORED_EPOCHS, seed=config.seed, mix_prob=0.5, **sources, **runtime))

    console.say("\n[3/5] check: replay some views and compare")
    checked = check(CheckConfig(cache=cache, **runtime))
    if not checked.ok:
        raise CacheError(checked.problems[0].message, checked.problems[0].kind)
    console.say(f"OK: error {checked.error:.1e} on {checked.views} views")

    console.say("\n[4/5] distill: train a small student from the cache, with no teacher in memory")
    batch = config.batch_size or BATCH
    small = {"model_kwargs": STUDENT, "img_size": 28, "batch_size": batch}
    student = distill(DistillConfig(student="resnet10t", cache=cache, **fitting("distilled", STUDENT_EPOCHS, **small)))

    console.say("\n[5/5] train: the same student, recipe and steps, on the labels alone")
    epochs = math.ceil(student.steps / math.ceil(few / batch))
    twin = train(TrainConfig(model="resnet10t", data=labelled, mix_prob=0.5, **fitting("labels", epochs, **small)))

    runs = [
        ("teacher", teacher, f"{config.backbone}'s pre-training, then {few} labelled images"),
        ("student, distilled", student, f"the teacher's targets for those {few} and {more:,} unlabelled images"),
        ("student, labels alone", twin, f"the {few} labelled images, for as many steps"),
    ]
    scores = [evaluate(EvalConfig(model=run.model, data=data / "test", **runtime)) for _, run, _ in runs]
    models = [
        Contestant(name, score.top1, run.parameters, run.steps, saw) for (name, run, saw), score in zip(runs, scores)
    ]
    return DemoResult(models, scores[0].images)
