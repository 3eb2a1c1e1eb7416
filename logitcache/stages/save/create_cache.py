"""Makes a new cache: its classes, its first sample list and its manifest."""

import contextlib
import itertools
from dataclasses import replace
from typing import Any, TypeVar

from logitcache import files
from logitcache.cache import segments, shards
from logitcache.cache.grid import open_shard
from logitcache.cache.manifest import MAX_CLASSES, Manifest
from logitcache.cache.store import HEAD
from logitcache.config.commands import SaveConfig
from logitcache.config.recipe import LARGE_DATA
from logitcache.data import discovery, tags
from logitcache.data.class_names import natural_order
from logitcache.data.listing import Listing
from logitcache.errors import CacheError, ConfigError
from logitcache.models import clips, hooks, sigmoids
from logitcache.models.classes import class_map, matching
from logitcache.models.teachers import ensemble, zero_shot
from logitcache.models.teachers.cache_teachers import Teachers
from logitcache.remote.url import Location
from logitcache.replay import open_cache, probes
from logitcache.replay.order import require_shareable
from logitcache.runtime.devices import Compute
from logitcache.scoring import audible, class_shares
from logitcache.stages.save import pilot, teacher_classes, views
from logitcache.stages.save.beats_chance import require_better_than_chance
from logitcache.stages.save.sample_lists import inherited, surviving_list, training_index
from logitcache.stages.save.teacher_trial import Trial
from logitcache.targets import Targets
from logitcache.targets.kind import TargetSpec
from logitcache.targets.store import TargetStore

Config = TypeVar("Config", bound=SaveConfig)


def resolve_embeddings(config: Config, teachers: Teachers, images: int) -> Config:
    """The settings of a new cache, with `embeddings=auto` decided."""
    if config.embeddings != "auto":
        return config
    offered = images < LARGE_DATA and hooks.offers_embeddings(teachers.models)
    return config.model_copy(update={"embeddings": "fp16" if offered else None})


def class_plan(config: SaveConfig, listings: list[Listing], teachers: Teachers) -> matching.ClassPlan:
    """Plans the classes without running the teacher, so unnamed outputs get the first order that is possible."""
    names = _class_names(listings)
    orders = teacher_classes.possible_orders(config, names, listings, teachers)
    return plan_classes(config, names, teacher_classes.assume_first(teachers, orders), _tagged(listings))


def _class_names(listings: list[Listing]) -> list[str]:
    return natural_order(name for listing in listings for name in tags.classes_in(listing.labels))


def _tagged(listings: list[Listing]) -> bool:
    return any(isinstance(label, tags.Tags) for listing in listings for label in set(listing.labels))


def plan_classes(config: SaveConfig, names: list[str], teachers: Teachers, tagged: bool) -> matching.ClassPlan:
    """`names` are the data's classes, and `tagged` says whether its labels are multi-label."""
    if not config.embeddings and (headless := [model for model in teachers.models if model.headless]):
        if zero_shot.reads_text(headless[0]):
            raise ConfigError(f"{zero_shot.ask_for_names(headless[0])} Or store its embeddings with -c embeddings.")
        raise ConfigError(
            f"{headless[0].name} has no classifier. Store its embeddings with -c embeddings, "
            "or give it a head with `logitcache train -c probe`."
        )
    kind = sigmoids.decide(config.task, [model for model in teachers.models if not model.headless], tagged)
    for model in teachers.models:
        class_shares.refuse_for_tags(model, kind)
        zero_shot.require_thresholds(model, kind)
    seeing = [model for model in teachers.models if not model.hears]
    for first, model in itertools.pairwise(seeing):
        if abs(model.size[0] * first.size[1] - model.size[1] * first.size[0]) >= max(first.size):
            raise ConfigError(f"{first.name} and {model.name} take different aspect ratios. Give both one --img-size.")
    # Names that the user has spelt out are the classes, even where some of them have no folder.
    probe = teachers.models[0].notes.get("identity", {})
    stated = teachers.infos[0].prompts or teachers.other or probe.get("prompts") or probe.get("keep_head")
    named = stated and "classes" not in config.model_fields_set
    plan = matching.plan(names, teachers.outputs, "teacher" if named else config.classes, config.class_map)
    if len(plan.classes) > MAX_CLASSES:
        raise ConfigError(f"{len(plan.classes):,} classes are more than the limit of {MAX_CLASSES:,}.")
    return replace(plan, output=kind)


