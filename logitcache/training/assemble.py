"""Puts a run together from its settings, and resumes it if it has begun."""

import contextlib
import json
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from timm.layers import convert_sync_batchnorm

from logitcache import console
from logitcache.config.clips import ClipInput
from logitcache.config.recipe import DataFacts, Recipe
from logitcache.config.training import TrainerConfig
from logitcache.data import shares
from logitcache.data.holdout import HeldOut
from logitcache.data.learnt import Learnt
from logitcache.data.source import NOUNS
from logitcache.errors import ConfigError, counted
from logitcache.models import arithmetic, loading, students, weights
from logitcache.models.model import Model
from logitcache.models.notes import ModelNotes
from logitcache.remote.url import is_location
from logitcache.replay.stream import ViewStream
from logitcache.replay.train_data import TrainData
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime.devices import Compute, restore_strides
from logitcache.runtime.graphs import Graphs, ImagesThenGraphs
from logitcache.runtime.ranks import World
from logitcache.scoring import audible, order_check
from logitcache.scoring.agreement import Agreement
from logitcache.scoring.top1 import image_hashes
from logitcache.training import defaults, floor, methods, unused_keys, validation_images
from logitcache.training.batches import sampler_defaults
from logitcache.training.batches.sampler import BatchSampler
from logitcache.training.divergence import DivergenceWatch
from logitcache.training.evaluator import Evaluator
from logitcache.training.methods.parts.contract import Setup
from logitcache.training.output import run_identity
from logitcache.training.output.run_folder import RunFolder
from logitcache.training.run import VALIDATION_IS_DUE, Run
from logitcache.training.step import drop_path, optimizer_defaults
from logitcache.training.step.optimization import Optimization
from logitcache.training.step.student_loss import StudentLoss, TargetSource
from logitcache.training.step.training_step import TrainingStep, reseed
from logitcache.training.tasks import Task, task_of

_VALIDATION = "validation images and labels"


@dataclass(frozen=True)
class RunSpec:
    """What a stage brings to a run."""

    command: str
    student: Any  # as the user named it
    model: Model
    data: TrainData
    epochs: int  # the default
    held_out: HeldOut | None
    val_fraction: float
    identity: dict[str, Any]
    source: TargetSource = field(default_factory=TargetSource)
    by_agreement: validation_images.AgreementMaker | None = None  # validates on images with no labels
    lost_images_allowed: bool = False
    notes: ModelNotes = field(default_factory=lambda: ModelNotes())
    holds_out: str | None = None  # the kind of `holdout.Share`, if that is what `held_out` is
    choices: dict[str, Any] = field(default_factory=dict)  # the stage's values for keys that were not given
    catch_all: tuple[int, float] | None = None  # as `Evaluator` has it


def new_student(
    spec: Any,
    names: list[str],
    config: TrainerConfig,
    data: DataFacts,
    size: tuple[int, int] | None = None,
    clip: ClipInput | None = None,
) -> Model:
    reseed(torch.device("cpu"), config.seed)
    return students.build(spec, names, config, data, size, clip)


@dataclass(frozen=True)
class Prepared:
    """A run that has passed every check, and has written nothing yet."""

    run: Run
    stream: ViewStream
    begin: Callable[[], None]  # starts it in its folder, or resumes it
    must_beat_chance: bool


