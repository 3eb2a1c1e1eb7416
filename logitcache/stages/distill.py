"""`distill`: train a student on a cache's views and targets, or with the teacher running beside it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from logitcache import console
from logitcache.cache import manifest as manifests
from logitcache.cache.local import Local
from logitcache.config.commands import DistillConfig, SaveConfig
from logitcache.config.runtime import LoaderConfig
from logitcache.config.teacher import TeacherConfig
from logitcache.data import holdout, sources
from logitcache.data.index import index
from logitcache.data.locate import Located
from logitcache.data.samples import Samples
from logitcache.errors import CacheError, ConfigError, some
from logitcache.models import loading
from logitcache.models.teachers import teachers_of
from logitcache.replay import open_cache, probes
from logitcache.replay.batch import Batch
from logitcache.replay.pairing import Views
from logitcache.report import shapes
from logitcache.runtime import ranks
from logitcache.runtime.devices import Compute
from logitcache.stages.save import DEFAULT_EPOCHS, identity, save
from logitcache.targets.kind import TeacherOutput
from logitcache.targets.store import TargetStore
from logitcache.training import extras, fitting, objectives
from logitcache.training.fitting import RunSpec
from logitcache.training.learner import Targets
from logitcache.training.outcome import TrainResult
from logitcache.training.schedule import TrainData


def distill(config: DistillConfig) -> TrainResult:
    """Starts the run in `output`, or resumes it."""
    if config.teacher and not config.live:
        console.say("The targets come from the cache; --teacher is used only with --live.")
    compute = Compute.set_up(config)
    with ranks.joined(compute.device) as world:
        store = _live_store(config) if config.live else TargetStore(config.cache)
        manifest = store.manifest
        identity.refuse_changes(store.folder, identity.recipe_changes(config, manifest))
        stored = store.complete_epochs() if config.live else _stored_epochs(store)
        if probes.verify(manifest).rounded:
            console.say("This installation's pixels differ from the teacher's by rounding only.")
        val_fraction = config.val_fraction if "val_fraction" in config.model_fields_set else manifest.val_fraction
        val_fraction = config.val_fraction if config.val is not None else val_fraction
        # Held-out images are found among the files that the cache lacks, so the data must be listed.
        local = Local.read(store.folder).model_copy(update={"roots": []} if val_fraction else {})
        located = open_cache.find_images(
            store, config.data, config.unlabelled, thorough=config.skip_changed, local=local
        )
        excluded = _lost(config, located)
        open_cache.notices(store, located)
        held_out = _held_out(config, store, located, val_fraction, excluded)

        loader = open_cache.view_loader(store, located, records=not config.live)
        classifies = config.label_weight or (manifest.topk and config.teacher_weight)
        model = fitting.new_student(
            config.student, manifest.classes if classifies else [], config, loader.samples.short_side(), manifest.size
        )
        epochs = config.epochs or len(stored) or DEFAULT_EPOCHS
        material = TrainData(loader, range(epochs) if config.live else stored, manifest.chunk_rows, excluded)
        if excluded.any() and not material.usable(Views.of(material.epochs[0], np.arange(len(excluded)))).any():
            raise CacheError("No view is left: each shows an image that is left out.", "missing_image")
        course = RunSpec(
            command="distill",
            spec=config.student,
            model=model,
            material=material,
            epochs=epochs,
            held_out=held_out,
            val_fraction=val_fraction,
            identity={"cache id": manifest.id, "images": store.segments[-1].digest},
            targets=_targets(config, store, compute),
            notes={
                "teachers": [loading.short_name(info.name) for info in manifest.teachers],
                "aliases": manifest.aliases,
                "data": Path(sources.name_of(located.roots[0])).name,
            },
        )
        result = fitting.fit(course, config.model_copy(update={"cache": store.folder}), compute, world)
        if world.leads:
            shapes.write(result.shapes)
        return result


def _live_store(config: DistillConfig) -> TargetStore:
    """The cache whose views to use; or, given --data and no --cache, an empty one in the run's folder."""
    if "cache" in config.model_fields_set or (config.data is None and not config.unlabelled):
        return TargetStore(config.cache)
    folder = fitting.output_folder("distill", config.student, config) / "views"
    shared = {
        *TeacherConfig.model_fields,
        *LoaderConfig.model_fields,
        "data",
        "unlabelled",
        "val_fraction",
    } & config.model_fields_set
    if not config.teacher and not (folder / manifests.NAME).exists():
        raise ConfigError("--live needs --teacher, or a --cache that remembers one.")
    settings = config.given_recipe() | {key: getattr(config, key) for key in shared}
    if "embeddings" in extras.needs(config.extra_objectives):
        settings["embeddings"] = "fp16"
    save(SaveConfig(cache=folder, epochs=0, **settings))
    return TargetStore(folder)


