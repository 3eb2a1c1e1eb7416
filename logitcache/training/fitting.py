"""Puts a run together from its settings, resumes it if it has begun, and reports how it ended."""

import contextlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.layers import convert_sync_batchnorm

from logitcache import console
from logitcache.config.recipe import SMALL_IMAGE_SIDE, Recipe
from logitcache.config.training import TrainerConfig
from logitcache.data.listing import Root
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError, counted, some
from logitcache.models import classes, loading, students, weights
from logitcache.models.model import Model
from logitcache.runtime.devices import Compute
from logitcache.runtime.ranks import World
from logitcache.training import extras, outcome, stepper, transforms
from logitcache.training.finishing import Finisher
from logitcache.training.gossip import Gossip
from logitcache.training.learner import Learner, Targets, class_weights
from logitcache.training.loop import Trainer, reseed
from logitcache.training.neighbours import NEIGHBOURS, Neighbours
from logitcache.training.outcome import TrainResult
from logitcache.training.run_folder import RunFolder
from logitcache.training.schedule import BatchSampler, TrainData
from logitcache.training.sync import AllReduce, Sync
from logitcache.training.validation import Validation


@dataclass(frozen=True)
class RunSpec:
    """What a stage brings to a run."""

    command: str
    spec: Any
    model: Model
    material: TrainData
    epochs: int
    held_out: tuple[Samples, tuple[Root, ...]] | None  # validation images and their roots
    val_fraction: float
    identity: dict[str, Any]
    targets: Targets = field(default_factory=Targets)
    notes: dict[str, Any] = field(default_factory=dict)


def output_folder(command: str, spec: Any, config: TrainerConfig) -> Path:
    return config.output or Path("runs", f"{command}-{loading.short_name(spec)}")


def new_student(
    spec: Any, names: list[str], config: TrainerConfig, side: int, size: tuple[int, int] | None = None
) -> Model:
    reseed(torch.device("cpu"), config.seed)
    return students.build(spec, names, config, side, size)


def fit(course: RunSpec, config: TrainerConfig, compute: Compute, world: World) -> TrainResult:
    loader = course.material.loader
    # Training crops that keep most of the frame call for the whole frame at test time.
    crop_pct = 1.0 if loader.recipe.scale[0] >= 0.5 else 0.875
    model = replace(course.model, interpolation="bilinear", crop_pct=crop_pct, crop_mode="center")
    folder = RunFolder(output_folder(course.command, course.spec, config), config, world)
    schedule = _schedule(course, config, compute, world, folder.resumed)
    lr = stepper.learning_rate(config, model.module, model.trained, schedule.batch_size)
    parameters, macs = students.cost(model)
    trainer = _trainer(course, config, model, schedule, lr, folder, compute, world)

    settings = _plain(config, course, schedule)
    identity = {key: value for key, value in settings.items() if key not in config.changeable_keys()} | course.identity
    if folder.resumed and config.lr == folder.resumed["lr"]:  # the automatic rate, as config.yaml spells it out
        identity["lr"] = folder.resumed["identity"]["lr"]
    identity["architecture"] = model.architecture or type(model.module).__name__
    identity["starting weights"] = weights.fingerprint(model.module) if model.trained and model.architecture else None
    identity["validation images and labels"] = (
        validation.digest() if (validation := trainer.finisher.validation) else None
    )
    notes = {"command": course.command, "recipe": loader.recipe.model_dump(mode="json"), **course.notes}
    notes |= {
        "val_fraction": course.val_fraction,
        "images": course.material.count,
        "parameters": parameters,
        "macs": macs,
    }
    folder.start(identity, {course.command: settings | {"lr": lr}}, model, notes)

    console.say(
        f"{model.name}: {parameters / 1e6:.2f} M parameters, {macs / 1e6:,.1f} M MACs "
        f"at {'x'.join(map(str, model.size))}. "
        f"{course.material.count:,} images, {counted(schedule.epochs, 'epoch')} of {schedule.epoch_steps:,} steps, "
        f"batch {schedule.batch_size}, lr {lr:.3g}, {compute.device}, {compute.precision}."
    )
    if folder.resumed:
        trainer.load_state_dict(folder.resumed)
        folder.resumed = None
        done = trainer.step >= schedule.steps
        console.say(
            f"{folder.path} is complete; a larger --epochs goes on."
            if done
            else f"Resuming {folder.path} at step {trainer.step:,}."
        )
    if schedule.epochs > 1:
        loader.keep_decoded(config.decoded_mb)
    with contextlib.closing(folder):
        trainer.run()
    return outcome.conclude(model, trainer.finisher, folder, trainer.step)


def _schedule(course: RunSpec, config: TrainerConfig, compute: Compute, world: World, resumed: Any) -> BatchSampler:
    material, size = course.material, course.model.size
    # A resumed run keeps its plan, whatever has become of the defaults since.
    epochs = config.epochs or (resumed["epochs"] if resumed else course.epochs)
    if material.loader.store is None:
        material = replace(material, epochs=range(epochs))
    elif resumed and epochs == resumed["epochs"] and set(resumed["view_epochs"]) <= set(material.epochs):
        material = replace(material, epochs=resumed["view_epochs"])
    usual = 256 if compute.device.type == "cuda" else 64 if max(size) <= 2 * SMALL_IMAGE_SIDE else 32
    # Small data gets small batches, so that an epoch is still several steps.
    automatic = max(min(usual, 1 << max(material.count.bit_length() - 5, 3)), 2 * world.size * config.grad_accum_steps)
    batch_size = config.batch_size or (resumed["batch_size"] if resumed else automatic)
    smallest = batch_size // world.size // config.grad_accum_steps
    if smallest < 1:
        raise ConfigError(
            f"A batch of {batch_size} cannot be split over {world.size} rank(s) and {config.grad_accum_steps} part(s)."
        )
    per_decode = material.loader.views_per_decode(config.views_per_decode or 1)  # more costs some accuracy
    specs, twins = course.targets.specs, "twins" in extras.needs(config.extra_objectives)
    schedule = BatchSampler(
        material, config.seed, epochs, batch_size, per_decode, size, config.start_size, specs, twins
    )
    for each in schedule.sizes():
        material.loader.spec(each)
        _try_training(replace(course.model, size=each), min(smallest, 2), config.freeze_bn)
    return schedule


