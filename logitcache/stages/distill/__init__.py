"""`distill`: train students on a cache's views and targets, or with the teacher running beside them."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from logitcache.config.commands import DistillConfig
from logitcache.models.teachers.borrowing import leaves_untouched
from logitcache.report import shapes
from logitcache.runtime import ranks
from logitcache.runtime.devices import Compute
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.stages.distill import caches, output_folders
from logitcache.stages.distill.run_specs import RunSpecs
from logitcache.targets.store import TargetStore
from logitcache.training import defaults
from logitcache.training.divergence import FailedRun
from logitcache.training.fit import Job, fit_together
from logitcache.training.outcome import TrainResult
from logitcache.training.output.run_folder import RunFolder


@dataclass(frozen=True)
class DivergedRun:
    folder: str
    error: str
    model: None = None
    top1: None = None


@dataclass(frozen=True)
class DistillResult:
    """What `distill` returns for several students."""

    runs: list[TrainResult | DivergedRun]
    """In the order of the students."""
    ok: bool
    """False if one has diverged or learnt nothing. The command line then exits with 1."""

    failure_status: ClassVar[int] = 1


@puts_back_settings
@leaves_untouched("teacher")
def distill(config: DistillConfig) -> TrainResult | DistillResult:
    """Starts the run in `output`, or resumes it. Several students share one pass, each in a subfolder."""
    compute = Compute.set_up(config)
    configs = output_folders.one_config_each(config)
    with ranks.joined(compute.device) as world, contextlib.ExitStack() as held:
        specs, jobs = RunSpecs(compute, world), []
        for path, own in configs.items():
            folder = held.enter_context(RunFolder.open(path, own, world))
            store = caches.live_store(own, path) if own.live else TargetStore(own.cache)
            own = defaults.as_begun(caches.with_modality_of(own, store), folder.resumed)
            settings = own.model_copy(update={"cache": store.folder})
            name = path.name if len(configs) > 1 else ""
            jobs.append(Job(name, specs.maker(own, store, folder), settings, folder))
        results = fit_together(jobs, compute, world)
        for result in results:
            if world.leads and isinstance(result, TrainResult):
                shapes.write(result.shapes)
    if len(results) > 1:
        runs = [_reported(path, result) for path, result in zip(configs, results)]
        return DistillResult(runs, ok=all(run.model for run in runs))
    if isinstance(results[0], FailedRun):
        raise results[0]
    return results[0]


def _reported(path: Path, result: TrainResult | FailedRun) -> TrainResult | DivergedRun:
    return DivergedRun(str(path), str(result)) if isinstance(result, FailedRun) else result