def _stored_epochs(store: TargetStore) -> list[int]:
    while not store.complete_epochs() and len(store.segments) > 1:
        console.warn(f"Leaving out the {store.sizes[-1]:,} appended image(s) that `logitcache save` has yet to finish.")
        store.forget_last_segment()
    stored = store.complete_epochs()
    if not stored:
        raise CacheError(f"{store.folder} has no complete epoch yet. `logitcache save` carries on.", "incomplete_epoch")
    if lacking := sorted({*range(Local.read(store.folder).epochs), *store.started_epochs()} - set(stored)):
        console.warn(f"Epoch(s) {some(lacking)} of the cache are incomplete. Using its {len(stored)} complete one(s).")
    if store.strays:
        console.warn(f"{store.strays[0]} is not part of this cache. Run `logitcache check`.")
    return stored


def _lost(config: DistillConfig, located: Located) -> np.ndarray:
    problems, mask = open_cache.image_problems(located), np.zeros(len(located.samples), bool)
    if problems and (not config.skip_changed or len(located.lost) == len(mask)):
        raise problems[0]
    if problems:
        names = some(located.changed + located.missing)
        console.warn(
            f"Leaving out every view that shows one of {len(located.lost):,} changed or missing image(s): {names}"
        )
    mask[located.lost] = True
    return mask


def _held_out(
    config: DistillConfig, store: TargetStore, located: Located, fraction: float, excluded: np.ndarray
) -> holdout.HeldOut | None:
    """Adds to `excluded` the cached samples that are needed for validation."""
    if config.val is not None or not fraction:
        return holdout.own_folder(config.val, open_cache.data_paths(store, config.data, config.unlabelled)[0], config)
    outside = index(located.unknown, config, strict=config.strict).samples
    inside = located.samples.held_out(fraction) & ~excluded
    if inside.any():
        console.warn(
            f"{inside.sum():,} validation image(s) are in the cache, so every view that shows one is left out. "
            "`save --val-fraction` holds them out from the start."
        )
    excluded |= inside
    samples = Samples.join([outside.take(outside.held_out(fraction)), located.samples.take(inside)])
    holdout.require_both(len(samples), int((~excluded).sum()), fraction)
    return samples, located.roots


def _targets(config: DistillConfig, store: TargetStore, compute: Compute) -> Targets:
    manifest, embeds = store.manifest, "embeddings" in extras.needs(config.extra_objectives)
    objective = objectives.create(config.objective, config.temperature, config.objective_kwargs)

    def rebuilt(batch: Batch, layers: Sequence[str]) -> TeacherOutput:
        return store.targets.decode(batch.records, config.tail)

    used = objective if manifest.topk and config.teacher_weight else None
    keys = ("objective", "objective_kwargs", "temperature")
    changed = [
        k for k in keys if getattr(config, k) != DistillConfig.model_fields[k].get_default(call_default_factory=True)
    ]
    if used is None and changed:
        console.warn(
            f"This run uses no logits, so it ignores {some(changed)}. "
            "An extra objective has its own arguments, such as extra_objectives.contrastive.temperature."
        )
    targets = Targets(rebuilt, used, config.teacher_weight, manifest.embedding_size)
    if not config.live:
        return targets
    teachers = teachers_of(manifest, config, store.folder, Local.read(store.folder))
    teacher = teachers.ensemble(manifest, config, compute, embeds)
    return replace(
        targets,
        answer=lambda batch, layers: teacher(batch.other_images, layers),
        embedding_size=teacher.embedding_size,
        live=teachers.models[0] if len(teachers.models) == 1 and config.backend == "eager" else None,
        specs=teacher.specs,
    )
