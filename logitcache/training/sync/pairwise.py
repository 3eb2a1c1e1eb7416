"""Asynchronous pairwise averaging (AD-PSGD; Lian et al., 2018): ranks step at their own pace, and threads gossip.

A thread exchanges a copy of the weights with one peer, and both note half of the difference. Each adds that to its
weights after its next step. So the sum over the ranks is kept, and steps made in the meantime count in full.
Only odd ranks start an exchange, and only with even ones, which answer at once: nobody can wait in a circle.
"""

import contextlib
import datetime
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from logitcache.runtime import ranks
from logitcache.runtime.ranks import World
from logitcache.training.sync import allreduce

_UNUSED_TAG = 1


def partners(rank: int, size: int) -> list[int]:
    """An odd rank's are the even ones at the offsets -1, 1, 3, 7, ..., and an even rank's are those that have it."""
    if rank % 2 == 0:
        return [odd for odd in range(1, size, 2) if rank in partners(odd, size)]
    evens = range(0, size, 2)
    hops = [0, *(1 << power for power in range((len(evens) - 1).bit_length()))]
    return [evens[(rank // 2 + hop) % len(evens)] for hop in hops]


class PairwiseGossip:
    """The threads touch only copies in host memory, so they cannot disturb a step, or the capture of its graph."""

    def __init__(self, module: nn.Module, world: World) -> None:
        self.module = module
        self._world = world
        self._parameters = list(module.parameters())
        self._group: Any = None
        self._state = threading.Condition()  # guards what follows
        self._weights = torch.zeros(0)  # as of the last step
        self._owed: Tensor | None = None  # what the exchanges since then add to them
        self._due = False  # an odd rank has stepped since its last exchange began
        self._exchanging = False
        self._closing = False
        self._failure: Exception | None = None
        allreduce.average(self._parameters, world)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """All ranks enter it together, and leave it after they have equalized their weights."""
        self._group = dist.new_group(backend="gloo", timeout=ranks.PATIENCE)
        self._absorb()
        peers = partners(self._world.rank, self._world.size)
        jobs = [(self._ask, peers)] if self._world.rank % 2 else [(self._answer, peer) for peer in peers]
        threads = [threading.Thread(target=self._guarded, args=job, daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            with self._state:
                self._closing = True
                self._state.notify_all()
            self._hang_up(peers)
            for thread in threads:
                thread.join()
            dist.destroy_process_group(self._group)

    def accumulating(self) -> Any:
        return contextlib.nullcontext()

    def after_backward(self) -> None:
        pass

    def after_step(self, step: int) -> None:
        with self._state:
            self._raise_failure()
            self._absorb()
            self._due = True
            self._state.notify_all()

    def equalize(self, others: Sequence[nn.Module]) -> None:
        with self._state:
            self._due = False
            self._state.wait_for(lambda: not self._exchanging or self._failure)
            self._raise_failure()
        self._world.wait()  # no odd rank is exchanging now, and so no even one
        self._absorb()
        states = [tensor for other in others for tensor in other.state_dict().values()]
        allreduce.average([*self._parameters, *self.module.buffers(), *states], self._world)
        self._absorb()
        self._world.wait()  # or a partner could be answered with the weights from before

    def _absorb(self) -> None:
        """Adds what is owed to the weights, and copies them for the threads."""
        with self._state:
            weights = allreduce.flatten(self._parameters).float()
            if self._owed is not None:
                weights += self._owed.to(weights.device)
                allreduce.unflatten(weights, self._parameters)
            self._weights = weights.cpu()
            self._owed = None

    def _current(self) -> Tensor:
        return self._weights if self._owed is None else self._weights + self._owed

    def _meet_halfway(self, own: Tensor, theirs: Tensor) -> None:
        move = (theirs - own).div_(2)
        self._owed = move if self._owed is None else move.add_(self._owed)

    def _ask(self, peers: list[int]) -> None:
        """An odd rank's thread. It starts at most one exchange for each step."""
        theirs = torch.empty_like(self._weights)
        for peer in itertools.cycle(peers):
            with self._state:
                self._state.wait_for(lambda: self._due or self._closing)
                if self._closing:
                    return
                self._due = False
                self._exchanging = True
                own = self._current()
            dist.send(own, peer, self._group)
            dist.recv(theirs, peer, self._group)
            with self._state:
                self._meet_halfway(own, theirs)
                self._exchanging = False
                self._state.notify_all()

    def _answer(self, peer: int) -> None:
        """An even rank has one such thread for each partner, so it notices at once when any of them dies."""
        theirs = torch.empty_like(self._weights)
        while True:
            dist.recv(theirs, peer, self._group)
            with self._state:
                own = self._current()
                self._meet_halfway(own, theirs)
            dist.send(own, peer, self._group)

    def _guarded(self, work: Callable[[Any], None], peers: Any) -> None:
        try:
            work(peers)
        except Exception as error:  # the main thread raises it
            with self._state:
                self._failure = error
                self._state.notify_all()

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _hang_up(self, peers: list[int]) -> None:
        """Ends every wait in the group. gloo cannot cancel one, but closes all connections when one times out."""
        for peer in peers:
            with contextlib.suppress(RuntimeError):
                self._group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))
