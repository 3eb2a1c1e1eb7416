"""Replays a function of tensors as a CUDA graph, once the graph has given the same result as the function."""

import math
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from logitcache import console
from logitcache.errors import ConfigError, LogitcacheError, first_line
from logitcache.runtime.memory import Reclaimable, Snapshot

WARM_UP = 3  # eager calls in a row with the same shapes: cuDNN picks its kernels, and the optimiser makes its state
PROOF_EVERY = 2000  # replays
TOLERANCE = 0.05  # of the change that a call makes. Some of cuDNN's kernels do not give the same sums twice.
SLOWER = 3, 0.5  # a replay may take this many times an eager call, and these seconds more, as the first one uploads
PIECE = 1 << 22  # values that are compared at once

Outputs = dict[str, Tensor]
Function = Callable[[Sequence[Tensor]], Outputs]
State = Callable[[], Mapping[str, Sequence[Tensor]]]


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(work: Callable[[], Outputs], device: torch.device) -> tuple[Callable[[], None], Outputs]:
    """Returns what replays the work, and the tensors that each replay fills. It may also do the work once."""
    main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            _rehearse(work)
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")  # NCCL's watchdog goes on in its own thread
            try:
                outputs = work()
            except BaseException:
                _abandon(graph, device)
                raise
            graph.capture_end()
    finally:
        main.wait_stream(side)
    return graph.replay, outputs


