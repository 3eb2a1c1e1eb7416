"""From a cache and settings to the spec of a run. Runs on the same images share one reading of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from logitcache import console
from logitcache.cache.local import Local
from logitcache.config.clips import ClipInput
from logitcache.config.commands import DistillConfig
from logitcache.data import sources
from logitcache.data.holdout import HeldOut
from logitcache.data.index import Index, with_sound
from logitcache.data.locate import Located
from logitcache.data.samples import is_silent
from logitcache.errors import CacheError, some
from logitcache.models import hooks, loading, sigmoids
from logitcache.models.teachers import teachers_of
from logitcache.replay import open_cache, probes
from logitcache.replay.pairing import Views
from logitcache.runtime.devices import Compute
from logitcache.runtime.ranks import World
from logitcache.stages.distill import caches, validation, weak_teacher
from logitcache.stages.save import DEFAULT_EPOCHS, identity
from logitcache.targets.store import TargetStore
from logitcache.training import methods, setup
from logitcache.training.run_folder import RunFolder
from logitcache.training.sampler import TrainData
from logitcache.training.setup import RunSpec
from logitcache.training.training_task import TargetSource


@dataclass(frozen=True)
class _Inputs:
    """All that does not depend on the student."""

    store: TargetStore
    located: Located
    data: TrainData
    epochs: int
    held_out: HeldOut | None
    val_fraction: float
    lost: np.ndarray
    withheld: np.ndarray
    source: TargetSource


class RunSpecs:
    def __init__(self, compute: Compute, world: World) -> None:
        self._compute = compute
        self._world = world
        self._inputs: dict[tuple[str, str], _Inputs] = {}

    def maker(self, config: DistillConfig, store: TargetStore, folder: RunFolder) -> Callable[[], RunSpec]:
        """Finds and checks the images now. What it returns builds the student."""
        task = {"task": (store.manifest.task, config.task or store.manifest.task)}
        identity.refuse_changes(store.folder, task | identity.recipe_changes(config, store.manifest))
        left_later_images = caches.keep_to_own_images(store, folder.resumed)
        key = (store.manifest.id, store.segments[-1].digest)
        if key not in self._inputs:
            self._inputs[key] = _inputs(config, store, left_later_images, bool(folder.resumed), self._compute)
        return lambda: _run_spec(config, self._inputs[key], folder, self._compute, self._world)


def _inputs(
    config: DistillConfig, store: TargetStore, left_later_images: bool, resumed: bool, compute: Compute
) -> _Inputs:
    manifest = store.manifest
    stored = store.complete_epochs() if config.live else caches.stored_epochs(store)
    if probes.verify(manifest).rounded:
        console.say("This installation's pixels differ from the teacher's by rounding only.")
    states_share = "val_fraction" in config.model_fields_set or config.val is not None
    val_fraction = config.val_fraction if states_share else manifest.val_fraction
    # Held-out images are found among the files that the cache lacks, so the data must be listed.
    local = Local.read(store.folder).model_copy(update={"roots": []} if val_fraction else {})
    located = open_cache.find_images(
        store, config.data, config.unlabelled, config, thorough=config.skip_changed, local=local
    )
    lost = _lost(config, located)
    if not left_later_images:
        open_cache.notices(store, located)
    if config.hears and manifest.recipe.modality == "video":
        with_sound(Index(located.samples, {}), config.strict)  # which lists those that have none
        lost |= is_silent(located.samples.rows)
    held_out, withheld = validation.held_out(config, store, located, val_fraction, lost)

    loader = open_cache.view_loader(store, located, records=not config.live)
    epochs = config.epochs or len(stored) or DEFAULT_EPOCHS
    data = TrainData(loader, range(epochs) if config.live else stored, manifest.chunk_rows, lost | withheld)
    if data.has_gaps and not data.usable(Views.of(data.epochs[0], np.arange(len(lost)))).any():
        raise CacheError("No view is left: each shows an image that is left out.", "missing_image")
    if manifest.topk and config.teacher_weight and not config.label_weight and not config.live and not resumed:
        weak_teacher.advise(data)
    source = _target_source(config, store, compute)
    return _Inputs(store, located, data, epochs, held_out, val_fraction, lost, withheld, source)


def _run_spec(config: DistillConfig, inputs: _Inputs, folder: RunFolder, compute: Compute, world: World) -> RunSpec:
    store, located, data = inputs.store, inputs.located, inputs.data
    manifest = store.manifest
    classifies = config.label_weight or (manifest.topk and config.teacher_weight)
    names = manifest.classes if classifies else []
    recipe, clip = manifest.recipe, None
    if recipe.clip_seconds:
        clip = ClipInput(seconds=recipe.clip_seconds, sample_rate=recipe.decode_rate, frames=manifest.frames)
    model = setup.new_student(config.student, names, config, data.loader.samples.short_side(), manifest.size, clip)
    model = sigmoids.as_student(model, manifest.multi_label)
    by_agreement = None
    if manifest.topk and classifies:
        by_agreement = validation.ByAgreement(
            config, store, data, inputs.lost, inputs.withheld, folder.resumed, compute, world
        )
    return RunSpec(
        command="distill",
        student=config.student,
        model=model,
        data=data,
        epochs=inputs.epochs,
        held_out=inputs.held_out,
        val_fraction=inputs.val_fraction,
        identity={"cache id": manifest.id, "images": store.segments[-1].digest},
        source=inputs.source,
        by_agreement=by_agreement,
        lost_images_allowed=config.skip_changed,
        notes={
            "teachers": [loading.short_name(info.name) for info in manifest.teachers],
            "aliases": manifest.aliases | open_cache.renamed_classes(store, located),
            "pixel_range": located.roots[0].pixel_range,
            "data": Path(sources.name_of(located.roots[0])).name,
        },
    )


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


def _target_source(config: DistillConfig, store: TargetStore, compute: Compute) -> TargetSource:
    manifest = store.manifest
    uses_logits = manifest.topk and config.teacher_weight
    methods.find("objective", config.objective)
    source = TargetSource(
        output=lambda batch, layers: store.targets.decode(batch.records, config.tail),
        objective=config.objective if uses_logits else None,
        objective_kwargs=config.objective_kwargs,
        weight=config.teacher_weight,
        temperature=config.temperature,
        embedding_size=manifest.embedding_size,
    )
    if not config.live:
        return source
    teachers = teachers_of(manifest, config, store.folder, Local.read(store.folder))
    wanted = caches.wanted_embeddings(config)
    embeds = hooks.offers_embeddings(teachers.models) if wanted == "auto" else bool(wanted)
    teacher = teachers.ensemble(manifest, config, compute, embeds)
    return replace(
        source,
        output=lambda batch, layers: teacher(batch.other_images, layers),
        embedding_size=teacher.embedding_size,
        live=teachers.models[0] if len(teachers.models) == 1 and config.backend == "eager" else None,
        specs=teacher.specs,
    )
