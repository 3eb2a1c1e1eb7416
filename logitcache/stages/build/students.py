"""Finds the students and sizes that fit the latency, and picks the one that learns most in the time."""

import itertools
from dataclasses import dataclass
from typing import Any

from logitcache.config.build import BuildConfig
from logitcache.config.recipe import DataFacts
from logitcache.errors import ConfigError
from logitcache.models import arithmetic, loading
from logitcache.runtime.devices import Compute
from logitcache.stages.build.commands import Command
from logitcache.stages.build.photos import Photos
from logitcache.stages.build.project import Project, key_of
from logitcache.stages.build.teaching import Taught
from logitcache.stages.plan import student_seconds
from logitcache.training import defaults

# The best first, where there is time to train each.
STUDENTS = ("convnext_atto.d2_in1k", "mobilenetv3_large_100.ra_in1k", "mobilenetv3_small_100.lamb_in1k")
SIZES = (224, 192, 160, 128, 96, 64)
TIMED_SIZE = 128
MARGIN = 0.9  # of the budget, for a size whose latency is a guess
BATCH = 32
OVERHEAD = 1.05  # of an epoch over a step on every photo: it adds views and checkpoints, and only scores some photos
FLOOR_EPOCHS = 0.6  # what fitting the floor costs
# Shares of the default number of epochs. A size that leaves fewer does worse than the next smaller one.
ENOUGH = {224: 1.3, 192: 1.1, 160: 0.6}
FEWEST = 0.3  # for the sizes below those
TRIAL_SHARE, TRIAL_EPOCHS = 0.3, 2


@dataclass(frozen=True)
class Candidate:
    student: str
    size: int
    epoch_seconds: float

    def epochs_in(self, seconds: float) -> float:
        return seconds / self.epoch_seconds - FLOOR_EPOCHS


def fitting(config: BuildConfig, project: Project) -> dict[str, list[int]]:
    """For each student, the sizes that fit the budget, the largest first. It also gets their weights."""
    students = list(map(str, config.students or STUDENTS))
    flags = {"model": students, "int8": True, "img_size": TIMED_SIZE, "format": config.output.suffix.lower()[1:]}
    result = project.step("timing", key_of(flags), Command("compare", flags, {"only_time": True}))
    timed = {each["model"]: each["latency_ms"] for each in result["models"]}
    sizes = {}
    for student, latency in timed.items():
        # Part of a call does not shrink with the picture, and nothing is gained as it grows.
        guess = {size: latency * (size / TIMED_SIZE) ** (2 if size > TIMED_SIZE else 1.6) for size in SIZES}
        sizes[student] = [size for size in SIZES if guess[size] <= MARGIN ** (size != TIMED_SIZE) * config.budget_ms]
    if not any(sizes.values()):
        fastest = min(timed, key=timed.__getitem__)
        raise ConfigError(
            f"No student fits {config.budget_ms:g} ms at {SIZES[-1]} px. The fastest, {fastest}, takes "
            f"{timed[fastest]:.2g} ms at {TIMED_SIZE} px. Give a larger --budget-ms, or smaller `students`."
        )
    return {student: own for student, own in sizes.items() if own}


def default_epochs(photos: Photos) -> int:
    return defaults.epochs(DataFacts(photos.count, 0, (1, 1), 0), pretrained=True)


def candidates(sizes: dict[str, list[int]], photos: Photos, seconds: float, compute: Compute) -> list[Candidate]:
    """Each student at the largest size that can be trained long enough, the most promising first."""
    found = []

    def is_long_enough(each: Candidate) -> bool:
        return each.epochs_in(seconds) >= ENOUGH.get(each.size, FEWEST) * default_epochs(photos)

    for student, own in sizes.items():
        size = min(own[0], TIMED_SIZE)
        model = loading.resized(loading.load(student), (size, size))
        view = student_seconds(model, BATCH, arithmetic.fastest([model], compute.for_training()))
        options = [Candidate(student, each, OVERHEAD * photos.count * view * (each / size) ** 2) for each in own]
        found.append(next(filter(is_long_enough, options), options[-1]))
    # Below the timed size every student loses more than any of them differ by.
    return sorted(found, key=lambda each: (not is_long_enough(each), -min(each.size, TIMED_SIZE)))


def worth_trying(found: list[Candidate], seconds: float) -> list[Candidate]:
    """The first few whose trials fit into their share of the time. One alone needs none."""
    costs = [(TRIAL_EPOCHS + FLOOR_EPOCHS) * each.epoch_seconds for each in found]
    count = sum(total <= TRIAL_SHARE * seconds for total in itertools.accumulate(costs))
    return found[: max(count, 1)]


def epochs_for(candidate: Candidate, photos: Photos, seconds: float) -> int:
    """Up to half as many again as the default. More gains nothing."""
    return max(1, min(round(candidate.epochs_in(seconds)), round(1.5 * default_epochs(photos))))


def training(
    config: BuildConfig, photos: Photos, taught: Taught, student: str, size: int, epochs: int, output: Any
) -> Command:
    flags = {"img_size": size, "epochs": epochs, "seed": config.seed or None, "output": output}
    keys = photos.keys | config.runtime_keys
    if taught.cache is None:
        return Command("train", {"model": student, "data": photos.data, **flags}, keys)
    keys |= {"leave_out": photos.leave_out}
    sources = {"cache": taught.cache, **photos.flags, "skip_changed": True}  # the cache's may be old paths and labels
    return Command("distill", {"student": student, **sources, **flags}, keys)


def score_of(result: dict[str, Any]) -> float | None:
    """Of a run, or of `eval`."""
    return next((result[key] for key in ("map", "top1", "agreement") if result.get(key) is not None), None)