def _rehearse(work: Callable[[], Outputs]) -> None:
    """Raises if the work waits for the device. Finding that out in a capture would spoil the stream."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _abandon(graph: Any, device: torch.device) -> None:
    try:
        graph.capture_end()
    except RuntimeError:  # the generator still thinks that it is being captured, and would refuse to draw
        generator = torch.cuda.default_generators[device.index or 0]
        generator.graphsafe_set_state(generator.clone_state())


class Graphs:
    """Whether a command replays graphs. Its graphed functions share this, and all stop when one fails."""

    def __init__(self, setting: Literal["auto"] | bool, device: torch.device, what: str) -> None:
        """`what` names the work in messages."""
        if setting is True and not can_capture(device):
            raise ConfigError(f"graphs=true needs a CUDA device, and this is {device.type}. Use graphs=auto.")
        self.device = device
        self.enabled = bool(setting) and can_capture(device)
        self.required = setting is True
        self._what = what

    def rule_out(self, reason: str) -> None:
        """For a reason that the settings give, and so on every rank alike."""
        if self.enabled and self.required:
            raise ConfigError(f"graphs=true cannot be had: {reason}. Use graphs=auto.")
        if self.enabled:
            console.say(f"{self._what} is not replayed as a CUDA graph: {reason}.")
        self.enabled = False

    def give_up(self, reason: str) -> None:
        if self.required:
            raise LogitcacheError(f"graphs=true failed: {reason}. Use graphs=auto.")
        console.warn(f"{self._what} goes on without a CUDA graph: {reason}.", any_rank=True)
        self.enabled = False
        for user in [user for user in _captured if user.graphs is self]:
            user.forget()
            del _captured[user]


# The functions that hold a graph, oldest first. The runs of one command share the device's memory.
_captured = weakref.WeakKeyDictionary["Graphed", None]()


@dataclass(frozen=True)
class ImagesThenGraphs:
    """A graph keeps the memory of a whole pass to itself, so eager passes beside it need as much again."""

    images: Reclaimable

    @property
    def can_shrink(self) -> bool:
        return self.images.can_shrink or bool(_captured)

    def shrink(self) -> None:
        if self.images.can_shrink:
            self.images.shrink()
        else:
            list(_captured)[-1].graphs.give_up("the device has no memory for it")


@dataclass
class _Graph:
    key: Hashable
    inputs: list[Tensor]
    replay: Callable[[], None]
    outputs: Outputs
    replays: int = 0

    def __call__(self, inputs: Sequence[Tensor]) -> Outputs:
        if inputs:
            torch._foreach_copy_(self.inputs, list(inputs))
        self.replay()
        self.replays += 1
        return self.outputs


class Graphed:
    """One function, and the graph of its latest shapes. Other shapes, as of a last short batch, run eagerly."""

    def __init__(self, graphs: Graphs, reclaimable: Reclaimable) -> None:
        self.graphs = graphs
        self._reclaimable = reclaimable
        self._graph: _Graph | None = None
        self._last_key: Hashable = None
        self._streak = 0
        self._eager_seconds = math.inf

    def __call__(
        self, function: Function, inputs: Sequence[Tensor] = (), state: State = dict, mode: Hashable = None
    ) -> Outputs:
        """Outputs are valid until the next call.

        `state` gives every tensor that the function changes in place, in named groups. The function must have no other
        effect, since proving the graph runs it twice. `mode` stands for whatever else decides which operators run.
        """
        if not self.graphs.enabled:
            return function(inputs)
        try:
            return self._run(function, inputs, state, mode)
        except BaseException:
            self.forget()  # a call that stops half way may leave tensors, such as gradients, where no replay fills them
            raise

    def forget(self) -> None:
        self._graph = None

    def _run(self, function: Function, inputs: Sequence[Tensor], state: State, mode: Hashable) -> Outputs:
        key = (mode, *(tensor.shape for tensor in inputs))
        self._streak = self._streak + 1 if key == self._last_key else 0
        self._last_key = key
        if self._graph and self._graph.key == key:
            # The first proof is on the call after the capture, so that a value which was baked in shows.
            due = self._graph.replays % PROOF_EVERY == 0
            return self._prove(function, inputs, state) if due else self._graph(inputs)

        def record(_: object) -> None:
            fixed = [tensor.clone() for tensor in inputs]
            self._graph = _Graph(key, fixed, *capture(lambda: function(fixed), self.graphs.device))

        if self._streak == WARM_UP - 1:
            outputs, self._eager_seconds = _timed(lambda: function(inputs), self.graphs.device)
            return outputs
        if self._streak >= WARM_UP:
            self._graph, _captured[self] = None, None
            self._try(record, state)
        return function(inputs)

    def _prove(self, function: Function, inputs: Sequence[Tensor], state: State) -> Outputs:
        """Replays, undoes that, and runs the function. Its result is the one that stands."""
        starts: dict[str, list[Tensor]] = {}
        replayed: dict[str, list[Tensor]] = {}

        def replay(before: dict[str, Snapshot]) -> None:
            graph = self._graph
            assert graph
            outputs, seconds = _timed(lambda: graph(inputs), self.graphs.device)
            # Some drivers move what does not fit to the host's memory, and raise nothing.
            if (
                graph.replays == 1
                and seconds > SLOWER[0] * self._eager_seconds + SLOWER[1]
                and not self.graphs.required
            ):
                raise RuntimeError("a replay is slower than eager execution")
            after = {**state(), **{name: [tensor] for name, tensor in outputs.items()}}
            replayed.update({name: [each.detach().clone() for each in tensors] for name, tensors in after.items()})
            starts.update({name: snapshot.copies for name, snapshot in before.items()})

        self._try(replay, state)
        outputs = function(inputs)
        eager = {**state(), **{name: [tensor] for name, tensor in outputs.items()}}

        def compare(_: object) -> None:
            for name, tensors in replayed.items():
                if name not in starts and not tensors[0].is_floating_point():
                    continue  # such as the indices of a top k, which near-ties may swap
                if not _agree(tensors, eager[name], starts.get(name)):
                    raise RuntimeError(f"a replay gave other {name} than eager execution")

        self._try(compare, dict)
        return outputs

    def _try(self, work: Callable[[dict[str, Snapshot]], None], state: State) -> None:
        """Leaves the state and the generators as they were, and turns a failure into eager execution."""
        device = self.graphs.device
        before: dict[str, Snapshot] = {}
        failure, lacked_memory = None, False
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            try:
                before = {name: Snapshot(tensors) for name, tensors in state().items()}
                work(before)
            except Exception as error:  # a model's own code, torch and the driver each have their own
                failure, lacked_memory = first_line(error), isinstance(error, torch.OutOfMemoryError)
                self._graph = None
            finally:
                for snapshot in before.values():
                    snapshot.restore()
        if lacked_memory and self._reclaimable.can_shrink:
            self._reclaimable.shrink()  # and the next call tries again
        elif failure:
            self.graphs.give_up(failure)


def _timed(work: Callable[[], Outputs], device: torch.device) -> tuple[Outputs, float]:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    started, outputs = time.monotonic(), work()
    synchronize(device)
    return outputs, time.monotonic() - started


@torch.no_grad()
def _agree(replayed: Sequence[Tensor], eager: Sequence[Tensor], before: Sequence[Tensor] | None) -> bool:
    """Whether the two differ by little beside the change from `before`. What is not finite must be so in both."""
    sums = []
    for tensors in zip(replayed, eager, *([before] if before else [])):
        for pieces in zip(*(tensor.reshape(-1).split(PIECE) for tensor in tensors)):
            first, second, *start = (piece.double().nan_to_num(0, 0, 0) for piece in pieces)
            squares = [gap.square().sum() for gap in (first - second, second - start[0] if start else second)]
            sums.append(torch.stack([*squares, *((~piece.isfinite()).sum() for piece in pieces[:2])]))
    if not sums:
        return True
    difference, change, *not_finite = torch.stack(sums).sum(0).tolist()
    return bool(not_finite[0]) == bool(not_finite[1]) and difference**0.5 <= TOLERANCE * change**0.5 + 1e-6
