"""A short trial of the teacher on the user's images, and the choice of k that follows from it."""

import time
from dataclasses import dataclass

import numpy as np
import torch

from logitcache.cache import codec
from logitcache.cache.manifest import SEED_COLUMN, logit_columns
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
    retained_mass: float
    kl: float
    record_bytes: float


@dataclass(frozen=True)
class Pilot:
    options: list[Option]
    topk: int  # the recommendation
    teacher_seconds: float  # per view
    render_seconds: float  # per view, on one core
    image_side: int


def fly(config: SaveConfig, listings: list[Listing], faculty: Faculty, plan: ClassPlan, compute: Compute) -> Pilot:
    samples = index(subset(listings, VIEWS), config).samples
    if not len(samples):
        raise ConfigError("None of the images tried can be decoded.")
    first, classes = faculty.models[0], len(plan.classes)
    recipe = config.resolve_recipe(samples.short_side(), first.size, first.notes.get("recipe"))
    pairing = Pairing(config.seed, [len(samples)], recipe.block_epochs)
    player = Player(samples, sources.roots_of(listings), recipe, pairing, first.size, {})
    teacher = teaching.Ensemble(faculty.models, plan.projections, classes, config, compute)
    views = Views(*np.divmod(np.arange(VIEWS), len(samples)))
    started = time.perf_counter()
    batches = list(
        player.play((Window([views[n : n + BATCH]], teacher.frames) for n in range(0, VIEWS, BATCH)), Delivery())
    )
    rendering, outputs, times = time.perf_counter() - started, [], []
    for batch in batches:
        started = time.perf_counter()
        outputs.append(teacher([batch.images, *batch.other_frames]).cpu())
        times.append(time.perf_counter() - started)
    if (dense := torch.cat(outputs)).isnan().any():
        raise teaching.not_finite(teacher.name, compute.precision)

    known, head = classes - len(plan.absent), faculty.head(plan.projections, classes)
    rebuilder, seeds = targets.Rebuilder(classes, plan.absent, head), torch.cat([b.records["seed"] for b in batches])
    options = [_option(dense, seeds, topk, rebuilder) for topk in sorted({min(k, known) for k in CANDIDATES})]
    good = [option.topk for option in options if option.kl <= GOOD_KL and known > FEW_CLASSES]
    return Pilot(
        options,
        min(good, default=options[-1].topk),
        float(np.median(times)) / BATCH,
        rendering / VIEWS,
        samples.short_side(),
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


def _option(dense: torch.Tensor, seeds: torch.Tensor, topk: int, rebuilder: targets.Rebuilder) -> Option:
    records = targets.compress(dense, topk)
    gaps = dense.clamp(min=targets.IMPOSSIBLE) - targets.soften(rebuilder.log_probs(records), 1)
    columns = {name: values.numpy() for name, values in {"seed": seeds, **records}.items()}
    size = len(codec.encode([SEED_COLUMN, *logit_columns(topk, dense.shape[1])], columns, "")) / len(dense)
    mass = 1 - records["log_tail"].float().exp().mean()
    return Option(topk, float(mass), max(0.0, float((dense.exp() * gaps).sum(1).mean())), size)
