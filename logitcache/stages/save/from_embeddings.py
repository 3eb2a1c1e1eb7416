"""`save --from`: the records of a new head, from the embeddings that another cache holds."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from logitcache import console
from logitcache.cache import identity, segments, uploads
from logitcache.cache import manifest as manifests
from logitcache.cache.codec import Columns
from logitcache.cache.local import Local, RememberedModel, RememberedPath
from logitcache.cache.manifest import Manifest
from logitcache.cache.shards import Cell
from logitcache.cache.writer import ShardWriter
from logitcache.config.commands import SaveConfig
from logitcache.data.locate import Located
from logitcache.errors import CacheError, ConfigError, counted
from logitcache.models.teachers.cache_teachers import (
    Teachers,
    load_teachers,
    teacher_settings,
    teachers_of,
    teachers_to_remember,
    verify_teachers,
)
from logitcache.models.teachers.ensemble import Ensemble
from logitcache.remote.url import is_location
from logitcache.replay import cache_data, open_cache, probes
from logitcache.replay.batch import Batch
from logitcache.replay.pairing import Views
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime.devices import Compute
from logitcache.scoring import class_shares
from logitcache.stages.save import create_cache, pilot, same_backbone, teacher_classes
from logitcache.stages.save.write_targets import Tally, hits
from logitcache.targets.embeddings import Embeddings
from logitcache.targets.store import TargetStore
from logitcache.targets.tolerances import TOLERANCES

# Storing an embedding rounds it as much as arithmetic of this precision would, and `check` must allow for that.
ROUNDING = {"fp16": "fp16", "int8": "bf16"}


def convert(config: SaveConfig, compute: Compute, part: tuple[int, int]) -> tuple[TargetStore, Local, Tally]:
    """Creates the cache or carries on with it. It gets the source's images, seed, recipe and size."""
    source = _source(config)
    epochs = _epochs(config, source)
    located = open_cache.find_images(source, config.data, config.unlabelled, config)
    local = _local(config, source)
    exists = (config.cache / manifests.NAME).exists()
    if alone := same_backbone.probe_alone(config, source):
        compute = replace(compute, precision="fp32", choices=())
    if exists:
        manifest = Manifest.read(config.cache)
        _require_same_views(config, manifest, source)
        if alone:
            verify_teachers(manifest, alone)
        teachers = alone or teachers_of(manifest, config, config.cache, local)
    else:
        teachers = alone or _teachers(config, source, local)
        config = create_cache.resolve_embeddings(config, teachers, sum(source.sizes))
        manifest, teachers = _new_manifest(config, source, located, teachers, compute)
    teacher = teachers.ensemble(manifest, config.model_copy(update={"backend": "eager"}), compute, embeds=True)
    if not alone:
        same_backbone.prove(source, located, teacher)
    if not exists:
        create_cache.refuse_foreign_shards(config.cache, manifest)
        _copy_sample_lists(config, source, located, 1)
        manifest.write(config.cache)
        if Manifest.read(config.cache) != manifest:  # another writer was first, and its head is the cache's
            return convert(config, compute, part)
    _copy_sample_lists(config, source, located, 1)
    identity.hold_to_identity(config, store := TargetStore(config.cache))
    teacher_classes.hold_to_class_map(config, store, teachers)
    _copy_sample_lists(config, source, located, len(source.segments))
    store = TargetStore(config.cache)
    create_cache.restore_head(store, teachers)
    local = local.model_copy(
        update={
            "teachers": teachers_to_remember(config, config.cache, local),
            "teacher_settings": teacher_settings(config, local),
            "epochs": epochs,
        }
    )
    local.write(config.cache)
    cells = [cell for epoch in range(epochs) for cell in store.cells(epoch) if cell.segment < len(source.segments)]
    uploads.drop_broken(store, local, cells[part[0] :: part[1]])
    missing = [cell for cell in cells[part[0] :: part[1]] if cell not in store.shards]
    return store, local, _fill(store, source, located, teacher, missing)


def _source(config: SaveConfig) -> TargetStore:
    assert config.from_cache
    if os.path.realpath(str(config.from_cache)) == os.path.realpath(str(config.cache)):
        raise ConfigError(f"--from {config.from_cache} makes a new cache. Give its folder with --cache.")
    if not (config.from_cache / manifests.NAME).exists():
        raise ConfigError(f"There is no cache at {config.from_cache}, which --from names.")
    source = TargetStore(config.from_cache)
    if not source.manifest.embeddings:
        raise ConfigError(f"{source.folder} holds no embeddings. --from needs a cache saved with -c embeddings.")
    if config.img_size and config.img_size != source.manifest.size:
        raise same_backbone.other_size(source, "--img-size is", config.img_size)
    fixed = {key: (getattr(source.manifest, key), getattr(config, key)) for key in ("seed", "val_fraction")}
    given = {key: pair for key, pair in fixed.items() if key in config.model_fields_set}
    identity.refuse_changes(source.folder, given | identity.recipe_changes(config, source.manifest))
    probes.verify(source.manifest)
    return source


