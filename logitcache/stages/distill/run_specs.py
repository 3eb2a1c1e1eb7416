"""From a cache and settings to the spec of a run. Runs on the same images share one reading of them."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logitcache import console, public
from logitcache.cache import identity
from logitcache.cache.local import Local
from logitcache.config.clips import ClipInput
from logitcache.config.commands import DistillConfig
from logitcache.config.recipe import LARGE_DATA, DataFacts, Recipe
from logitcache.data import discovery, mirroring
from logitcache.data.holdout import HeldOut
from logitcache.data.index import Index, with_sound
from logitcache.data.locate import Located
from logitcache.data.samples import is_silent
from logitcache.data.tables.label_file import LabelFile
from logitcache.errors import CacheError, some
from logitcache.models import hooks, sigmoids, students
from logitcache.models.notes import ModelNotes
from logitcache.models.teachers.cache_teachers import teachers_of
from logitcache.replay import open_cache, probes
from logitcache.replay.pairing import Pairing, Views
from logitcache.replay.plan import Window
from logitcache.replay.train_data import TrainData
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime.devices import Compute
from logitcache.runtime.processes import WorkerOptions
from logitcache.runtime.ranks import World
from logitcache.stages.distill import caches, loss_weights, validation
from logitcache.stages.distill.plain_targets import PlainTargets
from logitcache.targets.embeddings import Embeddings
from logitcache.targets.store import TargetStore
from logitcache.training import assemble, defaults, methods, validation_images
from logitcache.training.assemble import RunSpec
from logitcache.training.output.run_folder import RunFolder
from logitcache.training.step.student_loss import TargetSource

STORED_EMBEDDINGS, LIVE_EMBEDDINGS = 4096, 256  # that a method is shown, to learn their mean from


@dataclass
class _Inputs:
    """What the students of a command share, as far as their own settings allow."""

    store: TargetStore
    located: Located
    loader: ViewLoader  # of the cache's own views
    epochs: list[int]  # the complete ones
    lost: np.ndarray
    source: TargetSource
    plain: PlainTargets | None  # if the cache holds whole images and the teacher is not live
    held_out: dict[object, tuple[HeldOut | None, np.ndarray]] = field(default_factory=dict)
    fresh_loaders: dict[Recipe, ViewLoader] = field(default_factory=dict)


class RunSpecs:
    def __init__(self, compute: Compute, world: World) -> None:
        self._compute = compute
        self._world = world
        self._inputs: dict[tuple[str, str], _Inputs] = {}

    def maker(self, config: DistillConfig, store: TargetStore, folder: RunFolder) -> Callable[[], RunSpec]:
        """Finds and checks the images now. What it returns builds the student."""
        manifest = store.manifest
        task = {"task": (manifest.task, config.task or manifest.task)}
        recipe = {} if manifest.recipe.is_plain else identity.recipe_changes(config, manifest)
        identity.refuse_changes(store.folder, task | recipe)
        left_later_images = caches.keep_to_own_images(store, folder.resumed)
        fraction = validation.share_asked_for(config, manifest, folder.resumed)
        key = (manifest.id, store.segments[-1].digest)
        if key not in self._inputs:
            self._inputs[key] = _inputs(config, store, left_later_images, bool(fraction), self._compute)
        inputs = self._inputs[key]
        own = (fraction, folder.path if fraction and folder.resumed else None)
        if own not in inputs.held_out:
            inputs.held_out[own] = validation.held_out(
                config, store, inputs.located, fraction, inputs.lost, folder.resumed
            )
        return lambda: _run_spec(
            config, inputs, inputs.held_out[own], fraction, folder.resumed, self._compute, self._world
        )


def _inputs(
    config: DistillConfig, store: TargetStore, left_later_images: bool, holds_out: bool, compute: Compute
) -> _Inputs:
    manifest = store.manifest
    stored = store.complete_epochs() if config.live else caches.stored_epochs(store)
    if probes.verify(manifest).rounded:
        console.say("This installation's pixels differ from the teacher's by rounding only.")
    # Held-out images are found among the files that the cache lacks, so the data must be listed.
    local = Local.read(store.folder).model_copy(update={"roots": []} if holds_out else {})
    located = open_cache.find_images(
        store, config.data, config.unlabelled, config, thorough=config.skip_changed, local=local
    )
    lost = _lost(config, located)
    if config.leave_out is not None:
        unusable = filter(os.path.isfile, LabelFile(config.leave_out).unusable())
        hashes = [discovery.content_hash(Path(file).read_bytes()) for file in unusable]
        lost |= np.isin(located.samples.rows["hash"], np.array(hashes, np.uint64))
    if not left_later_images:
        open_cache.notices(store, located)
    if config.hears and manifest.recipe.modality == "video":
        with_sound(Index(located.samples, {}), config.strict)  # which lists those that have none
        lost |= is_silent(located.samples.rows)
    loader = open_cache.view_loader(store, located, records=not config.live)
    source, plain = _target_source(config, store, compute), None
    if manifest.recipe.is_plain and not config.live:
        plain = targets = PlainTargets(store, loader, stored[0], config.tail, compute.device)
        source = replace(source, output=lambda batch, layers: targets.of_views(batch, config.temperature))
        lost |= plain.lacking
    return _Inputs(store, located, loader, stored, lost, source, plain)


def _run_spec(
    config: DistillConfig,
    inputs: _Inputs,
    asked_for: tuple[HeldOut | None, np.ndarray],
    fraction: float,
    resumed: dict[str, Any] | None,
    compute: Compute,
    world: World,
) -> RunSpec:
    store, located, manifest, source = inputs.store, inputs.located, inputs.store.manifest, inputs.source
    has_logits = bool(manifest.topk and config.teacher_weight)
    classifies = has_logits or bool(config.label_weight)
    judged = bool(manifest.topk) and classifies
    (held_out, withheld), share = asked_for, None
    if validation_images.is_by_default(config, held_out, resumed):
        can_agree = judged and config.eval_metric in ("top1", "map") and not config.restrict_classes
        share = validation_images.default_share(
            (located.samples, located.roots), inputs.loader.label_index, inputs.lost, can_agree, resumed, manifest.other
        )
    if share:
        held_out, withheld = (share.samples, located.roots), share.mask
        fraction = config.val_fraction if resumed else share.fraction
    stored = TrainData(inputs.loader, inputs.epochs or range(1), manifest.chunk_rows, inputs.lost | withheld)
    if stored.has_gaps and not stored.usable(Views.of(stored.epochs[0], np.arange(len(withheld)))).any():
        raise CacheError("No view is left: each shows an image that is left out.", "missing_image")
    source = replace(source, some_embeddings=functools.partial(_some_embeddings, store, stored, source))

    facts, recipe, clip = located.samples.facts(), manifest.recipe, None
    if recipe.clip_seconds:
        clip = ClipInput(seconds=recipe.clip_seconds, sample_rate=recipe.decode_rate, frames=manifest.frames)
    model = assemble.new_student(
        config.student, manifest.classes if classifies else [], config, facts, manifest.size, clip
    )
    model = sigmoids.as_student(model, manifest.multi_label)
    pretrained, choices = students.is_pretrained(model), {}
    if has_logits and not resumed:
        choices = loss_weights.choose(config, stored, bool(source.embedding_size), pretrained)
    epochs = defaults.epochs(facts, pretrained)
    if not recipe.is_plain:  # every stored view is used, and on large data no more than those
        epochs = len(inputs.epochs) if facts.is_large and inputs.epochs else max(epochs, len(inputs.epochs))
    other = manifest.other if classifies else None
    by_agreement = validation.ByAgreement(
        config, store, stored, inputs.plain, inputs.lost, withheld, resumed, compute, world
    )
    return RunSpec(
        command="distill",
        student=config.student,
        model=model,
        data=replace(stored, loader=_fresh_loader(config, inputs, facts)) if recipe.is_plain else stored,
        epochs=epochs,
        held_out=held_out,
        val_fraction=fraction,
        identity={"cache id": manifest.id, "images": store.segments[-1].digest},
        source=source,
        by_agreement=by_agreement if judged else None,
        lost_images_allowed=config.skip_changed,
        notes={
            "teachers": [public.name(info.name) for info in manifest.teachers],
            "aliases": manifest.aliases | open_cache.renamed_classes(store, located),
            "pixel_range": located.roots[0].pixel_range,
            "data": Path(discovery.name_of(located.roots[0])).name,
            **(ModelNotes(other=other) if other else ModelNotes()),
        },
        catch_all=(manifest.classes.index(other), config.other_loss) if other else None,
        holds_out=share.kind if share else None,
        choices=choices,
    )


def _fresh_loader(config: DistillConfig, inputs: _Inputs, facts: DataFacts) -> ViewLoader:
    """The run's own views of the images of a plain cache."""
    is_open = "hflip" not in config.model_fields_set and config.augment != "plain"
    unflipped = mirroring.recipe_keys(inputs.located.samples, inputs.located.roots) if is_open else {}
    recipe = config.resolve_recipe(facts, inputs.loader.size, unflipped)
    if recipe not in inputs.fresh_loaders:
        pairing = Pairing(config.seed, [facts.size], recipe.block_epochs)
        inputs.fresh_loaders[recipe] = replace(inputs.loader.with_recipe(recipe), pairing=pairing)
    return inputs.fresh_loaders[recipe]


