"""A short trial of the teacher on the user's images, and the choice of k that follows from it."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from logitcache.cache import codec
from logitcache.config.commands import SaveConfig
from logitcache.config.recipe import DataFacts, Recipe
from logitcache.data import discovery
from logitcache.data.index import index
from logitcache.data.listing import Listing
from logitcache.errors import ConfigError
from logitcache.models.classes.matching import ClassPlan
from logitcache.models.output_kinds import ClassScores
from logitcache.models.teachers import ensemble
from logitcache.models.teachers.cache_teachers import Teachers
from logitcache.replay.pairing import Pairing, Views
from logitcache.replay.plan import Window
from logitcache.replay.subset import subset
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime.devices import Compute
from logitcache.runtime.processes import WorkerOptions
from logitcache.stages.save.teacher_trial import Trial
from logitcache.stages.save.views import is_dear, recipe_for, with_fitted_clips
from logitcache.targets import Targets
from logitcache.targets.kind import Records, TargetSpec, TeacherOutput
from logitcache.targets.topk_softmax import IMPOSSIBLE

VIEWS, BATCH = 256, 32
DEAR_VIEWS, DEAR_BATCH = 32, 8  # for a teacher that takes seconds over each batch
TIMED_VIEWS = 16  # of such a teacher, if k is not in question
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
    data: DataFacts
    recipe: Recipe
    embedding_size: int


def run(config: SaveConfig, listings: list[Listing], teachers: Teachers, plan: ClassPlan, compute: Compute) -> Pilot:
    samples = index(subset(listings, VIEWS), config, hears=any(model.hears for model in teachers.models)).samples
    if not len(samples):
        raise ConfigError("None of the images tried can be decoded.")
    data = samples.facts()._replace(size=sum(len(listing.keys) for listing in listings))
    teachers = with_fitted_clips(config, teachers, data)
    trial = Trial(teachers, plan, config.model_copy(update={"backend": "eager"}), samples, discovery.roots_of(listings))
    recipe, compute = recipe_for(config, trial, data, compute), teachers.candidates(config, compute)[0]
    size = next((model.size for model in teachers.models if not model.hears), (1, 1))
    classes = len(plan.classes)
    pairing = Pairing(config.seed, [len(samples)], recipe.block_epochs)
    loader = ViewLoader(samples, discovery.roots_of(listings), recipe, pairing, size, {})
    dear_views = DEAR_VIEWS if _has_many_classes(plan) else TIMED_VIEWS
    count, step = (dear_views, DEAR_BATCH) if is_dear(teachers, compute) else (VIEWS, BATCH)
    settings = config.model_copy(update={"micro_batch": step}) if step < BATCH else config  # or it would fill them up
    teacher = ensemble.Ensemble(
        teachers.models, plan.projections, classes, bool(config.embeddings), settings, compute, plan.output
    )
    views = Views(*np.divmod(np.arange(count), len(samples)))
    started = time.perf_counter()
    batches = list(
        loader.batches((Window([views[n : n + step]], teacher.specs) for n in range(0, count, step)), WorkerOptions())
    )
    rendering, outputs, times = time.perf_counter() - started, [], []
    for batch in batches:
        started = time.perf_counter()
        said = teacher.finite([batch.images, *batch.other_images])
        times.append(time.perf_counter() - started)
        outputs.append((said.logits, said.embeddings))
    dense, embeddings = (None if parts[0] is None else torch.cat(parts).cpu() for parts in zip(*outputs))

    seeds = torch.cat([batch.records["seed"] for batch in batches])
    choices = options(config, teachers, plan, seeds, plan.output.teacher_output(dense, embeddings))
    return Pilot(
        choices,
        recommend(choices, plan),
        float(np.median(times)) / step,
        rendering / count,
        data,
        recipe,
        teacher.embedding_size,
    )


def options(
    config: SaveConfig, teachers: Teachers, plan: ClassPlan, seeds: Tensor, said: TeacherOutput
) -> list[Option]:
    """What each k would keep of the teacher's outputs on some views, and what it would cost."""
    dense, classes = said.logits, len(plan.classes)
    known = 0 if dense is None else classes - len(plan.absent)
    head = teachers.head(plan.projections, classes) if known else None
    embedding_size = 0 if said.embeddings is None else said.embeddings.shape[1]
    choices = []
    for topk in sorted({min(k, known) for k in CANDIDATES}):
        targets = Targets(
            TargetSpec(topk, classes, plan.absent, config.embeddings, embedding_size, head, plan.output.multi_label)
        )
        records = {"seed": seeds} | targets.encode(said)
        arrays = {name: values.numpy() for name, values in records.items()}
        size = len(codec.encode(targets.columns(), arrays, "")) / len(seeds)
        choices.append(
            Option(topk, None, None, size) if dense is None else _option(plan.output, dense, records, targets, size)
        )
    return choices


def _has_many_classes(plan: ClassPlan) -> bool:
    return len(plan.classes) - len(plan.absent) > FEW_CLASSES


def recommend(choices: list[Option], plan: ClassPlan) -> int:
    many = _has_many_classes(plan)
    return min((each.topk for each in choices if many and (each.kl or 0) <= GOOD_KL), default=choices[-1].topk)


def _option(kind: ClassScores, dense: Tensor, records: Records, targets: Targets, size: float) -> Option:
    rebuilt = targets.decode(records).logits
    assert rebuilt is not None
    divergences = kind.divergence(dense.clamp(min=IMPOSSIBLE), rebuilt)
    mass = targets.summarised({name: values.numpy() for name, values in records.items()})["retained"].mean()
    return Option(records["indices"].shape[1], float(mass), max(0.0, float(divergences.sum(1).mean())), size)