def _epochs(config: SaveConfig, source: TargetStore) -> int:
    held = next(epoch for epoch in itertools.count() if source.lacking(epoch))
    if not held or (config.epochs or 0) > held:
        raise CacheError(
            f"{source.folder} has {counted(held, 'complete epoch')} of embeddings. "
            f"`logitcache save --cache {source.folder} --epochs {config.epochs or 'N'}` stores more.",
            "incomplete_epoch",
        )
    return held if config.epochs is None else config.epochs


def _local(config: SaveConfig, source: TargetStore) -> Local:
    """What the source remembers, as seen from the new folder. A cache that has begun keeps its own teacher."""
    theirs, own = Local.read(source.folder), Local.read(config.cache)
    data, unlabelled = theirs.sources(source.folder, config.data, config.unlabelled)
    settings = cache_data.settings_for(source.folder, theirs, source.manifest, config)
    remembered = [
        RememberedModel(prefix=t.prefix, place=t.place and RememberedPath.of(t.place.find(source.folder), config.cache))
        for t in theirs.teachers
    ]
    inherits = not config.teacher and not own.teachers
    return theirs.model_copy(
        update={
            "data": RememberedPath.of(data, config.cache) if is_location(data) else None,
            "unlabelled": [RememberedPath.of(path, config.cache) for path in unlabelled if is_location(path)],
            "roots": [],
            "label_column": settings.label_column,
            "task": settings.task,
            "label_separator": settings.label_separator,
            "image_root": settings.image_root and RememberedPath.of(settings.image_root, config.cache),
            "teachers": remembered if inherits else own.teachers,
            "teacher_settings": theirs.teacher_settings if inherits else own.teacher_settings,
            "finished": own.finished,
        }
    )


def _teachers(config: SaveConfig, source: TargetStore, local: Local) -> Teachers:
    if len(config.teacher) > 1:
        raise ConfigError("--from puts one head on the stored embeddings. Give one --teacher.")
    # Without a teacher of its own the command changes the source's, whose other prompts stay.
    saved = [] if config.teacher else [source.manifest.teachers[0].model_copy(update={"weights": ""})]
    teachers = load_teachers(
        config, config.cache, local, [source.manifest.teachers[0].size], config.topk, saved, cache=source.manifest
    )
    model = teachers.models[0]
    if model.headless:
        raise ConfigError(
            f"{model.name} has no head to put on the embeddings. Give --class-names if it is a CLIP or SigLIP model, "
            "or else a --teacher from `logitcache train -c probe`."
        )
    trained_at = tuple(model.notes.get("size", source.manifest.size))
    if trained_at != source.manifest.size and teachers.infos[0].weights != source.manifest.teachers[0].weights:
        raise same_backbone.other_size(source, f"the head of {model.name} was fitted at", trained_at)
    return teachers


def _new_manifest(
    config: SaveConfig, source: TargetStore, located: Located, teachers: Teachers, compute: Compute
) -> tuple[Manifest, Teachers]:
    names = located.samples.classes
    orders = teacher_classes.possible_orders(config, names, located.unknown, teachers)
    present = located.samples.take(~np.isin(np.arange(len(located.samples)), located.lost))
    teachers = teacher_classes.resolve_orders(config, teachers, orders, names, present, located.roots, compute.device)
    plan = create_cache.plan_classes(config, names, teachers, located.samples.is_tagged)
    old = source.manifest
    model, topk = teachers.models[0], config.topk
    if (shares := class_shares.wanted(model)) or topk == "auto":
        eager = config.model_copy(update={"backend": "eager"})
        count = max(pilot.VIEWS, class_shares.sample_size(len(model.classes or ())))
        views = Views.of(0, np.arange(min(count, sum(source.sizes))))
        seeds, embeddings = _read(source, views[open_cache.view_loader(source, located).stored(views)])

        def on_sample(projections: list[list[int] | None], classes: int) -> Ensemble:
            teacher = Ensemble(teachers.models, projections, classes, True, eager, compute, plan.output)
            same_backbone.require_width(source, teacher)
            return teacher

        if shares:
            output = on_sample([None], len(shares)).on_embeddings(embeddings)
            assert output.log_probs is not None
            class_shares.fit_to_logits(model, output.log_probs)
            teachers = Teachers.of(teachers.models)
        if topk == "auto":
            output = on_sample(plan.projections, len(plan.classes)).on_embeddings(embeddings)
            topk = pilot.recommend(pilot.options(config, teachers, plan, seeds, output), plan)
    manifest = create_cache.new_manifest(
        config,
        teachers,
        plan,
        topk,
        **{key: getattr(old, key) for key in ("samples", "seed", "recipe", "val_fraction", "pixel_range", "precision")},
        versions=old.versions,
        probes=old.probes,
    )
    return manifest, teachers