def create(config: SaveConfig, listings: list[Listing], teachers: Teachers, compute: Compute, start: float) -> Teachers:
    """Returns the teachers as the cache has them."""
    config = resolve_embeddings(config, teachers, sum(len(listing.keys) for listing in listings))
    names = _class_names(listings)
    class_map.tell_unused(config.class_map, names)
    orders = teacher_classes.possible_orders(config, names, listings, teachers)
    # Where the labels are not needed, classes that do not fit are refused before the images are indexed.
    plan = None if any(orders) else plan_classes(config, names, teachers, _tagged(listings))
    notes = teachers.models[0].notes
    val_fraction = inherited(config, notes, "val_fraction")
    pixel_range = inherited(config, notes, "pixel_range")
    listings = discovery.with_pixel_range(listings, pixel_range)
    survivor = surviving_list(config.cache)
    found = survivor or training_index(listings, config, val_fraction, start, teachers.infos)
    if not len(found.samples):
        raise ConfigError("No image is left to save: all are undecodable or held out.")
    data, roots = found.samples.facts(), discovery.roots_of(listings)
    teachers = views.with_fitted_clips(config, teachers, data)
    if plan is None:
        teachers = teacher_classes.resolve_orders(config, teachers, orders, names, found.samples, roots, compute.device)
        plan = plan_classes(config, names, teachers, _tagged(listings))
    trial = Trial(teachers, plan, config.model_copy(update={"backend": "eager"}), found.samples, roots)
    recipe = views.recipe_for(config, trial, data, compute)
    clips.warn_of_padding(recipe, data)
    if not survivor:
        for model in teachers.models:
            audible.require(model, found.samples, roots, config, recipe.decode_rate)
        if config.epochs is None:
            clips.require_coverage(recipe, found.samples, views.default_epochs(recipe))
    require_shareable(config.views_per_decode, recipe.block_epochs)
    if shared := [model for model in teachers.models if class_shares.wanted(model)]:
        for model in shared:
            class_shares.fit(model, found.samples, roots, config, compute)
        teachers = Teachers.of(teachers.models)
    ensemble.require_alone(teachers.models, bool(config.embeddings))
    topk = pilot.run(config, listings, teachers, plan, compute).topk if config.topk == "auto" else config.topk
    if plan.output.multi_label and "topk" not in config.model_fields_set:
        topk = trial.room_for_tags(compute)
    compute = trial.faithful(teachers.candidates(config, compute), bool(config.embeddings))
    manifest = new_manifest(
        config,
        teachers,
        plan,
        topk,
        least_format=segments.least_format(found.samples, config.modality),
        samples=segments.chain("", found.samples),
        seed=config.seed,
        recipe=recipe,
        val_fraction=val_fraction,
        pixel_range=pixel_range,
        precision=compute.precision,
        versions=probes.versions(recipe.modality),
        probes=probes.record(recipe),
    )
    refuse_foreign_shards(config.cache, manifest)
    if not survivor:
        if manifest.topk and not config.trust_teacher:
            trial.require_size(found.samples.labels(open_cache.label_index(manifest)), compute)
        if manifest.topk and found.samples.classes:
            require_better_than_chance(trial.teacher(compute), found.samples, roots, manifest, config.trust_teacher)
        segments.write(config.cache, 0, "", found.samples, found.skipped)
    manifest.write(config.cache)
    return teachers


def new_manifest(config: SaveConfig, teachers: Teachers, plan: matching.ClassPlan, topk: int, **seen: Any) -> Manifest:
    """`seen` are the fields that say which views the teacher sees."""
    known = 0 if teachers.models[0].headless else len(plan.classes) - len(plan.absent)
    topk = min(topk, known)
    multi_label = plan.output.multi_label
    head = _head(teachers, plan.projections, len(plan.classes)) if topk < known and not multi_label else None
    embedding_size = hooks.feature_size(teachers.models[0]) if config.embeddings else 0
    spec = TargetSpec(topk, len(plan.classes), plan.absent, config.embeddings, embedding_size, None, multi_label)
    return Manifest.new(
        topk=topk,
        teachers=[info.model_copy(update={"projection": p}) for info, p in zip(teachers.infos, plan.projections)],
        classes=plan.classes,
        class_source=plan.source,
        aliases=plan.aliases,
        absent=plan.absent,
        columns=Targets(spec).columns(),
        task=plan.output.task,
        other=teachers.other if topk and teachers.other in plan.classes else None,
        head=files.checksum(head) if head else None,
        **seen,
    )


def _head(teachers: Teachers, projections: list[list[int] | None], count: int) -> bytes | None:
    rows = teachers.head(projections, count)
    return None if rows is None else rows.astype("<f2").tobytes()


def restore_head(store: TargetStore, teachers: Teachers) -> None:
    """Writes head.bin if it is missing or damaged."""
    with contextlib.suppress(CacheError):
        store.head()
        return
    manifest, folder = store.manifest, store.folder
    head = _head(teachers, [info.projection for info in manifest.teachers], len(manifest.classes))
    if not head or files.checksum(head) != manifest.head:
        raise CacheError(f"{folder / HEAD} cannot be made again here. Restore it from a copy.", "head")
    files.write_atomic(folder / HEAD, head)


def refuse_foreign_shards(folder: Location, manifest: Manifest) -> None:
    """A lost manifest may be made again, but only the same one."""
    paths: list[Location] = list(folder.glob("shards/s000-*.mdb"))
    for path in sorted(paths, key=str)[:1]:
        try:
            open_shard(path, f"{manifest.id}/{manifest.samples}/{shards.cell_of(path.name)}").verify()
        except CacheError as error:
            raise CacheError(
                f"{folder} has no manifest, and holds shards from other images or settings than these. "
                "Give the original `save` command, or another --cache. If an earlier version saved it, add that "
                "version's defaults, as CHANGELOG.md lists them.",
                "manifest",
            ) from error
