"""A `distill` step on one core of the CPU, beside a plain channels-last timm loop. Times are CPU seconds.

Both are given their batch ready, and take turns. The plain loop runs twice: in a fresh process, as its author would run
it, and in this one, where it profits from the way in which logitcache has the allocator keep freed memory.
"""

import contextlib
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import timm
import torch
from loading import Row
from models import steps_of

import logitcache
from logitcache.training.run import Run

STUDENTS = {
    "MobileNetV3-S": ("mobilenetv3_small_100.lamb_in1k", 160),
    "MobileNetV3-L": ("mobilenetv3_large_100.ra_in1k", 128),
}
BATCH, CLASSES = 32, 10
WARM_UP, ROUNDS = 4, 9

_plain_step: Callable[[], None]


def cpu_seconds(work: Callable[..., Any], *arguments: Any) -> float:
    started = time.process_time()
    work(*arguments)
    return time.process_time() - started


def start_plain(name: str, size: int, frozen: bool) -> None:
    global _plain_step
    torch.set_num_threads(1)
    model = timm.create_model(name, pretrained=True, num_classes=CLASSES).to(memory_format=torch.channels_last)
    for layer in model.modules():
        if frozen and isinstance(layer, torch.nn.BatchNorm2d):
            layer.eval()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    images = torch.randn(BATCH, 3, size, size).to(memory_format=torch.channels_last)
    targets = torch.randn(BATCH, CLASSES).softmax(1)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), targets).backward()
        optimizer.step()

    _plain_step = step


def plain_seconds() -> float:
    return cpu_seconds(_plain_step)


@contextlib.contextmanager
def distill_seconds(config: logitcache.DistillConfig) -> Iterator[Callable[[], float]]:
    """Takes the next step of the run, and gives its time without the loader's."""
    seconds, step = [], Run.step

    def clocked(*arguments: Any) -> None:
        seconds.append(cpu_seconds(step, *arguments))

    with steps_of(logitcache.distill, config) as advance, mock.patch.object(Run, "step", clocked):
        yield lambda: advance() or seconds.pop()


def take_turns(config: logitcache.DistillConfig, *plain: Any) -> list[tuple[float, float, float]]:
    """Each round's seconds: ours, the plain loop's in a fresh process, and the plain loop's in this one."""
    start_plain(*plain)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, start_plain, plain) as fresh, distill_seconds(config) as ours:
        rounds = [(ours(), fresh.submit(plain_seconds).result(), plain_seconds()) for _ in range(WARM_UP + ROUNDS)]
    return rounds[WARM_UP:]


def steps(data: Path, work: Path) -> Iterator[Row]:
    cache, runtime = work / "steps-cache", {"device": "cpu", "threads": 1, "workers": 0, "precision": "fp32"}
    teacher = logitcache.Teacher(timm.create_model("lcnet_035", num_classes=CLASSES), 160)
    logitcache.save(logitcache.SaveConfig(teacher=teacher, unlabelled=data, cache=cache, epochs=1, **runtime))
    shared = {"cache": cache, "batch_size": BATCH, "epochs": 100, "fit_head": False, "val_fraction": 0, **runtime}
    threads = torch.get_num_threads()
    for frozen, (title, (name, size)) in itertools.product((False, True), STUDENTS.items()):
        output = work / f"steps-{name}-{frozen}"
        config = logitcache.DistillConfig(student=name, img_size=size, freeze_bn=frozen, output=output, **shared)
        rounds = take_turns(config, name, size, frozen)
        apart, here = (statistics.median(times[other] / times[0] for times in rounds) for other in (1, 2))
        rates = [BATCH / statistics.median(column) for column in zip(*rounds)]
        yield (
            f"a `distill` step, {title} at {size} px{', BatchNorm frozen' * frozen}, against a plain timm loop",
            f"{apart:.2f}×",
            f"{rates[0]:.0f} views/s against {rates[1]:.0f}; {here:.2f}× the {rates[2]:.0f} of that loop "
            "with our allocator settings",
        )
    torch.set_num_threads(threads)