def prepare(
    spec: RunSpec,
    config: TrainerConfig,
    folder: RunFolder,
    compute: Compute,
    world: World,
    streams: dict[Hashable, ViewStream],
    undo: contextlib.ExitStack,
) -> Prepared:
    """Runs with the same order share an entry of `streams`. `undo` gets what must be put back after training."""
    loader, resumed = spec.data.loader, folder.resumed
    learnt = folder.learnt_so_far() or _learnt(spec)
    spec = replace(spec, model=replace(_framed(spec.model, loader, resumed), notes={}))
    compute = compute.for_training()
    compute = compute.preferring(resumed["precision"]) if resumed else arithmetic.fastest([spec.model], compute)
    twins = "twins" in methods.needs(config.extra_objectives, config.transforms)
    sampler = sampler_defaults.sampler_for(
        spec.data, spec.model, spec.epochs, spec.source.specs, twins, config, config, folder, compute.device, world
    )
    resolved = _resolved(config, spec, sampler, compute, resumed)
    folder.eval_metric = resolved.eval_metric
    if sampler.order_key not in streams:
        streams[sampler.order_key] = ViewStream(loader, compute.device, config, repeats=sampler.epochs > 1)
    stream = streams[sampler.order_key]
    parameters, macs = students.cost(spec.model)
    student_identity = run_identity.of_student(spec.model, spec.student)
    first_weights = None if spec.model.architecture else weights.fingerprint(spec.model.module)
    if not resumed:
        if spec.model.hears:
            audible.require(spec.model, loader.samples.take(~spec.data.excluded), loader.roots, config)
        order_check.align_head(spec.model, loader.samples, loader.roots, loader.label_index, compute.device)
    # A module of the caller's is trained in place, and changed in no other way.
    undo.callback(restore_strides, spec.model.module)
    task = _task(spec, resolved)
    has_floor = not resumed and config.fit_head and students.is_pretrained(spec.model)
    if has_floor:
        if stream.render == "cpu":
            loader.keep_decoded(config.decoded_mb)
        has_floor = floor.fit_head(spec.model, task, resolved.label_weight, spec.source, sampler, compute, world)
    run = _run(spec, task, learnt, resolved, sampler, stream, folder, compute, world)
    if config.drop_path_ramp:
        undo.enter_context(drop_path.ramped(run.student.module, run.training_step.drop_path_share))
    unused_keys.warn(config, spec.student, run, stream.render)
    chosen, chose_length = defaults.chosen_keys(config, resumed), not config.epochs
    chose_length &= not resumed or resumed["chose_length"]
    own = _identity(run, spec, config, resolved, student_identity)
    own |= {"chosen": chosen, "chose_length": chose_length, "holds_out": spec.holds_out}
    if spec.val_fraction or spec.holds_out:
        own[shares.HELD_OUT] = image_hashes(spec.held_out[0]) if spec.held_out else torch.zeros(0, dtype=torch.int64)
    # What the user has asked for also holds when the model teaches, and the rest does not.
    unasked = [key for key in chosen if config.augment == "auto" or key not in Recipe.model_fields]
    own["unasked"] = resumed["unasked"] if resumed else unasked
    if not spec.model.architecture:
        own["first_weights"] = (resumed or {}).get("first_weights") or first_weights
    own |= {"precision": compute.precision, "crop_mode": spec.model.crop_mode, "scored_clips": spec.model.scored_clips}

    def begin() -> None:
        notes: ModelNotes = {"command": spec.command, "recipe": loader.recipe.in_use(), **spec.notes}
        notes |= {"parameters": parameters, "macs": macs, "val_fraction": spec.val_fraction, "images": spec.data.count}
        notes |= {"unasked": own["unasked"], "holds_out": spec.holds_out}
        if spec.held_out and learnt.is_exactly(spec.held_out[0]):
            notes["validated_on_training_set"] = True
        # A new run with these settings is to choose its share as this one did.
        settings = {
            key: value for key, value in _plain(resolved).items() if not (spec.holds_out and key == "val_fraction")
        }
        folder.start(own, {spec.command: settings}, notes, learnt)
        console.say(
            f"{spec.model.name}: {parameters / 1e6:.2f} M parameters, {macs / 1e6:,.1f} M MACs "
            f"at {spec.model.describe_input()}. {spec.data.count:,} {NOUNS[loader.recipe.modality]}s, "
            f"{counted(sampler.epochs, 'epoch')} of {sampler.epoch_steps:,} steps, "
            f"batch {sampler.batch_size}, {resolved.describe_lr()}, {compute.device}, {compute.precision}."
        )
        if folder.resumed:
            _resume(run, folder)
        elif has_floor and run.evaluator.validation and all(each.keeps_floor for each in run.evaluator.transforms):
            run.validate_or_save(checkpoint=False)

    return Prepared(run, stream, begin, chose_length if config.must_beat_chance is None else config.must_beat_chance)


