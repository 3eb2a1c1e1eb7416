"""Worker processes: how many, how they start, and how they end with their parent."""

import contextlib
import ctypes
import multiprocessing
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logitcache.errors import LogitcacheError

GROUPS, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
MAX_CPU_WORKERS = 16
MAX_ACCELERATOR_WORKERS = 32  # a worker decodes some 500 photos a second, and a GPU can take tens of thousands


@dataclass(frozen=True)
class WorkerOptions:
    workers: int = 0
    start_method: str | None = None
    pinned: bool = False
    frugal: bool = False  # take as few windows ahead as keeps the workers busy


def adopt_slurm() -> None:
    """Gives the tasks of an `srun` step the variables that torchrun would have set."""
    slurm = {name.removeprefix("SLURM_"): value for name, value in os.environ.items() if name.startswith("SLURM_")}
    if "RANK" in os.environ or int(slurm.get("STEP_NUM_TASKS", "1")) < 2:
        return
    # The first host of a list such as gpu[03-05,09],cpu7.
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", slurm["STEP_NODELIST"]).partition(",")[0]
    os.environ.update(RANK=slurm["PROCID"], WORLD_SIZE=slurm["STEP_NUM_TASKS"], LOCAL_RANK=slurm["LOCALID"])
    os.environ.setdefault("MASTER_ADDR", host)
    os.environ.setdefault(
        "MASTER_PORT", str(20_000 + (int(slurm["JOB_ID"]) * 16 + int(slurm.get("STEP_ID", "0"))) % 10_000)
    )
    os.environ.setdefault("LOCAL_WORLD_SIZE", re.split(r"\D", slurm.get("STEP_TASKS_PER_NODE", "1"))[0])


def local_ranks() -> int:
    return max(1, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def cores() -> int:
    """This process's share of the cores that affinity and a container's quota allow."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for quota, period in [
        *_group_limits("", "cpu.max"),
        *_group_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]:
        count = min(count, -(-quota // period))
    bound_by_srun = "SLURM_CPUS_PER_TASK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
    return max(1, min(count, int(os.environ["SLURM_CPUS_PER_TASK"])) if bound_by_srun else count // local_ranks())


def split_cores(cores: int, device_type: str, workers: int | None) -> tuple[int, int]:
    """(loader workers, torch threads)"""
    if device_type != "cpu":
        return min(max(cores - 1, 1), MAX_ACCELERATOR_WORKERS) if workers is None else workers, min(cores, 4)
    # On a CPU the model costs far more than the views. A worker pays only where it need not take a large share.
    workers = min(cores // 8, MAX_CPU_WORKERS) if workers is None else workers
    return workers, cores if cores < 8 else max(cores - workers, cores // 2)


def spare_memory() -> int:
    """This process's share of the free memory, within a container's or a job's limit."""
    import psutil

    limits = [*_group_limits("", "memory.max"), *_group_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().available, *(limit for (limit,) in limits)]) // local_ranks()


def _group_limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for the process's control group and each above it that sets a limit.

    Version 1 has a tree for each controller. Version 2 has one, with no name.
    """
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    paths = [GROUPS / controller / folder.relative_to("/") / name for name in names]
                    if min(numbers := [int(word) for path in paths for word in path.read_text().split()]) > 0:
                        yield numbers


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks to the kernel: each step would fault them in again, page by page."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
            mallopt(-4, 0)  # M_MMAP_MAX


def _start_worker(setup: Callable[..., None] | None, arguments: tuple[Any, ...]) -> None:
    # Terminals and schedulers signal the whole group, and the parent decides what happens next.
    for name in ("SIGINT", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_obey_parent_alone, daemon=True).start()
    threading.Thread(target=_follow_parent, daemon=True).start()
    keep_freed_memory()
    if setup:
        setup(*arguments)


def _obey_parent_alone() -> None:
    """SIGTERM cannot just be ignored: a pool that has lost one worker ends the others with it."""
    parent = multiprocessing.parent_process()
    while parent and signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
        pass
    os._exit(1)


def _follow_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@contextlib.contextmanager
def pool(
    workers: int, start_method: str | None, setup: Callable[..., None] | None = None, arguments: tuple[Any, ...] = ()
) -> Iterator[ProcessPoolExecutor]:
    context = multiprocessing.get_context(start_method)
    executor = ProcessPoolExecutor(workers, context, _start_worker, (setup, arguments))
    try:
        yield executor
    except BrokenProcessPool as error:
        script = context.get_start_method() != "fork" and getattr(sys.modules["__main__"], "__file__", None)
        guard = f" Each worker imports {script}, so its work must stand under `if __name__ == '__main__':`."
        raise LogitcacheError(
            f"A worker process died.{guard if script else ''} If memory ran out, use fewer workers (-j). "
            "Finished work is kept: run the same command again."
        ) from error
    finally:
        executor.shutdown(cancel_futures=True)
