"""How a run ends: its best epoch exported, in every shape that it was trained in."""

import copy
from dataclasses import dataclass, replace

from logitcache.models import students
from logitcache.models.model import Model
from logitcache.training import catch_all, methods
from logitcache.training.evaluator import Evaluator
from logitcache.training.methods.parts import reshaping
from logitcache.training.output.run_folder import MODEL, RunFolder


@dataclass(frozen=True)
class Shape:
    model: str
    top1: float | None
    parameters: int
    macs: int
    map: float | None = None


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
    agreement: float | None = None
    """How often its top class is the teacher's. None with no teacher's classes."""
    agreement_on: str | None = None
    """`validation` for unlabelled validation images; `training` for the training views of `best_epoch`."""
    map: float | None = None
    """Mean average precision. This and the next three are for multi-label runs."""
    f1: float | None = None
    """The mean over the classes, at `thresholds`."""
    average_precision: dict[str, float] | None = None
    thresholds: dict[str, float] | None = None
    """The probability from which each class counts as present, chosen on the validation images."""
    validation_images: int = 0
    floor: float | None = None
    """The score of a head on the frozen student, by the run's own metric. If that was exported, `best_epoch` is 0."""


def conclude(student: Model, evaluator: Evaluator, folder: RunFolder, steps: int) -> TrainResult:
    """Exports from the best checkpoint, so that the folder is right whatever an earlier start left in it."""
    weights, exported_weights = folder.best_weights()
    trained = replace(student, module=copy.deepcopy(student.module))
    reshaping.load_weights(evaluator.transforms, trained.module, weights)
    model = methods.exported(evaluator.transforms, trained)
    best, (parameters, macs) = folder.ranking[0], students.cost(model)
    weights, final = exported_weights or weights, best["scores"]
    if evaluator.catch_all:
        model.module.load_state_dict(weights)
        catch_all.fit(model, evaluator)
        weights, final = model.module.state_dict(), evaluator.scores(model)
    folder.export(model, weights, scores=final, parameters=parameters, macs=macs)
    scores = final or {}
    shapes = [Shape(str(folder.path / MODEL), scores.get("top1"), parameters, macs, scores.get("map"))]
    for name, variant in evaluator.variants(trained).items():
        if evaluator.catch_all:
            catch_all.fit(variant, evaluator)
        own, (parameters, macs) = evaluator.scores(variant), students.cost(variant)
        folder.export(variant, variant.module.state_dict(), name, scores=own, parameters=parameters, macs=macs)
        shapes.append(Shape(str(folder.path / name), (own or {}).get("top1"), parameters, macs, (own or {}).get("map")))
    agreement, agreement_on = best.get("agreement"), "training"
    if "agreement" in scores:
        agreement, agreement_on = scores["agreement"], "validation"
    return TrainResult(
        model=shapes[0].model,
        **{key: scores.get(key) for key in ("top1", "top5", "balanced", "loss", "recall")},
        **{key: scores.get(key) for key in ("map", "f1", "average_precision", "thresholds")},
        neighbours=evaluator.validation.neighbours if evaluator.validation else None,
        best_epoch=best["epoch"],
        epochs=steps // evaluator.sampler.epoch_steps,
        steps=steps,
        parameters=shapes[0].parameters,
        macs=shapes[0].macs,
        seconds=folder.seconds,
        shapes=shapes,
        agreement=agreement,
        agreement_on=None if agreement is None else agreement_on,
        validation_images=len(evaluator.validation.samples) if evaluator.validation else 0,
        floor=folder.floor,
    )
