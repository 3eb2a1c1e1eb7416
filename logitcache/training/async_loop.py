"""The loop of `sync=gossip_async`: ranks claim their batches, and wait for each other only to validate or save."""

import contextlib
import threading
from dataclasses import replace

from logitcache import console
from logitcache.errors import LogitcacheError
from logitcache.replay.stream import ViewStream
from logitcache.runtime import signals
from logitcache.runtime.processes import WorkerOptions
from logitcache.runtime.ranks import World
from logitcache.training.run import Run
from logitcache.training.sync.claims import Claims
from logitcache.training.sync.pairwise import PairwiseGossip


def train(run: Run, gossip: PairwiseGossip, stream: ViewStream, options: WorkerOptions, world: World) -> None:
    """A failure writes no checkpoint, since the run is in one piece only where the ranks meet."""
    sampler = run.sampler
    epoch_ends = range(0, sampler.steps + 1, sampler.epoch_steps)
    claims = Claims(sampler, run.steps, filter(run.validates_at, epoch_ends), world)
    # What a rank has claimed ahead is what the others must wait for when they meet.
    batches = stream.batches(claims.windows(), replace(options, frugal=True), sampler.largest_window(world))
    progress = console.Progress("training", sampler.steps * sampler.batch_size, run.steps * sampler.batch_size)
    with signals.deferred() as stop, progress, gossip.running(), contextlib.closing(batches):
        pace = _Pace(run, claims, stream, stop, progress, world)
        try:
            for batch in batches:
                turn = claims.turns.popleft()
                pace.reach(turn.step)
                run.training_step.batch_share = turn.share
                run.step(batch)
                pace.after_step()
        except LogitcacheError:
            if stop.is_set():  # the signal reached the workers too
                raise KeyboardInterrupt from None
            raise
        pace.reach(sampler.steps)


class _Pace:
    """Does what is due between one rank's steps, which skip forwards, and go back within a stretch."""

    def __init__(
        self,
        run: Run,
        claims: Claims,
        stream: ViewStream,
        stop: threading.Event,
        progress: console.Progress,
        world: World,
    ) -> None:
        self._run = run
        self._claims = claims
        self._stream = stream
        self._stop = stop
        self._progress = progress
        self._world = world
        self._reached = run.steps
        self._batches = 0
        self._asked = False  # for a pause, since the last meeting

    def reach(self, step: int) -> None:
        run = self._run
        for run.steps in range(self._reached + 1, step + 1):
            self._progress.advance(run.sampler.batch_size)
            if run.steps in self._claims.meetings:
                self._meet()
            elif run.logs_now:
                if run.training_step.meter.steps:
                    self._show(run.log(self._stream, World(), rank=self._world.rank))
                run.validate_or_save(checkpoint=False)
        self._reached = max(self._reached, step)
        run.steps = step

    def after_step(self) -> None:
        self._batches += 1
        if not self._asked and (self._stop.is_set() or (self._world.leads and self._run.folder.checkpoint_is_due)):
            self._claims.ask_for_pause()
            self._asked = True

    def _meet(self) -> None:
        """Here every batch of the earlier steps has been used, and none of a later one."""
        run, world = self._run, self._world
        (stopping,) = world.any(self._stop.is_set())
        self._show(run.log(self._stream, world, batches_by_rank=world.gather(self._batches)))
        run.validate_or_save(checkpoint=True)
        self._asked = False
        if stopping and run.steps < run.sampler.steps:
            raise KeyboardInterrupt

    def _show(self, line: dict[str, float | None]) -> None:
        self._progress.note = "loss none" if line["loss"] is None else f"loss {line['loss']:.3f}"