def _learnt(spec: RunSpec) -> Learnt:
    """The run's images, and those that its first weights have learnt from."""
    samples = spec.data.loader.samples
    own = Learnt.of(samples.take(~spec.data.excluded) if spec.data.excluded.any() else samples, spec.data.loader.roots)
    return own + earlier if (earlier := Learnt.of_models([spec.model.notes])) else own


def _framed(model: Model, loader: ViewLoader, resumed: dict[str, Any] | None) -> Model:
    """With the way in which it takes a whole picture, which is like the views that it learns from."""
    crop_mode = "squash" if loader.recipe.shows_whole(loader.samples.facts(), loader.size) else "center"
    # Training crops that keep most of the frame call for the whole frame at test time.
    crop_pct = 1.0 if loader.recipe.scale[0] >= 0.5 else 0.875
    crop_mode = resumed["crop_mode"] if resumed else crop_mode
    model = replace(model, scored_clips=resumed["scored_clips"] if resumed else None)
    return replace(model, interpolation="bilinear", crop_pct=crop_pct, crop_mode=crop_mode)


def _resolved(
    config: TrainerConfig, spec: RunSpec, sampler: BatchSampler, compute: Compute, resumed: dict[str, Any] | None
) -> TrainerConfig:
    """The settings with their automatic values filled in."""
    if not resumed:
        optimizer_defaults.require_exact_resume(config)
    model, batch_size = spec.model, sampler.batch_size
    config = config.model_copy(update=defaults.fine_tuning(config, model, spec.data.count, batch_size))
    lr = (
        None
        if config.relative_lr
        else optimizer_defaults.learning_rate(config, model.module, model.trained, batch_size)
    )
    automatic = {
        **spec.choices,
        "lr": lr,
        "weight_decay": optimizer_defaults.weight_decay(config),
        "pretrained": model.trained if students.is_timm_name(spec.student) else config.pretrained,
        "precision": compute.precision,
        "epochs": sampler.epochs,
        "batch_size": sampler.batch_size,
        "img_size": sampler.size,
        "views_per_decode": sampler.views_per_decode,
        "val_fraction": spec.val_fraction,
    }
    if clip := spec.model.clip:
        automatic |= {"hears": spec.model.hears, "sample_rate": clip.sample_rate, "frames": clip.frames}
    if spec.data.loader.tag_classes and "eval_metric" not in config.model_fields_set:
        automatic["eval_metric"] = "map"
    if config.eval_metric == "map" and not spec.data.loader.tag_classes:
        raise ConfigError("eval_metric=map is for multi-label runs, and this one has one class for each image.")
    return config.model_copy(update={**dict(spec.data.loader.recipe), **automatic})


def _task(spec: RunSpec, config: TrainerConfig) -> Task:
    if config.label_weight and not spec.data.has_labels:
        raise ConfigError("label_weight is above 0, but no image has a label.")
    task = task_of(spec.model, config, spec.data)
    if config.freeze_epochs and not (task.learns_from_outputs and students.head_names(spec.model.module)):
        raise ConfigError(
            f"freeze_epochs trains the head alone, but {spec.model.name} has no linear head. Set it to 0."
        )
    return task


