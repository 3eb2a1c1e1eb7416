"""Trains one student or several, from their specs to their exported models."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from logitcache import console
from logitcache.config.training import TrainerConfig
from logitcache.errors import ConfigError
from logitcache.replay.stream import ViewStream
from logitcache.runtime.devices import Compute
from logitcache.runtime.ranks import World
from logitcache.training import assemble, async_loop, loop, outcome
from logitcache.training.assemble import Prepared, RunSpec
from logitcache.training.divergence import Diverged, FailedRun
from logitcache.training.outcome import TrainResult
from logitcache.training.output.run_folder import RunFolder
from logitcache.training.run import Run
from logitcache.training.sync.pairwise import PairwiseGossip


@dataclass(frozen=True)
class Job:
    name: str  # starts its messages; empty for a student alone
    spec: Callable[[], RunSpec]  # called just before the rest is built, since both draw from torch's generator
    config: TrainerConfig
    folder: RunFolder


def fit(spec: RunSpec, config: TrainerConfig, folder: RunFolder, compute: Compute, world: World) -> TrainResult:
    (result,) = fit_together([Job("", lambda: spec, config, folder)], compute, world)
    if isinstance(result, FailedRun):
        raise result
    return result


def fit_together(jobs: Sequence[Job], compute: Compute, world: World) -> list[TrainResult | FailedRun]:
    """No folder is written to unless every job can run."""
    if len(jobs) > 1 and world.size > 1 and jobs[0].config.sync == "gossip_async":
        raise ConfigError("sync=gossip_async trains one student at a time. Give one --student, or use sync=gossip.")
    with contextlib.ExitStack() as undo:
        prepared = dict(_prepared(jobs, compute, world, undo))
        for name, each in prepared.items():
            with console.about(name):
                each.begin()
        runs = {name: each.run for name, each in prepared.items()}
        passes: dict[ViewStream, list[str]] = {}
        for name, run in runs.items():
            if run.steps < run.sampler.steps:
                passes.setdefault(prepared[name].stream, []).append(name)
        if len(passes) > 1:
            console.say(f"These runs differ in their batches, epochs or images, so they take {len(passes)} passes.")
        failed: dict[str, FailedRun] = {}
        for stream, names in passes.items():
            failed |= _train({name: runs[name] for name in names}, stream, compute, world)
        for name, run in runs.items():
            if name not in failed and prepared[name].must_beat_chance and (error := run.no_better_than_chance()):
                failed[name] = error
            if name in failed:
                run.folder.withdraw_model()
        return [
            failed.get(name) or outcome.conclude(run.student, run.evaluator, run.folder, run.steps)
            for name, run in runs.items()
        ]


def _train(runs: dict[str, Run], stream: ViewStream, compute: Compute, world: World) -> dict[str, Diverged]:
    name, run = next(iter(runs.items()))
    if not isinstance(gossip := run.training_step.sync, PairwiseGossip):
        return loop.train(runs, stream, compute.worker_options, world)
    try:
        async_loop.train(run, gossip, stream, compute.worker_options, world)
    except Diverged as error:
        return {name: error}
    return {}


def _prepared(
    jobs: Sequence[Job], compute: Compute, world: World, undo: contextlib.ExitStack
) -> Iterator[tuple[str, Prepared]]:
    """New runs take the batch size of the first run that has begun, or else the first one's default."""
    streams: dict[Hashable, ViewStream] = {}
    batch_size = next((job.folder.resumed["batch_size"] for job in jobs if job.folder.resumed), None)
    for job in jobs:
        config = job.config
        if batch_size and not config.batch_size and not job.folder.resumed:
            config = config.model_copy(update={"batch_size": batch_size})
        with console.about(job.name):
            prepared = assemble.prepare(job.spec(), config, job.folder, compute, world, streams, undo)
        batch_size = batch_size or prepared.run.sampler.batch_size
        yield job.name, prepared
