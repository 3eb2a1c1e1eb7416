"""Makes a cache's identity, holds later commands to it, and appends to its samples."""

import contextlib
from collections import Counter
from pathlib import Path
from typing import Any

from logitcache import console, files
from logitcache.cache import segments, shards
from logitcache.cache.manifest import MAX_CLASSES, Manifest, layout
from logitcache.cache.store import HEAD, Store
from logitcache.config.commands import SaveConfig
from logitcache.config.recipe import Recipe
from logitcache.data import sources
from logitcache.data.index import Index, index
from logitcache.data.listing import Listing
from logitcache.data.locate import Located
from logitcache.data.names import canonical, natural_order
from logitcache.errors import CacheError, ConfigError, some
from logitcache.models import classes, taps
from logitcache.models.devices import Compute
from logitcache.replay import opening, probes
from logitcache.stages import pilot
from logitcache.stages.teachers import Faculty
from logitcache.stages.vetting import vet

MEMO = ".indexing"


def training_index(listings: list[Listing], config: SaveConfig, val_fraction: float, start: float) -> Index:
    found = index(listings, config, strict=config.strict, memo=config.cache / MEMO, start=start)
    held = found.samples.held_out(val_fraction)
    if not held.any():
        return found
    console.say(f"Holding out {held.sum():,} of {len(held):,} images for validation.")
    return Index(found.samples.take(~held), found.skipped)


def class_plan(config: SaveConfig, listings: list[Listing], faculty: Faculty) -> classes.ClassPlan:
    first = faculty.models[0]
    if not config.embeddings and (headless := [model.name for model in faculty.models if model.headless]):
        raise ConfigError(
            f"{headless[0]} has no classifier. Store its embeddings with -c embeddings, "
            "or give it a head with `logitcache train --pretrained`."
        )
    for model in faculty.models[1:]:
        if abs(model.size[0] * first.size[1] - model.size[1] * first.size[0]) >= max(first.size):
            raise ConfigError(f"{first.name} and {model.name} take different aspect ratios. Give both one --img-size.")
    names = natural_order(label for listing in listings for label in listing.labels if label is not None)
    plan = classes.plan(names, faculty.outputs, config.classes, config.class_map)
    if len(plan.classes) > MAX_CLASSES:
        raise ConfigError(f"{len(plan.classes):,} classes are more than the limit of {MAX_CLASSES:,}.")
    return plan


def create(config: SaveConfig, listings: list[Listing], faculty: Faculty, compute: Compute, start: float) -> None:
    plan, notes = class_plan(config, listings, faculty), faculty.models[0].notes
    val_fraction = config.val_fraction if "val_fraction" in config.model_fields_set else notes.get("val_fraction", 0.0)
    survivor = _surviving_list(config.cache)
    found = survivor or training_index(listings, config, val_fraction, start)
    if not len(found.samples):
        raise ConfigError("No image is left to save: all are undecodable or held out.")
    recipe = config.resolve_recipe(found.samples.short_side(), max(m.size for m in faculty.models), notes.get("recipe"))
    topk = pilot.fly(config, listings, faculty, plan, compute).topk if config.topk == "auto" else config.topk
    known = 0 if faculty.models[0].headless else len(plan.classes) - len(plan.absent)
    topk = min(topk, known)
    head = _head(faculty, plan.projections, len(plan.classes)) if topk < known else None
    embedding_size = taps.feature_size(faculty.models[0]) if config.embeddings else 0
    manifest = Manifest.new(
        samples=segments.chain("", found.samples),
        seed=config.seed,
        topk=topk,
        recipe=recipe,
        val_fraction=val_fraction,
        teachers=[info.model_copy(update={"projection": p}) for info, p in zip(faculty.infos, plan.projections)],
        classes=plan.classes,
        class_source=plan.source,
        aliases=plan.aliases,
        absent=plan.absent,
        columns=layout(topk, len(plan.classes), config.embeddings, embedding_size),
        head=files.checksum(head) if head else None,
        precision=compute.precision,
        versions=probes.versions(),
        probes=probes.record(recipe),
    )
    _refuse_foreign_shards(config.cache, manifest)
    if not survivor:
        teacher = faculty.ensemble(manifest, config.model_copy(update={"backend": "eager"}), compute)
        labels = found.samples.labels(opening.label_index(manifest))
        if topk:
            vet(teacher, found.samples, sources.roots_of(listings), labels, config.trust_teacher)
        segments.write(config.cache, 0, "", found.samples, found.skipped)
    manifest.write(config.cache)


def _surviving_list(folder: Path) -> Index | None:
    """The samples of a cache that has lost its manifest. The data may have grown since."""
    for path in sorted(folder.glob("samples/000-*.bin"))[: int(any(folder.glob("shards/*.mdb")))]:
        with contextlib.suppress(CacheError):
            segment = segments.read(path, "")
            return Index(segment.samples, segment.skipped)
    return None


