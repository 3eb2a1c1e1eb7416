"""Hands out a run's work through one shared counter, so that each piece is taken once, by whichever rank is ready.

The steps are cut into stretches: the loader's windows, cut again where the ranks must meet. A ticket is one rank's
usual share of the batches of one stretch. Tickets are numbered stretch by stretch, and each rank works through its own
in order. So once every rank has come to a ticket of some stretch or a later one, all earlier stretches are done.
"""

import collections
import datetime
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from logitcache.replay import order
from logitcache.replay.plan import Window
from logitcache.runtime.ranks import World
from logitcache.training.batches.sampler import BatchSampler

_PAUSE = 1 << 40  # the counter holds the tickets taken below this, and the pauses asked for above it
_ANSWER_WITHIN = datetime.timedelta(minutes=5)  # a rank that has asked for a pause names its step at once, or is dead


class Turn(NamedTuple):
    step: int
    share: int  # which part of the step's batch


class Claims:
    def __init__(self, sampler: BatchSampler, first_step: int, meetings: Iterable[int], world: World) -> None:
        """`meetings` are the steps before which all ranks stop together, in any case."""
        self.meetings = {step for step in meetings if step > first_step}
        """Those that lie ahead. A rank learns of a pause before it gets any ticket that comes after it."""
        self.turns = collections.deque[Turn]()
        """One for each batch that `windows` has given, until it is taken from here."""
        self._sampler = sampler
        self._world = world
        self._store: dist.Store = world.fresh_store()
        self._pauses = 0  # that this rank knows of
        bounds = np.union1d(np.arange(0, sampler.steps, sampler.window_steps), [first_step, *self.meetings])
        self._bounds = np.union1d(bounds[bounds >= first_step], [sampler.steps])

    def windows(self) -> Iterator[Window]:
        """This rank's tickets, each taken when the loader asks for it. The first stretch is shared out evenly."""
        size, first = self._world.size, int(self._bounds[0])
        batches = (batch for window in self._sampler.windows(first, World()) for batch in window.batches)
        stretches = enumerate([next(batches) for _ in range(length)] for length in np.diff(self._bounds))
        at_hand, whole = next(stretches)
        ticket = self._world.rank
        while (stretch := ticket // size) < len(self._bounds) - 1:
            while at_hand < stretch:
                at_hand, whole = next(stretches)
            start, share = int(self._bounds[stretch]), ticket % size
            self.turns.extend(Turn(start + n, share) for n in range(len(whole)))
            mine = order.share(self._sampler.batch_size, share, size)
            yield Window([batch[mine] for batch in whole], self._sampler.specs_at(start))
            ticket = self._take()

    def ask_for_pause(self) -> None:
        """Adds a meeting before the first stretch that nobody has begun. Each rank hears of it with its next ticket."""
        pauses, taken = divmod(self._store.add("counter", _PAUSE), _PAUSE)
        untouched = 1 + -(-taken // self._world.size)
        self._store.set(f"pause/{pauses}", str(self._bounds[min(untouched, len(self._bounds) - 1)]))

    def _take(self) -> int:
        pauses, taken = divmod(self._store.add("counter", 1), _PAUSE)
        while self._pauses < pauses:
            self._pauses += 1
            self._store.wait([key := f"pause/{self._pauses}"], _ANSWER_WITHIN)
            self.meetings.add(int(self._store.get(key)))
        return self._world.size + taken - 1