def _run(
    spec: RunSpec,
    task: Task,
    learnt: Learnt,
    config: TrainerConfig,
    sampler: BatchSampler,
    stream: ViewStream,
    folder: RunFolder,
    compute: Compute,
    world: World,
) -> Run:
    """Builds each part of the run, and hands it its own settings."""
    model, source = spec.model, spec.source
    images = validation_images.to_score(spec.held_out, bool(spec.holds_out), learnt, model, config, folder.resumed)
    validation = images and validation_images.validation_for(images, spec.by_agreement, task, model, spec.data, config)
    if isinstance(validation, Agreement) and (config.eval_metric != model.output.metric or config.restrict_classes):
        raise ConfigError("eval_metric and restrict_classes need labelled validation images. Leave them out.")

    given = None if model.architecture else weights.fingerprint(model.module)
    setup = Setup(model, config, config.seed, source.temperature, source.embedding_size, source.live, world)
    setup = replace(setup, some_embeddings=source.some_embeddings)
    if config.transforms:
        model.module.cpu()  # where a transform builds its own layers
    setup = methods.apply_transforms(config.transforms, config.transform_kwargs, setup)
    if config.sync_bn and world.size > 1:
        if compute.device.type != "cuda":
            raise ConfigError("sync_bn needs CUDA: torch has no synchronised BatchNorm for other devices.")
        setup = replace(setup, student=replace(setup.student, module=convert_sync_batchnorm(setup.student.module)))
    if folder.resumed:
        run_identity.require_same_module(folder.path, setup.student, given, folder.resumed, setup.transforms)
    student_loss = StudentLoss(setup, task, source, config)
    compute.place(student_loss)
    if config.compile:
        student_loss.forward_student = torch.compile(student_loss.student.__call__)

    optimization = Optimization(student_loss, config, sampler, compute, (folder.resumed or {}).get("tensor_sizes"))
    graphs = Graphs(config.graphs, compute.device, "The step")
    reclaimable = ImagesThenGraphs(stream)
    step = TrainingStep(config, student_loss, source, optimization, sampler, compute, world, graphs, reclaimable)
    evaluator = Evaluator(
        setup.transforms,
        validation,
        config.recalibrate_bn,
        config.grad_accum_steps,
        sampler,
        compute,
        world,
        reclaimable,
        spec.catch_all,
    )
    divergence = DivergenceWatch(config.describe_lr(), sampler.steps, scales_loss=compute.precision == "fp16")
    is_distant = spec.held_out is not None and any(root.is_distant for root in spec.held_out[1])
    return Run(
        setup.student,
        sampler,
        step,
        evaluator,
        divergence,
        folder,
        validation_may_fail=is_distant,
        prefers_last=bool(spec.holds_out),
    )


def _identity(
    run: Run, spec: RunSpec, given: TrainerConfig, resolved: TrainerConfig, student: dict[str, Any]
) -> dict[str, Any]:
    """What every checkpoint says of the run. A resumed run is held to it."""
    folder, validation = run.folder, run.evaluator.validation
    settings = _plain(resolved)
    identity = {key: value for key, value in settings.items() if key not in given.changeable_keys()}
    identity |= {"command": spec.command, "lr": given.lr, **spec.identity, **student}
    identity[_VALIDATION] = validation.digest() if validation else None
    own: dict[str, Any] = {"identity": identity}
    if folder.resumed:
        saved = folder.resumed["identity"]
        if given.lr == folder.resumed["lr"]:  # the automatic rate, as config.yaml spells it out
            identity["lr"] = saved["lr"]
        if spec.lost_images_allowed and validation and saved[_VALIDATION] not in (None, identity[_VALIDATION]):
            console.warn(
                "Validation images have gone or changed, so later scores are on other images than earlier ones."
            )
            saved = saved | {_VALIDATION: identity[_VALIDATION]}
        run_identity.require_same(folder.path, saved, identity)
    return own


def _resume(run: Run, folder: RunFolder) -> None:
    assert folder.resumed
    run.load_state_dict(folder.resumed)
    validation_is_due = folder.resumed.get(VALIDATION_IS_DUE)
    folder.resumed = None
    if validation_is_due:
        console.say(f"Resuming {folder.path} at step {run.steps:,}, with its validation.")
        run.validate_or_save(checkpoint=False)
    elif run.steps >= run.sampler.steps:
        console.say(f"{folder.path} is complete; a larger --epochs goes on.")
    else:
        console.say(f"Resuming {folder.path} at step {run.steps:,}.")


def _plain(config: TrainerConfig) -> dict[str, Any]:
    """The settings as plain data, which works as a preset."""

    def plain(value: Any) -> Any:
        return str(value) if is_location(value) else loading.short_name(value)

    return json.loads(json.dumps(dict(config), default=plain))
