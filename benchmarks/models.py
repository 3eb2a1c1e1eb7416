"""The teacher and the training step, on all cores.

A stock baseline runs in a fresh process, so that it gets none of logitcache's process-wide settings.
"""

import contextlib
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import fixed
import peers
import timm
import timm.task
import torch
from loading import Row, paths_in

import logitcache
from logitcache.runtime.devices import best_device
from logitcache.stages.save import write_targets
from logitcache.training import loop

TEACHER, STUDENT = "resnet50.a1_in1k", "mobilenetv3_small_100"
TEACHER_FLOPS = 2 * 4.089e9
SMALL_STUDENTS = ["lcnet_035", "lcnet_050", "mobilenetv3_small_050", "mobilenetv3_small_075"]
BATCH = 64
DEVICE = torch.device(best_device())


def fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def timed(step: Callable[[], Any]) -> float:
    started = time.perf_counter()
    step()
    if DEVICE.type != "cpu":
        getattr(torch, DEVICE.type).synchronize()
    return time.perf_counter() - started


def eager_rate() -> float:
    """The model alone: it is given its input ready."""
    model, images = (
        timm.create_model(TEACHER, pretrained=True).eval().to(DEVICE),
        torch.randn(BATCH, 3, 224, 224, device=DEVICE),
    )
    with torch.inference_mode():
        model(images[: 8 if DEVICE.type == "cpu" else BATCH])
        return BATCH / statistics.mean(timed(lambda: model(images)) for _ in range(2))


def matmul_rate() -> float:
    a = torch.randn(2048, 2048, device=DEVICE)
    return 2 * 2048**3 / min(timed(lambda: a @ a) for _ in range(12))


def save_rate(data: Path, backend: str) -> float:
    """Decoding, augmenting, the teacher and writing; without start-up."""
    seconds, fill = [], write_targets.fill

    def clocked(store: Any, loader: Any, teacher: Any, *rest: Any) -> Any:
        for count in range(1, 9) if backend == "compile" else (8,):
            teacher([torch.zeros(count, 224, 224, 3, dtype=torch.uint8).permute(0, 3, 1, 2)])
        started = time.perf_counter()
        tally = fill(store, loader, teacher, *rest)
        seconds.append(time.perf_counter() - started)
        return tally

    with tempfile.TemporaryDirectory() as cache, mock.patch.object(write_targets, "fill", clocked):
        config = fixed.SaveConfig(
            teacher=TEACHER, unlabelled=data, cache=cache, epochs=1, backend=backend, precision="fp32"
        )
        return logitcache.save(config).new_records / seconds[0]


def teacher(data: Path, work: Path) -> Iterator[Row]:
    eager, ours = fresh(eager_rate), fresh(save_rate, data, "eager")
    yield (
        "`save`, ResNet-50 at 224 px, fp32",
        f"{ours / eager:.1f}×",
        f"{ours:.1f} images/s against an eager NCHW loop's {eager:.1f}",
    )
    backend = "onnx" if DEVICE.type == "cpu" else "compile"
    best, peak = fresh(save_rate, data, backend), fresh(matmul_rate)
    detail = f"{best:.1f} images/s, or {best * TEACHER_FLOPS / 1e9:.0f} GFLOP/s against a matmul's {peak / 1e9:.0f}"
    yield f"`save` with `backend={backend}`", f"{best * TEACHER_FLOPS / peak:.0%}", detail


def live_rate(data: Path) -> float:
    student, model = (
        timm.create_model(STUDENT).to(DEVICE),
        timm.create_model(TEACHER, pretrained=True).eval().to(DEVICE),
    )
    task = timm.task.LogitDistillationTask(
        student, model, timm.loss.SoftTargetCrossEntropy(), device=DEVICE, verbose=False
    )
    optimizer, batches = (
        timm.optim.create_optimizer_v2(student, "adamw", 1e-3),
        peers.timm_stock(paths_in(data), 224, BATCH),
    )

    def step() -> None:
        optimizer.zero_grad()
        task(*(tensor.to(DEVICE) for tensor in next(batches)))["loss"].backward()
        optimizer.step()

    step()
    return BATCH / statistics.mean(timed(step) for _ in range(2))


@contextlib.contextmanager
def steps_of(stage: Callable[[Any], Any], config: Any) -> Iterator[Callable[[], None]]:
    """One step at a time of the run that the stage sets up, so that two runs can take turns."""

    class Ready(Exception):
        pass

    def hand_over(*parts: Any) -> None:
        raise Ready(*parts)

    try:
        with mock.patch.object(loop, "train", hand_over):
            stage(config)
    except Ready as ready:
        runs, stream, options, world = ready.args
    (run,) = runs.values()
    with contextlib.closing(stream.batches(run.sampler.windows(0, world), options)) as batches:
        yield lambda: run.step(next(batches))


def student(data: Path, work: Path) -> Iterator[Row]:
    cache = work / "student-cache"
    logitcache.save(fixed.SaveConfig(teacher=TEACHER, data=data, cache=cache, epochs=1))
    # Images are decoded for every view, as they must be when the data is large.
    shared = {"batch_size": BATCH, "epochs": 1000, "decoded_mb": 0}
    distill = fixed.DistillConfig(student=STUDENT, cache=cache, output=work / "distill", **shared)
    train = fixed.TrainConfig(model=STUDENT, data=data, output=work / "train", **shared)
    with steps_of(logitcache.distill, distill) as first, steps_of(logitcache.train, train) as second:
        times = [[timed(first), timed(second)] for _ in range(20)]
    distilling, training = (16 * BATCH / sum(column) for column in zip(*times[4:]))
    yield (
        "`distill` time over `train` time, MobileNetV3-S",
        f"{training / distilling:.2f}×",
        f"{distilling:.0f} images/s against {training:.0f}",
    )
    live = fresh(live_rate, data)
    yield (
        "`distill` against a live ResNet-50 in `timm.task`",
        f"{distilling / live:.1f}×",
        f"{distilling:.0f} images/s against {live:.1f}",
    )


def several(data: Path, work: Path) -> Iterator[Row]:
    """Whole calls, in turn: two students alone, all four together, the other two alone."""
    cache = work / "several-cache"
    teacher = logitcache.Teacher(timm.create_model("lcnet_035", num_classes=10), 224)
    logitcache.save(fixed.SaveConfig(teacher=teacher, unlabelled=data, cache=cache, epochs=4))

    def seconds(students: list[str], size: int, epochs: int = 48) -> float:
        settings = {"img_size": size, "batch_size": BATCH, "epochs": epochs, "val_every": epochs, "decoded_mb": 0}
        with tempfile.TemporaryDirectory() as output:
            config = fixed.DistillConfig(student=students, cache=cache, output=output, **settings)
            return timed(lambda: logitcache.distill(config))

    for size in (32, 48):
        seconds(SMALL_STUDENTS, size, 1)
        first, together = sum(seconds([name], size) for name in SMALL_STUDENTS[:2]), seconds(SMALL_STUDENTS, size)
        apart = first + sum(seconds([name], size) for name in SMALL_STUDENTS[2:])
        title = f"four small students at {size} px in one pass over JPEGs, against four passes"
        yield title, f"{apart / together:.1f}×", f"{together:.0f} s against {apart:.0f}"