def _require_same_views(config: SaveConfig, manifest: Manifest, source: TargetStore) -> None:
    for key in ("samples", "seed", "recipe", "size", "pixel_range"):
        if getattr(manifest, key) != getattr(source.manifest, key):
            raise CacheError(f"{config.cache} holds other views than {source.folder} ({key}). Give another --cache.")


def _copy_sample_lists(config: SaveConfig, source: TargetStore, located: Located, count: int) -> None:
    """The same images, under today's names and labels."""
    parent = ""
    for number, segment in enumerate(source.segments[:count]):
        present = [path.stem for path in config.cache.glob(f"samples/{number:03}-*.bin")]
        if number and present and f"{number:03}-{segment.digest}" not in present:
            raise CacheError(f"Other images were appended to {config.cache} than to {source.folder}.", "samples")
        if f"{number:03}-{segment.digest}" not in present:
            today = located.samples.take(np.arange(*source.starts[number : number + 2]))
            segments.write(config.cache, number, parent, today, segment.skipped)
        parent = segment.digest


def _read(source: TargetStore, views: Views) -> tuple[Tensor, Tensor]:
    """The seeds of these views, as a column, and their embeddings."""
    columns = source.read(views.epochs, views.rows, open_cache.pairing_of(source).draw(views).seeds)
    records, kind = {name: torch.from_numpy(values) for name, values in columns.items()}, source.layout.find(Embeddings)
    assert kind
    return records["seed"], kind.values(records)


def _about(source: TargetStore, cell: Cell) -> dict[str, str]:
    """The source's writer whose pixels and arithmetic were the roughest."""
    cells = {source.cell(cell.segment, cell.epoch, row) for row in [*range(cell.start, cell.end, 8), cell.end - 1]}
    writers = [writer for each in cells for writer in source.shards[each][0].verify()["writers"]]
    roughest = max(writers, key=lambda writer: (writer["pixels"] != "identical", TOLERANCES[writer["precision"]]))
    rounding = ROUNDING[source.manifest.embeddings or "fp16"]
    about = roughest | {
        "precision": max(roughest["precision"], rounding, key=TOLERANCES.__getitem__),
        "stored": rounding,
    }
    if any(writer.get("kernels") != roughest.get("kernels") for writer in writers):
        about.pop("kernels", None)
    return about


def _fill(store: TargetStore, source: TargetStore, located: Located, teacher: Ensemble, cells: list[Cell]) -> Tally:
    tally = Tally()
    loader = open_cache.view_loader(store, located, records=False)
    with console.Progress("saving", sum(cell.end - cell.start for cell in cells)) as progress:
        for cell in cells:
            writer = ShardWriter(store, cell, _about(source, cell))
            try:
                for rows in _steps(writer.missing(), len(store.manifest.classes)):
                    views = Views.of(cell.epoch, rows + cell.start + store.starts[cell.segment])
                    if source.has_gaps:
                        seeds = loader.pairing.draw(views).seeds
                        stored = source.stored(views.epochs, views.rows, seeds)
                        writer.add_gaps(rows[~stored], seeds[~stored])
                        rows, views = rows[stored], views[stored]
                    if len(rows):
                        columns = _columns(store, source, loader, teacher, views)
                        writer.add(rows, columns)
                        tally.add(store.layout.summarised(columns))
                    progress.advance(len(rows))
                writer.finish()
            finally:
                writer.close()
    return tally


def _columns(store: TargetStore, source: TargetStore, loader: ViewLoader, teacher: Ensemble, views: Views) -> Columns:
    seeds, embeddings = _read(source, views)
    output = teacher.on_embeddings(embeddings)
    assert output.logits is not None
    facts = {name: torch.from_numpy(values) for name, values in loader.facts(views, loader.mixed(views)).items()}
    labels = Batch.of([torch.empty(0)], facts, views, None).main_labels
    columns = {"seed": seeds, **store.layout.encode(output), "hits": hits(labels, output.logits)}
    return {name: values.numpy() for name, values in columns.items()}


def _steps(rows: np.ndarray, classes: int) -> Iterator[np.ndarray]:
    step = max(8, min(manifests.CHUNK_ROWS, (1 << 24) // classes))
    return (rows[start : start + step] for start in range(0, len(rows), step))