def _some_embeddings(store: TargetStore, data: TrainData, source: TargetSource) -> Tensor:
    count = LIVE_EMBEDDINGS if data.loader.store is None else STORED_EMBEDDINGS
    views = Views.of(data.epochs[0], np.arange(min(len(data.excluded), count)))
    views = views[data.usable(views)]
    if data.loader.store is None:
        windows = (Window([views[n : n + 32]], (*source.specs[:1], *source.specs)) for n in range(0, len(views), 32))
        parts: list[Any] = [
            source.output(batch, ()).embeddings for batch in data.loader.batches(windows, WorkerOptions())
        ]
        return torch.cat(parts).cpu()
    columns = store.read(views.epochs, views.rows, data.loader.pairing.draw(views).seeds)
    kind = store.layout.find(Embeddings)
    assert kind
    return kind.values({name: torch.from_numpy(values) for name, values in columns.items()})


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
    is_small = sum(store.sizes) < LARGE_DATA
    embeds = is_small and hooks.offers_embeddings(teachers.models) if wanted == "auto" else bool(wanted)
    teacher = teachers.ensemble(manifest, config, compute, embeds)
    return replace(
        source,
        output=lambda batch, layers: teacher(batch.other_images, layers),
        embedding_size=teacher.embedding_size,
        live=teachers.models[0] if len(teachers.models) == 1 and config.backend == "eager" else None,
        specs=teacher.specs,
    )
