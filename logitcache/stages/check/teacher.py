"""Runs the teacher again on replayed views, and judges the difference."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np
import torch

from logitcache.cache.local import Local
from logitcache.config.commands import CheckConfig
from logitcache.errors import CacheError
from logitcache.models.teachers.borrowing import leaves_untouched
from logitcache.models.teachers.cache_teachers import teachers_of
from logitcache.models.teachers.ensemble import Ensemble
from logitcache.replay.batch import Batch
from logitcache.runtime.devices import Compute
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.stages.check.verify import Replayer
from logitcache.targets import Targets
from logitcache.targets.kind import TeacherOutput
from logitcache.targets.store import TargetStore
from logitcache.targets.tolerances import TOLERANCES, tolerance, writers_of

Result = TypeVar("Result")


@dataclass
class Comparison:
    compared: int = 0  # views
    distance: float = 0.0
    worst: tuple[float, str] = (0.0, "")
    tolerance: tuple[float, float] = TOLERANCES["fp32"]
    sums: dict[str, np.ndarray] = field(default_factory=dict)  # by figure: its sum and its count

    def figure(self, name: str) -> float | None:
        return float(np.divide(*self.sums[name])) if name in self.sums else None

    def add(self, batch: Batch, targets: Targets, output: TeacherOutput, keys: Sequence[str]) -> None:
        distances = torch.zeros(len(batch))
        for kind in targets.kinds:
            views, figures = kind.distance(batch.records, output)
            distances = distances.maximum(views)
            self._count(figures)
        self.compared += len(batch)
        self.distance += float(distances.sum())
        n = int(distances.argmax())
        view = f"{keys[int(batch.samples[n])]} in epoch {batch.views.epochs[n]}"
        self.worst = max(self.worst, (float(distances[n]), view))

    def _count(self, figures: Mapping[str, Any]) -> None:
        for name, pair in figures.items():
            self.sums[name] = self.sums.get(name, 0) + np.asarray(pair)

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        whole = cls(worst=max(part.worst for part in parts), tolerance=max(part.tolerance for part in parts))
        for part in parts:
            whole.compared += part.compared
            whole.distance += part.distance
            whole._count(part.sums)
        return whole

    def problem(self) -> CacheError | None:
        mean = self.distance / max(self.compared, 1)
        if mean <= self.tolerance[0] and self.worst[0] <= self.tolerance[1]:
            return None
        return CacheError(
            f"The teacher no longer gives the stored targets: their relative distance is {mean:.3f} on average "
            f"(allowed: {self.tolerance[0]}) and {self.worst[0]:.3f} for {self.worst[1]} "
            f"(allowed: {self.tolerance[1]}). "
            "Its code or the image libraries have changed, or it is not deterministic. Save a new cache.",
            "different_targets",
        )


class Rerun:
    def __init__(self, config: CheckConfig) -> None:
        self._config, self.compute = config, Compute.set_up(config)
        self.teacher: Ensemble | None = None
        self.comparison = Comparison()

    def load(self, store: TargetStore, local: Local) -> list[str]:
        """Returns what its verdict will not cover."""
        teachers = teachers_of(store.manifest, self._config, store.folder, local)
        self.teacher = teachers.ensemble(store.manifest, self._config, self.compute)
        return _other_kernels(store, self.teacher)

    def compare(self, store: TargetStore, replayer: Replayer, pixels: str | None) -> None:
        teacher, loader = self.teacher, replayer.loader
        assert teacher
        self.comparison.tolerance = tolerance(store, teacher.compute, teacher.kernels, pixels)
        with contextlib.closing(replayer.through(loader.batches, teacher.specs, self._config.all)) as batches:
            for batch in batches:
                self.comparison.add(
                    batch, store.layout, teacher([batch.images, *batch.other_images]), loader.samples.keys
                )


@puts_back_settings
@leaves_untouched("teacher")
def with_rerun(config: CheckConfig, use: Callable[[CheckConfig, Rerun], Result]) -> Result:
    return use(config, Rerun(config))


def _other_kernels(store: TargetStore, teacher: Ensemble) -> list[str]:
    """Says so if the limits would be tighter on the machine that saved the cache."""
    saved = {writer.get("kernels", "") for writer in writers_of(store)}
    if saved <= {""} or saved == {teacher.kernels}:
        return []
    if len(saved) > 1:
        return ["Differences within rounding, since parts of the cache were saved in different arithmetic."]
    return [f"Differences within rounding. To rule them out, check in the cache's own arithmetic: {saved.pop()}."]
