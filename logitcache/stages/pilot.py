"""A short trial of the teacher on the user's images, and the choice of k that follows from it."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from logitcache.cache import codec
from logitcache.cache.manifest import layout
from logitcache.config.commands import SaveConfig
from logitcache.data import sources
from logitcache.data.index import index
from logitcache.data.listing import Listing
from logitcache.errors import ConfigError
from logitcache.models import teaching
from logitcache.models.classes import ClassPlan
from logitcache.models.devices import Compute
from logitcache.replay import draws, targets
from logitcache.replay.pairing import Pairing, Views
from logitcache.replay.player import Delivery, Player, Window
from logitcache.stages.teachers import Faculty

VIEWS, BATCH = 256, 32
CANDIDATES = (1, 3, 5, 10, 20, 50, 100)
GOOD_KL = 0.05  # nats from the dense teacher, at temperature 1
FEW_CLASSES = 20  # up to here, all classes cost so little that all are kept


@dataclass(frozen=True)
class Option:
    topk: int
    retained_mass: float | None
    kl: float | None
    record_bytes: float


@dataclass(frozen=True)
class Pilot:
    options: list[Option]
    topk: int  # the recommendation
    teacher_seconds: float  # per view
    render_seconds: float  # per view, on one core
    image_side: int
    embedding_size: int


def fly(config: SaveConfig, listings: list[Listing], faculty: Faculty, plan: ClassPlan, compute: Compute) -> Pilot:
    samples = index(subset(listings, VIEWS), config).samples
    if not len(samples):
        raise ConfigError("None of the images tried can be decoded.")
    first, classes = faculty.models[0], len(plan.classes)
    recipe = config.resolve_recipe(samples.short_side(), first.size, first.notes.get("recipe"))
    pairing = Pairing(config.seed, [len(samples)], recipe.block_epochs)
    player = Player(samples, sources.roots_of(listings), recipe, pairing, first.size, {})
    teacher = teaching.Ensemble(faculty.models, plan.projections, classes, bool(config.embeddings), config, compute)
    views = Views(*np.divmod(np.arange(VIEWS), len(samples)))
    started = time.perf_counter()
    batches = list(
        player.play((Window([views[n : n + BATCH]], teacher.frames) for n in range(0, VIEWS, BATCH)), Delivery())
    )
    rendering, outputs, times = time.perf_counter() - started, [], []
    for batch in batches:
        started = time.perf_counter()
        said = teacher.finite([batch.images, *batch.other_frames])
        times.append(time.perf_counter() - started)
        outputs.append((said.log_probs, said.embeddings))
    dense, embeddings = (None if parts[0] is None else torch.cat(parts).cpu() for parts in zip(*outputs))

    known = 0 if dense is None else classes - len(plan.absent)
    head = faculty.head(plan.projections, classes) if known else None
    rebuilder, seeds = targets.Rebuilder(classes, plan.absent, head), torch.cat([b.records["seed"] for b in batches])
    options = []
    for topk in sorted({min(k, known) for k in CANDIDATES}):
        records = {"seed": seeds} | targets.columns(targets.Answer(dense, embeddings), topk, config.embeddings)
        columns = layout(topk, classes, config.embeddings, teacher.embedding_size)
        size = len(codec.encode(columns, {name: values.numpy() for name, values in records.items()}, "")) / VIEWS
        options.append(Option(topk, None, None, size) if dense is None else _option(dense, records, rebuilder, size))
    good = [option.topk for option in options if known > FEW_CLASSES and (option.kl or 0) <= GOOD_KL]
    return Pilot(
        options,
        min(good, default=options[-1].topk),
        float(np.median(times)) / BATCH,
        rendering / VIEWS,
        samples.short_side(),
        teacher.embedding_size,
    )


def subset(listings: list[Listing], count: int) -> list[Listing]:
    """That many files, drawn evenly from all."""
    ends = np.cumsum([len(listing.keys) for listing in listings])
    chosen = np.sort(draws.permute(np.arange(min(count, ends[-1])), int(ends[-1]), draws.hashed(0)))
    parts = [Listing(listing.root) for listing in listings]
    for origin, number in zip(np.searchsorted(ends, chosen, "right"), chosen):
        whole, place = listings[origin], number - ends[origin]
        parts[origin].add(whole.keys[place], whole.labels[place], whole.spans[place])
    return parts


def _option(dense: Tensor, records: dict[str, Tensor], rebuilder: targets.Rebuilder, size: float) -> Option:
    gaps = dense.clamp(min=targets.IMPOSSIBLE) - targets.soften(rebuilder.log_probs(records), 1)
    mass = 1 - records["log_tail"].float().exp().mean()
    return Option(records["probs"].shape[1], float(mass), max(0.0, float((dense.exp() * gaps).sum(1).mean())), size)
