"""Times several models at batch 1, in turns, so that a change in the machine's load hits them all alike."""

import platform
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from logitcache import console

BUSY = 0.8  # a thread that runs for less of the time than this is waiting for other jobs
WARM_UP = 5  # calls
ROUNDS = 20  # at least
TURN_SECONDS = 0.02  # a model's turn has at least one timed call, and more until this has passed


@dataclass(frozen=True)
class Latency:
    """In milliseconds."""

    median: float
    quartiles: tuple[float, float]
    calls: int


def on_this_machine(calls: Sequence[Callable[[], object]], seconds: float, threads: int) -> tuple[list[Latency], str]:
    """Returns the latencies and their clock: `wall`, or `cpu` where other jobs kept the one thread waiting."""
    wall, cpu = time.perf_counter(), time.process_time()
    found = measure(calls, seconds)
    if time.process_time() - cpu >= BUSY * (time.perf_counter() - wall):
        return found, "wall"
    if threads > 1 or sys.platform == "win32":  # whose CPU clock ticks only every 16 ms
        console.warn("Other jobs are using this machine's cores, so these latencies are too high.")
        return found, "wall"
    return measure(calls, seconds, time.process_time), "cpu"


def measure(
    calls: Sequence[Callable[[], object]], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> list[Latency]:
    """Takes about `seconds` for each."""
    for call in calls:
        for _ in range(WARM_UP):
            call()
    times: list[list[float]] = [[] for _ in calls]
    rounds, end = 0, clock() + seconds * len(calls)
    while rounds < ROUNDS or clock() < end:
        for call, own in zip(calls, times):
            call()  # not timed: the last model has pushed this one out of the processor's caches
            own += _turn(call, min(TURN_SECONDS, seconds / ROUNDS), clock)
        rounds += 1
    spreads = [np.percentile(1000 * np.array(own), [25, 50, 75]).tolist() for own in times]
    return [Latency(median, (low, high), len(own)) for (low, median, high), own in zip(spreads, times)]


def _turn(call: Callable[[], object], seconds: float, clock: Callable[[], float]) -> list[float]:
    marks = [clock()]
    while len(marks) == 1 or marks[-1] - marks[0] < seconds:
        call()
        marks.append(clock())
    return np.diff(marks).tolist()


def processor() -> str:
    linux = Path("/proc/cpuinfo")
    name = re.search(r"^model name\s*:\s*(.+)", linux.read_text(), re.MULTILINE) if linux.exists() else None
    return name[1] if name else platform.processor() or platform.machine()
