"""The training loop, for labels, a cache and a live teacher alike."""

import contextlib
import math
import threading
from collections.abc import Generator, Iterable

from logitcache import console
from logitcache.errors import LogitcacheError
from logitcache.replay.batch import Batch
from logitcache.replay.stream import ViewStream
from logitcache.runtime import processes, signals
from logitcache.runtime.processes import WorkerOptions
from logitcache.runtime.ranks import World
from logitcache.training.batches.sampler import BatchSampler
from logitcache.training.batches.shared_views import SharedViews
from logitcache.training.divergence import Diverged
from logitcache.training.run import Run

STARVING = 0.3  # the share of time spent waiting for views that earns a warning
STARVED_STEPS = 100  # in a row


def train(runs: dict[str, Run], stream: ViewStream, options: WorkerOptions, world: World) -> dict[str, Diverged]:
    """Gives every batch to every run, until they are complete. Returns those that have diverged instead.

    The runs' samplers must have the same `order_key`. A run that is ahead waits until the others have caught up.
    The names start the runs' messages, and a run alone needs none.
    """
    runs, diverged = dict(runs), {}
    samplers = {name: run.sampler for name, run in runs.items()}
    views, sampler = SharedViews(list(samplers.values())), next(iter(samplers.values()))
    step, watch = min(run.steps for run in runs.values()), _LoaderWatch(stream, sampler, options)
    batches = stream.batches(views.windows(step, world), options, views.largest_window(world))
    progress = console.Progress("training", sampler.steps * sampler.batch_size, step * sampler.batch_size)
    losses: dict[str, str] = {}
    with signals.deferred() as stop, progress, contextlib.closing(batches):
        next_batch = _next_on_all_ranks if world.size > 1 and stream.loader.uses_urls else _next
        while runs and (batch := next_batch(batches, runs.values(), stop, world)) is not None:
            own_batch = dict(zip(samplers, views.split(batch, step)))
            due = {name: run for name, run in runs.items() if run.steps == step}
            for name, run in due.items():
                with console.about(name):
                    run.step(own_batch[name])
            stopping, overdue = world.any(stop.is_set(), any(run.folder.checkpoint_is_due for run in due.values()))
            for name, run in due.items():
                try:
                    with console.about(name):
                        line = run.log_if_due(stream)
                        run.validate_or_save(checkpoint=stopping or overdue)
                except Diverged as error:
                    diverged[name] = error
                    del runs[name]
                    if runs:
                        console.warn(f"{name} has diverged. The others go on.")
                    continue
                if line:
                    losses[name] = "none" if line["loss"] is None else f"{line['loss']:.3f}"
                    progress.note = f"loss {' '.join(losses.values())}"
                    watch.add(line["step"], line["data_wait"])
            step += 1
            progress.advance(sampler.batch_size)
            if stopping and step < sampler.steps:
                raise KeyboardInterrupt
    return diverged


def _next(
    batches: Generator[Batch, None, None], runs: Iterable[Run], stop: threading.Event, world: World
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


def _next_on_all_ranks(
    batches: Generator[Batch, None, None], runs: Iterable[Run], stop: threading.Event, world: World
) -> Batch | None:
    """A server may fail one rank alone. All then write a checkpoint, and stop with that rank's cause."""
    batch = failure = None
    try:
        batch = next(batches, None)
    except LogitcacheError as error:
        failure = error
    if not world.any(failure is not None)[0]:
        return batch
    for run in runs:
        if run.steps:
            run.save()
    cause = next(filter(None, world.gather(failure)))  # which also waits for the checkpoints
    raise KeyboardInterrupt if stop.is_set() else cause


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
            if 0 < self._loader.decoded_bytes() < math.inf:
                advice.append(f"--set decoded_mb={self._loader.decoded_bytes() / 1e6 + 1:.0f} if memory allows")
            if self._sampler.views_per_decode == 1:
                advice.append("--set views_per_decode=4 in a new run")
        return ", or ".join(advice) or "more cores"
