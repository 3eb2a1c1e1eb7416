"""Makes a new cache: its classes, its first sample list and its manifest."""

from pathlib import Path

from logitcache import files
from logitcache.cache import segments, shards
from logitcache.cache.manifest import MAX_CLASSES, Manifest
from logitcache.cache.store import HEAD
from logitcache.config.commands import SaveConfig
from logitcache.data import sources
from logitcache.data.listing import Listing
from logitcache.data.names import natural_order
from logitcache.errors import CacheError, ConfigError
from logitcache.models import classes, hooks
from logitcache.models.teachers import Teachers
from logitcache.replay import open_cache, probes
from logitcache.runtime.devices import Compute
from logitcache.stages.save import pilot
from logitcache.stages.save.sample_lists import surviving_list, training_index
from logitcache.stages.save.teacher_check import vet
from logitcache.targets import Targets
from logitcache.targets.kind import TargetSpec


def class_plan(config: SaveConfig, listings: list[Listing], teachers: Teachers) -> classes.ClassPlan:
    first = teachers.models[0]
    if not config.embeddings and (headless := [model.name for model in teachers.models if model.headless]):
        raise ConfigError(
            f"{headless[0]} has no classifier. Store its embeddings with -c embeddings, "
            "or give it a head with `logitcache train --pretrained`."
        )
    for model in teachers.models[1:]:
        if abs(model.size[0] * first.size[1] - model.size[1] * first.size[0]) >= max(first.size):
            raise ConfigError(f"{first.name} and {model.name} take different aspect ratios. Give both one --img-size.")
    names = natural_order(label for listing in listings for label in listing.labels if label is not None)
    plan = classes.plan(names, teachers.outputs, config.classes, config.class_map)
    if len(plan.classes) > MAX_CLASSES:
        raise ConfigError(f"{len(plan.classes):,} classes are more than the limit of {MAX_CLASSES:,}.")
    return plan


def create(config: SaveConfig, listings: list[Listing], teachers: Teachers, compute: Compute, start: float) -> None:
    plan, notes = class_plan(config, listings, teachers), teachers.models[0].notes
    val_fraction = config.val_fraction if "val_fraction" in config.model_fields_set else notes.get("val_fraction", 0.0)
    survivor = surviving_list(config.cache)
    found = survivor or training_index(listings, config, val_fraction, start)
    if not len(found.samples):
        raise ConfigError("No image is left to save: all are undecodable or held out.")
    recipe = config.resolve_recipe(
        found.samples.short_side(), max(m.size for m in teachers.models), notes.get("recipe")
    )
    topk = pilot.fly(config, listings, teachers, plan, compute).topk if config.topk == "auto" else config.topk
    known = 0 if teachers.models[0].headless else len(plan.classes) - len(plan.absent)
    topk = min(topk, known)
    head = _head(teachers, plan.projections, len(plan.classes)) if topk < known else None
    embedding_size = hooks.feature_size(teachers.models[0]) if config.embeddings else 0
    manifest = Manifest.new(
        samples=segments.chain("", found.samples),
        seed=config.seed,
        topk=topk,
        recipe=recipe,
        val_fraction=val_fraction,
        teachers=[info.model_copy(update={"projection": p}) for info, p in zip(teachers.infos, plan.projections)],
        classes=plan.classes,
        class_source=plan.source,
        aliases=plan.aliases,
        absent=plan.absent,
        columns=Targets(TargetSpec(topk, len(plan.classes), plan.absent, config.embeddings, embedding_size)).columns(),
        head=files.checksum(head) if head else None,
        precision=compute.precision,
        versions=probes.versions(),
        probes=probes.record(recipe),
    )
    _refuse_foreign_shards(config.cache, manifest)
    if not survivor:
        teacher = teachers.ensemble(manifest, config.model_copy(update={"backend": "eager"}), compute)
        labels = found.samples.labels(open_cache.label_index(manifest))
        if topk:
            vet(teacher, found.samples, sources.roots_of(listings), labels, config.trust_teacher)
        segments.write(config.cache, 0, "", found.samples, found.skipped)
    manifest.write(config.cache)


def _head(teachers: Teachers, projections: list[list[int] | None], count: int) -> bytes | None:
    rows = teachers.head(projections, count)
    return None if rows is None else rows.astype("<f2").tobytes()


def write_head(manifest: Manifest, folder: Path, teachers: Teachers) -> None:
    head = _head(teachers, [info.projection for info in manifest.teachers], len(manifest.classes))
    if not head or files.checksum(head) != manifest.head:
        raise CacheError(f"{folder / HEAD} cannot be made again here. Restore it from a copy.", "head")
    files.write_atomic(folder / HEAD, head)


def _refuse_foreign_shards(folder: Path, manifest: Manifest) -> None:
    """A lost manifest may be made again, but only the same one."""
    for path in sorted(folder.glob("shards/s000-*.mdb"))[:1]:
        try:
            shards.Shard(path, f"{manifest.id}/{manifest.samples}/{shards.cell_of(path.name)}").verify()
        except CacheError as error:
            raise CacheError(
                f"{folder} has no manifest, and holds shards from other images or settings than these. "
                "Give the original `save` command, or another --cache.",
                "manifest",
            ) from error