def _try_training(model: Model, count: int, frozen: bool) -> None:
    """Fails now, with the reason, if the model cannot take this size or so small a batch."""
    spatial: list[int] = []
    layers = [layer for layer in model.module.modules() if isinstance(layer, stepper.BatchNorm)]
    hooks = [layer.register_forward_pre_hook(lambda _, x: spatial.append(x[0][0, 0].numel())) for layer in layers]
    try:
        model.output_count()
    finally:
        for hook in hooks:
            hook.remove()
    if not frozen and count * min(spatial, default=2) < 2:
        raise ConfigError(
            f"{model.name}'s BatchNorm cannot train on one view at a time. Raise -b, or set freeze_bn=true."
        )


def _trainer(
    course: RunSpec,
    config: TrainerConfig,
    model: Model,
    schedule: BatchSampler,
    lr: float,
    folder: RunFolder,
    compute: Compute,
    world: World,
) -> Trainer:
    assert model.classes is not None
    loader = course.material.loader
    labels = loader.samples.labels(loader.label_index)[~course.material.excluded]
    if config.label_weight and not (labels >= 0).any():
        raise ConfigError("label_weight is above 0, but no image has a label.")
    if model.headless and not config.extra_objectives:
        raise ConfigError(
            "Nothing would be learnt: there are no logits to use, label_weight is 0 and extra_objectives is empty. "
            + (
                "Add -c embeddings or -c contrastive."
                if course.targets.embedding_size
                else "Give one of them a weight."
            )
        )
    by_class = (
        torch.ones(0)
        if model.headless
        else class_weights(config.class_weights, labels, loader.label_index, len(model.classes))
    )
    validation, transform = _validation(course, config, model), transforms.create(model, config)
    model = replace(model, module=transform.module)
    if config.sync_bn and world.size > 1:
        if compute.device.type != "cuda":
            raise ConfigError("sync_bn needs CUDA: torch has no synchronised BatchNorm for other devices.")
        model = replace(model, module=convert_sync_batchnorm(model.module))
    learner = Learner(model, transform, course.targets, config, by_class, world)
    if config.freeze_epochs and (model.headless or not students.head_names(model.module)):
        raise ConfigError(f"freeze_epochs trains the head alone, but {model.name} has no linear head. Set it to 0.")
    compute.place(learner)
    if config.compile:
        learner.forward_student = torch.compile(learner.student.__call__)
    steps = stepper.Stepper(learner, config, lr, schedule, compute)
    sync: Sync
    if config.sync == "allreduce" or world.size == 1:
        unused = model.headless and "features" not in extras.needs(config.extra_objectives)
        sync = AllReduce(learner, world, some_unused=unused or config.freeze_epochs > 0 or transform.some_unused)
    else:
        sync = Gossip(learner, world, overlap=config.sync == "gossip_overlap")
    finisher = Finisher(config, transform, learner.normalize, schedule, validation, compute, world)
    return Trainer(config, schedule, learner, course.targets, steps, sync, finisher, folder, compute, world)


def _validation(course: RunSpec, config: TrainerConfig, model: Model) -> Validation | None:
    if course.held_out is None:
        console.say("No validation data (--val or --val-fraction), so the last epoch's model is kept.")
        return None
    assert model.classes is not None
    (samples, roots), loader = course.held_out, course.material.loader
    if len(
        twice := np.flatnonzero(np.isin(samples.rows["hash"], loader.samples.rows["hash"][~course.material.excluded]))
    ):
        examples = some([samples.keys[n] for n in twice[:3].tolist()])
        console.warn(
            f"{len(twice):,} validation image(s) are also in the training data, which flatters the scores: {examples}"
        )
    if model.headless:
        excluded = course.material.excluded
        voters = loader.samples.take(~excluded) if excluded.any() else loader.samples
        return Neighbours(samples, roots, voters, loader.roots, model, NEIGHBOURS)
    outputs = classes.Outputs(model.name, len(model.classes), model.classes)
    index = classes.label_index(samples.classes, outputs, aliases=loader.label_index)
    return Validation(samples, roots, index, model, config.restrict_classes)


def _plain(config: TrainerConfig, course: RunSpec, schedule: BatchSampler) -> dict[str, Any]:
    """The settings with their automatic values filled in, as plain data that works as a preset."""
    values = {key: getattr(config, key) for key in type(config).model_fields if key not in Recipe.model_fields}
    values |= course.material.loader.recipe.model_dump()
    values |= {"epochs": schedule.epochs, "batch_size": schedule.batch_size, "img_size": schedule.size}
    values |= {"views_per_decode": schedule.views_per_decode, "val_fraction": course.val_fraction}
    values["weight_decay"] = stepper.weight_decay(config)
    return json.loads(json.dumps(values, default=lambda v: str(v) if isinstance(v, Path) else loading.short_name(v)))