def _head(faculty: Faculty, projections: list[list[int] | None], count: int) -> bytes | None:
    rows = faculty.head(projections, count)
    return None if rows is None else rows.astype("<f2").tobytes()


def write_head(manifest: Manifest, folder: Path, faculty: Faculty) -> None:
    head = _head(faculty, [info.projection for info in manifest.teachers], len(manifest.classes))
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


def restore_samples(config: SaveConfig, manifest: Manifest, listings: list[Listing]) -> None:
    found = training_index(listings, config, manifest.val_fraction, 0)
    if segments.chain("", found.samples) != manifest.samples:
        raise CacheError(
            f"The sample list of {config.cache} is lost, and the data no longer holds exactly the images that "
            "the cache was made with. Restore the list from a copy, or move later additions away for one `save`.",
            "samples",
        )
    segments.write(config.cache, 0, "", found.samples, found.skipped)


def refuse_changes(folder: Path, pairs: dict[str, tuple[Any, Any]]) -> None:
    """`pairs` holds (saved, asked for) by key."""
    if changes := [
        f"\n  {key}: the cache has {old}, you gave {new}" for key, (old, new) in pairs.items() if old != new
    ]:
        raise CacheError(
            f"{folder} was saved with other settings:{''.join(changes)}\nDrop these, or use another --cache."
        )


def recipe_changes(config: Recipe, manifest: Manifest) -> dict[str, tuple[Any, Any]]:
    return {key: (getattr(manifest.recipe, key), value) for key, value in config.given_recipe().items()}


def hold_to_identity(config: SaveConfig, store: Store) -> None:
    manifest = store.manifest
    labelled = bool(store.segments[0].samples.classes)
    pairs = {
        "seed": (manifest.seed, config.seed),
        "topk": (
            manifest.topk,
            manifest.topk
            if config.topk == "auto" or not manifest.topk
            else min(config.topk, len(manifest.classes) - len(manifest.absent)),
        ),
        "embeddings": (manifest.embeddings, config.embeddings),
        "img_size": (manifest.size, config.img_size or manifest.size),
        "val_fraction": (manifest.val_fraction, config.val_fraction),
        "classes": (manifest.class_source, (config.classes if labelled else "teacher") if manifest.topk else "data"),
    }
    given = {key: pair for key, pair in pairs.items() if key in config.model_fields_set}
    refuse_changes(store.folder, given | recipe_changes(config, manifest))


def hold_to_class_map(config: SaveConfig, store: Store, faculty: Faculty) -> None:
    manifest = store.manifest
    if config.class_map and manifest.class_source == "data":
        plan = classes.plan(manifest.classes, faculty.outputs, "data", config.class_map)
        for info, projection in zip(manifest.teachers, plan.projections):
            same = range(len(manifest.classes))
            pairs = enumerate(zip(info.projection or same, projection or same))
            name = [*manifest.classes, "no class"].__getitem__
            moved = [(f"class_map, output {n}", (name(old), name(new))) for n, (old, new) in pairs if old != new]
            refuse_changes(store.folder, dict(moved[:3]))


def append(config: SaveConfig, store: Store, located: Located, start: float) -> dict[str, str]:
    """Returns the new files that cannot be decoded."""
    found, known = (
        training_index(located.unknown, config, store.manifest.val_fraction, start),
        opening.label_index(store.manifest),
    )
    strangers = [name for name in found.samples.classes if canonical(name) not in known]
    if strangers and store.manifest.class_source == "data" and store.manifest.topk:
        raise CacheError(
            f"The new images bring new classes ({some(strangers)}), and the stored targets cover only the cache's "
            f"{len(store.manifest.classes):,}. Save a new cache, or move those images to an --unlabelled folder."
        )
    if len(found.samples):
        segments.write(store.folder, len(store.segments), store.segments[-1].digest, found.samples, found.skipped)
    console.say(f"Appending {len(found.samples):,} new image(s).")
    return found.skipped


def listings_of(data: Any, unlabelled: list[Any]) -> list[Listing]:
    if data is None and not unlabelled:
        raise ConfigError("Give the images with --data, --unlabelled or both.")
    listings = sources.list_training(data, unlabelled)
    if not any(listing.keys for listing in listings):
        others = sum((listing.ignored for listing in listings), Counter[str]())
        seen = (
            f" (other files: {some([f'{count:,} {kind}' for kind, count in others.most_common()])})" if others else ""
        )
        raise ConfigError(f"There are no images in {sources.name_of(unlabelled[0] if data is None else data)}{seen}.")
    return listings
