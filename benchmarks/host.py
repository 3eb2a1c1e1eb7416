"""What the host does for a step when the device does the rest. It needs no GPU.

Kernels are not launched, a graph's replay does nothing, and neither is compared with the reference.
"""

import contextlib
import itertools
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from loading import Row, paths_in, sampler_on
from models import steps_of
from torch.utils._python_dispatch import TorchDispatchMode

import logitcache
from logitcache.config.runtime import LoaderConfig
from logitcache.replay.stream import ViewStream
from logitcache.runtime import graphs
from logitcache.runtime.processes import WorkerOptions
from logitcache.runtime.ranks import World

BATCH = 256


@contextlib.contextmanager
def idle_device() -> Iterator[None]:
    from logitcache.replay.device import launch, proof

    class NoKernels:
        def __getattr__(self, name: str) -> Any:
            return defaultdict(lambda: lambda *_, **__: None)

    stand_ins = [
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),
        mock.patch.object(launch, "kernels", NoKernels()),
        mock.patch.multiple(proof, prove_operations=lambda *_: None, prove_batch=lambda *_: None),
        mock.patch.multiple(graphs, can_capture=lambda _: True, capture=lambda work, _: (lambda: None, work())),
        mock.patch.object(graphs, "TOLERANCE", 1e30),
    ]
    with contextlib.ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(stand_in)
        yield


def distinct_copies(data: Path, folder: Path, count: int) -> Path:
    """Copies of the photos with some bytes appended, so that each is an image of its own."""
    if not folder.exists():
        folder.mkdir()
        for number, path in zip(range(count), itertools.cycle(paths_in(data))):
            (folder / f"{number}.jpg").write_bytes(path.read_bytes() + number.to_bytes(4, "little"))
    return folder


def views_per_second(data: Path, work: Path) -> float:
    """Order, plan, job tables, labels and records, for resident images."""
    sampler = sampler_on(data, 224, work, 1, BATCH)
    config = LoaderConfig(render="device", resident_mb=1e6)
    with idle_device():
        stream = ViewStream(sampler.data.loader, torch.device("cpu"), config, repeats=True)
        batches = stream.batches(sampler.windows(0, World()), WorkerOptions())
        for _ in range(sampler.epoch_steps + 8):
            next(batches)
        rates = []
        for _ in range(7):
            started = time.process_time()
            views = sum(map(len, itertools.islice(batches, 400)))
            rates.append(views / (time.process_time() - started))
    return statistics.median(rates)


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return operator(*args, **(kwargs or {}))


def operators_per_step(cache: Path, output: Path, window_bytes: int, **settings: Any) -> float:
    """Dispatched outside the graphs, by the loader and the step together, over whole windows."""
    config = logitcache.DistillConfig(
        cache=cache, output=output, render="device", graphs=True, device="cpu", epochs=1000, **settings
    )
    merged = mock.patch("logitcache.replay.stream.MERGED_BYTES", window_bytes)
    with idle_device(), merged, steps_of(logitcache.distill, config) as step:
        for _ in range(16):  # the images become resident, and the graphs are captured
            step()
        with _Counter() as counter:
            for _ in range(32):
                step()
    return counter.count / 32


def host(data: Path, work: Path) -> Iterator[Row]:
    rate = views_per_second(distinct_copies(data, work / "copies", 2048), work)
    yield "Host work for resident images, one core, batch 256", f"{rate:,.0f} views/s", "launches left out"
    sampler_on(data, 224, work, 1, BATCH)
    # The count does not depend on the sizes. Windows are not merged, as they are not at 224 px and batch 256.
    settings = {"student": "mobilenetv3_small_100", "batch_size": 32, "img_size": 32, "model_ema_decay": 0.999}
    count = operators_per_step(work / f"loader-{data.name}", work / "counted", 1, **settings)
    yield "Operators dispatched outside the captured part of a step", f"{count:.1f}", "MobileNetV3-S, loader included"
