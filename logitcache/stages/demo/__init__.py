"""`demo`: the whole story in a few minutes, through the same stages as the commands."""

import math
from dataclasses import dataclass
from typing import Any

from logitcache import console
from logitcache.config.commands import CheckConfig, DemoConfig, DistillConfig, EvalConfig, SaveConfig, TrainConfig
from logitcache.config.runtime import RuntimeConfig
from logitcache.errors import CacheError
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.stages.check import check
from logitcache.stages.demo import cases
from logitcache.stages.distill import distill
from logitcache.stages.evaluate import evaluate
from logitcache.stages.save import save
from logitcache.stages.train import train
from logitcache.training.outcome import TrainResult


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


@puts_back_settings
def demo(config: DemoConfig) -> DemoResult:
    case = cases.built_in(config) if config.data is None else cases.own(config)
    work, batch = config.output / f"{case.name}-seed-{config.seed}", config.batch_size or 64
    runtime = {key: getattr(config, key) for key in RuntimeConfig.model_fields if key != "batch_size"}
    images = {"data": case.labelled, "unlabelled": case.unlabelled, "cache": work / "cache"}
    labels = f"{case.label_count:,} labelled images"
    everything = labels + (f" and {case.unlabelled_count:,} unlabelled ones" if case.unlabelled else "")

    def run(name: str, epochs: int) -> dict[str, Any]:
        """No run sees the test images, and each keeps its last epoch."""
        return {
            "output": work / name,
            "seed": config.seed,
            "epochs": epochs,
            "val_every": math.ceil(epochs / 4),
            "val_fraction": 0,
            "augment": "strong",
            **runtime,
        }

    console.say(f"\n[1/5] train: make a teacher by fitting a head on {case.backbone}, with {labels}")
    fitting = {**run("teacher", case.head_epochs), **case.recipe, **case.head_settings, "mix_prob": 0}
    head = train(
        TrainConfig(
            model=case.model,
            data=case.labelled,
            pretrained=True,
            fit_head=False,
            freeze_epochs=case.head_epochs,
            **fitting,
        )
    )
    teacher = case.teacher or head.model

    console.say(f"\n[2/5] save: run the teacher once, on {everything}")
    views: dict[str, Any] = {"epochs": case.stored_epochs, "seed": config.seed, "augment": "strong", **case.recipe}
    save(SaveConfig(teacher=teacher, embeddings=None, **views, **images, **runtime))

    console.say("\n[3/5] check: replay some views and compare")
    checked = check(CheckConfig(teacher=teacher, **images, **runtime))
    if not checked.ok:
        raise CacheError(checked.problems[0].message, checked.problems[0].kind)
    console.say(f"OK: error {checked.error:.1e} on {checked.views} views")

    console.say("\n[4/5] distill: train a small student from the cache, without the teacher")
    small = {**case.student_settings, "batch_size": batch}
    student = distill(
        DistillConfig(student="resnet10t", label_weight=0, **images, **small, **run("distilled", case.student_epochs))
    )
    assert isinstance(student, TrainResult)

    console.say("\n[5/5] train: the same student, recipe and steps, on the labels alone")
    epochs = math.ceil(student.steps / math.ceil(case.label_count / batch))
    twin = train(TrainConfig(model="resnet10t", data=case.labelled, **small, **case.recipe, **run("labels", epochs)))

    entries = [
        ("teacher", teacher, head, f"{labels}, on top of {case.backbone}"),
        ("student, distilled", student.model, student, f"the teacher's targets for {everything}"),
        ("student, labels alone", twin.model, twin, f"{labels}, for as many steps"),
    ]
    models = []
    for name, model, result, saw in entries:
        score = evaluate(EvalConfig(model=model, data=case.test, **runtime))
        assert score.top1 is not None
        models.append(Contestant(name, score.top1, result.parameters, result.steps, saw))
    return DemoResult(models, score.images)
