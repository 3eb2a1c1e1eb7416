"""How a run ends: its best epoch exported, in every shape that it was trained in."""

from dataclasses import dataclass

from logitcache.models import students
from logitcache.models.model import Model
from logitcache.training.finishing import Finisher
from logitcache.training.run_folder import RunFolder


@dataclass(frozen=True)
class Shape:
    model: str
    top1: float | None
    parameters: int
    macs: int


@dataclass(frozen=True)
class TrainResult:
    """What `train` and `distill` return. Scores are the exported model's, in percent; None with no validation data."""

    model: str
    """The exported model's folder."""
    top1: float | None
    top5: float | None
    balanced: float | None
    loss: float | None
    recall: dict[str, float] | None
    neighbours: int | None
    """How many nearest neighbours voted, for a headless model."""
    best_epoch: int
    epochs: int
    steps: int
    parameters: int
    macs: int
    seconds: float
    shapes: list[Shape]
    """Every exported model, `model` first."""


def conclude(model: Model, finisher: Finisher, folder: RunFolder, steps: int) -> TrainResult:
    weights, best = folder.export_best(), folder.ranking[0]
    scores = best["scores"] or dict.fromkeys(("top1", "top5", "balanced", "loss", "recall"))
    shapes = [Shape(str(folder.path / "model"), scores["top1"], *students.cost(model))]
    for name, other in finisher.transform.others(weights).items():
        other.module = finisher.recalibrated(other.module)
        own, (parameters, macs) = finisher.scores(other.module), students.cost(other)
        folder.export_other(name, other, own, {"parameters": parameters, "macs": macs})
        shapes.append(Shape(str(folder.path / name), own.top1 if own else None, parameters, macs))
    return TrainResult(
        model=shapes[0].model,
        **scores,
        neighbours=finisher.validation.neighbours if finisher.validation else None,
        best_epoch=best["epoch"],
        epochs=steps // finisher.schedule.epoch_steps,
        steps=steps,
        parameters=shapes[0].parameters,
        macs=shapes[0].macs,
        seconds=folder.seconds,
        shapes=shapes,
    )
