"""Settles the order of the teachers' unnamed outputs for a new cache, and holds an existing cache to its classes."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from logitcache.cache.identity import refuse_changes
from logitcache.cache.store import Store
from logitcache.config.commands import SaveConfig
from logitcache.data.class_names import canonical
from logitcache.data.listing import Listing, Root
from logitcache.data.samples import Samples
from logitcache.models.classes import class_order, matching
from logitcache.models.classes.class_order import Orders
from logitcache.models.teachers.cache_teachers import Teachers
from logitcache.scoring import order_check
from logitcache.scoring.order_check import LabelledImages


def possible_orders(
    config: SaveConfig, names: list[str], listings: Sequence[Listing], teachers: Teachers
) -> list[Orders]:
    """Returns, for each teacher, the orders that its outputs may have. `names` are the data's classes."""
    own = [listing.class_order for listing in listings]
    if config.classes == "data":
        return [class_order.candidates(names, outputs, own, config.class_map) for outputs in teachers.outputs]
    first = class_order.candidates(names, teachers.outputs[0], own, config.class_map, "careful")
    return [first, *({} for _ in teachers.outputs[1:])]


def assume_first(teachers: Teachers, orders: list[Orders]) -> Teachers:
    """Gives each teacher its first possible order, for work that does not depend on which is right."""
    outputs = [replace(each, order=next(iter(own.values()), None)) for each, own in zip(teachers.outputs, orders)]
    return replace(teachers, outputs=outputs)


def resolve_orders(
    config: SaveConfig,
    teachers: Teachers,
    orders: list[Orders],
    names: list[str],
    samples: Samples,
    roots: Sequence[Root],
    device: torch.device,
) -> Teachers:
    """Gives each teacher the order that the labels prove."""
    if not any(orders):
        return teachers
    images = LabelledImages.of(samples, roots, names, device)
    outputs = [
        order_check.resolve_order(model, each, own, images, config.trust_teacher)
        for model, each, own in zip(teachers.models, teachers.outputs, orders)
    ]
    return replace(teachers, outputs=outputs)


def hold_to_class_map(config: SaveConfig, store: Store, teachers: Teachers) -> None:
    """Refuses a class map that would give another cache than this one."""
    manifest = store.manifest
    if not config.class_map:
        return
    names = store.segments[0].samples.classes
    if not names:  # the map itself defines the classes
        plan = matching.plan([], teachers.outputs, config.classes, config.class_map, manifest.classes)
        refuse_changes(store.folder, {"class_map, classes": (manifest.classes, plan.classes)})
    elif manifest.class_source == "data":
        # Classes that the map leaves out keep the outputs that the labels proved.
        outputs = [
            replace(each, order=[manifest.classes[label] for label in info.projection or range(each.count)])
            for each, info in zip(teachers.outputs, manifest.teachers)
        ]
        plan = matching.plan(manifest.classes, outputs, "data", config.class_map)
    else:
        aliases = matching.label_index(names, teachers.outputs[0], config.class_map)
        pairs = {name: (manifest.aliases.get(canonical(name)), aliases.get(canonical(name))) for name in names}
        _refuse_moves(store, {f"class_map, '{name}'": pair for name, pair in pairs.items()})
        return
    for info, projection in zip(manifest.teachers, plan.projections):
        same = range(len(manifest.classes))
        moves = enumerate(zip(info.projection or same, projection or same))
        _refuse_moves(store, {f"class_map, output {output}": pair for output, pair in moves})


def _refuse_moves(store: Store, pairs: dict[str, tuple[int | None, int | None]]) -> None:
    """Takes pairs of the cache's class and the class map's, and names the first few that differ."""

    def name(label: int | None) -> str:
        return "no class" if label is None or label < 0 else store.manifest.classes[label]

    moved = [(key, (name(old), name(new))) for key, (old, new) in pairs.items() if old != new]
    refuse_changes(store.folder, dict(moved[:3]))
