"""The training loop, for labels, a cache and a live teacher alike."""

import contextlib
import threading
from collections.abc import Generator, Sequence

from logitcache import console
from logitcache.errors import LogitcacheError
from logitcache.replay.batch import Batch
from logitcache.replay.stream import ViewStream
from logitcache.runtime import processes, signals
from logitcache.runtime.processes import WorkerOptions
from logitcache.runtime.ranks import World
from logitcache.training.run import Run
from logitcache.training.sampler import BatchSampler

STARVING = 0.3  # the share of time spent waiting for views that earns a warning
STARVED_STEPS = 100  # in a row


def train(runs: Sequence[Run], stream: ViewStream, sampler: BatchSampler, options: WorkerOptions, world: World) -> None:
    """Gives every batch to every run, until they are complete. They must be at the same step."""
    leader, watch = runs[0], _LoaderWatch(stream, sampler, options)
    batches = stream.batches(sampler.windows(leader.steps, world), options, sampler.largest_window(world))
    progress = console.Progress("training", sampler.steps * sampler.batch_size, leader.steps * sampler.batch_size)
    with signals.deferred() as stop, progress, contextlib.closing(batches):
        while (batch := _next(batches, runs, stop, world)) is not None:
            for run in runs:
                run.step(batch)
            stopping, overdue = world.any(stop.is_set(), leader.folder.checkpoint_is_due)
            for run in runs:
                if line := run.log_if_due(stream):
                    progress.note = "" if line["loss"] is None else f"loss {line['loss']:.3f}"
                    watch.add(line["step"], line["data_wait"])
                run.validate_or_save(checkpoint=stopping or overdue)
            progress.advance(sampler.batch_size)
            if stopping and leader.steps < sampler.steps:
                raise KeyboardInterrupt


def _next(
    batches: Generator[Batch, None, None], runs: Sequence[Run], stop: threading.Event, world: World
) -> Batch | None:
    try:
        return next(batches, None)
    except LogitcacheError:
        # Between two steps the state is whole. Other ranks may be in the middle of one, so they are not asked.
        for run in runs:
            if world.leads and run.steps:
                run.folder.save(run.state_dict())
        if stop.is_set():  # the signal reached the workers too
            raise KeyboardInterrupt from None
        raise


class _LoaderWatch:
    """Says once what would help a model that keeps waiting for its views."""

    def __init__(self, stream: ViewStream, sampler: BatchSampler, options: WorkerOptions) -> None:
        self._loader = stream.loader
        self._sampler = sampler
        self._workers = options.workers
        self._starving_since: int | None = None
        self._warned = False

    def add(self, step: int, waiting: float) -> None:
        if waiting <= STARVING:
            self._starving_since = None
        elif self._starving_since is None:
            self._starving_since = step
        elif step - self._starving_since >= STARVED_STEPS and not self._warned:
            self._warned = True
            console.warn(f"The model waits for views {waiting:.0%} of the time. Try {self._advice()}.")

    def _advice(self) -> str:
        advice = []
        if self._workers < processes.cores():
            advice.append(f"-j {processes.cores()} (now {self._workers})")
        if not self._loader.keeps_decoded:
            advice.append(f"--set decoded_mb={self._loader.decoded_bytes() / 1e6 + 1:.0f} if memory allows")
            if self._sampler.views_per_decode == 1:
                advice.append("--set views_per_decode=4 in a new run")
        return ", or ".join(advice) or "more cores"
