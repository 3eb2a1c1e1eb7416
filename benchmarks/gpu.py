"""The stages on a GPU, each against the bare work that the device cannot avoid. Only speed is read here.

The data is distinct copies of the photos, and the teacher has random weights.
"""

import itertools
import json
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import fixed
import numpy as np
import timm
import torch
from host import distinct_copies
from loading import Row, paths_in
from models import DEVICE, timed
from timm.data import ImageDataset, Mixup, create_loader
from timm.models._hub import save_for_hf

import logitcache
from logitcache.cache.writer import ShardWriter
from logitcache.runtime import processes

IMAGES, BATCH, SIZE, EPOCHS = 12_800, 256, 224, 8
TEACHER, STUDENTS = "resnet50", {"ResNet-18": "resnet18", "MobileNetV3-S": "mobilenetv3_small_100"}
NARROW = {"channels": [32, 64, 96, 128], "stem_width": 16, "output_stride": 16}
STEPS = 40
INSIST = {"render": "device", "graphs": True}  # a fall-back would go unnoticed in a table


def rate(step: Callable[[], Any], views: int) -> float:
    timed(lambda: [step() for _ in range(5)])
    return views * STEPS / timed(lambda: [step() for _ in range(STEPS)])


def graphed(step: Callable[[], Any]) -> Callable[[], Any]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def placed(name: str, **arguments: Any) -> Any:
    return timm.create_model(name, **arguments).to(DEVICE, memory_format=torch.channels_last)


def noise(batch: int, size: int) -> torch.Tensor:
    return torch.randn(batch, 3, size, size, device=DEVICE).contiguous(memory_format=torch.channels_last)


def bare_step(name: str, size: int, batch: int, **arguments: Any) -> float:
    """Views per second of a graphed training step on one constant batch."""
    model, images = placed(name, **arguments), noise(batch, size)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=True)
    target = torch.randn(batch, model.num_classes, device=DEVICE).softmax(1)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images).float(), target)
        loss.backward()
        optimizer.step()

    return rate(graphed(step), batch)


def distill_rate(work: Path, **settings: Any) -> float:
    """The median of the log's rates over the second half of a run."""
    shutil.rmtree(work / "run", ignore_errors=True)
    settings |= {"epochs": EPOCHS, "val_every": 999, "log_every": 25, **INSIST}
    logitcache.distill(fixed.DistillConfig(output=work / "run", **settings))
    lines = [json.loads(line) for line in (work / "run/log.jsonl").read_text().splitlines()]
    rates = [line["images_per_s"] for line in lines if line["event"] == "train"]
    return statistics.median(rates[len(rates) // 2 :])


def save_rate(**settings: Any) -> float:
    """Over the second half of the batches, when start-up and the first decodes are over."""
    marks, add = [], ShardWriter.add

    def clocked(writer: ShardWriter, rows: np.ndarray, columns: Any) -> None:
        add(writer, rows, columns)
        marks.append((time.perf_counter(), len(rows)))

    with mock.patch.object(ShardWriter, "add", clocked):
        logitcache.save(fixed.SaveConfig(epochs=EPOCHS, block_epochs=EPOCHS, trust_teacher=True, **INSIST, **settings))
    late = marks[len(marks) // 2 :]
    return sum(count for _, count in late[1:]) / (late[-1][0] - late[0][0])


def timm_live_rate(data: Path) -> float:
    loader = create_loader(
        ImageDataset(str(data)), (3, SIZE, SIZE), BATCH, is_training=True, auto_augment="rand-m9-mstd0.5-inc1",
        re_prob=0.25, re_mode="pixel", num_workers=max(1, processes.cores() - 1), device=DEVICE,
    )  # fmt: skip
    student, teacher, mix = placed(STUDENTS["ResNet-18"]), placed(TEACHER).eval(), Mixup(0.8, 1.0)
    optimizer = torch.optim.AdamW(student.parameters(), fused=True)

    def step() -> None:
        images = mix(*next(batches))[0].contiguous(memory_format=torch.channels_last)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            with torch.no_grad():
                target = teacher(images).softmax(1)
            loss = torch.nn.functional.cross_entropy(student(images), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for _ in range(STEPS):  # past the batches that the workers have ready
        step()
    return rate(step, BATCH)


def against(title: str, ours: float, bare: float, note: str = "") -> Row:
    return title, f"{ours / bare:.0%}", f"{ours:,.0f} views/s against {bare:,.0f}{note}"


def gpu_photos(data: Path, work: Path) -> Iterator[Row]:
    torch.backends.cudnn.benchmark = True
    images, cache = distinct_copies(data, work / "many", IMAGES), work / "gpu-cache"
    save_for_hf(timm.create_model(TEACHER), work / "teacher", safe_serialization=True)
    saving = save_rate(teacher=work / "teacher", unlabelled=images, cache=cache, batch_size=BATCH, img_size=SIZE)
    teacher, inputs = placed(TEACHER).eval().bfloat16(), noise(BATCH, SIZE).bfloat16()
    with torch.no_grad():
        yield against("`save`, ResNet-50, against bare bf16 inference", saving, rate(lambda: teacher(inputs), BATCH))
    decoded = {}
    for title, name in STUDENTS.items():
        bare, run = bare_step(name, SIZE, BATCH), {"student": name, "cache": cache, "batch_size": BATCH}
        decoded[title] = distill_rate(work, **run)
        yield against(f"`distill`, {title}, resident images, against its bare graphed step", decoded[title], bare)
        yield against("The same from decoded images in host memory", distill_rate(work, resident_mb=0, **run), bare)
        rates = {count: distill_rate(work, decoded_mb=0, views_per_decode=count, **run) for count in (4, 8)}
        best = max(rates, key=rates.__getitem__)
        yield against("The same from JPEGs", rates[best], bare, f", at views_per_decode={best}")
    ours, theirs = decoded["ResNet-18"], timm_live_rate(images)
    title = "`distill`, ResNet-18, against timm's loader with a live ResNet-50"
    yield title, f"{ours / theirs:.1f}×", f"{ours:,.0f} views/s against {theirs:,.0f}"


def gpu_small(data: Path, work: Path) -> Iterator[Row]:
    images, cache = distinct_copies(data, work / "many-small", 4 * IMAGES), work / "gpu-small-cache"
    teacher = logitcache.Teacher(timm.create_model("resnet10t", num_classes=10, **NARROW), 32)
    save_rate(teacher=teacher, unlabelled=images, cache=cache)
    ours = distill_rate(work, student="resnet10t", model_kwargs=NARROW, img_size=32, cache=cache, batch_size=2 * BATCH)
    bare = bare_step("resnet10t", 32, 2 * BATCH, num_classes=10, **NARROW)
    yield against("`distill`, narrow `resnet10t` at 32 px, against its bare graphed step", ours, bare)


def nvjpeg(data: Path, work: Path) -> Iterator[Row]:
    """logitcache does not decode on the GPU. This tells whether that would pay; it needs torchcodec."""
    try:
        from torchcodec.decoders import decode_jpeg
    except ImportError:
        yield "nvJPEG", "not measured", "torchcodec is not installed"
        return
    files = [np.fromfile(path, np.uint8) for path in paths_in(data)]
    files = [file for file in files if file[:2].tobytes() == b"\xff\xd8"]
    coded, flags = [torch.from_numpy(file) for file in files], cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    on_gpu = rate(lambda: decode_jpeg(coded, device="cuda"), len(files))
    on_cores = processes.cores() * len(files) / timed(lambda: [cv2.imdecode(file, flags) for file in files])
    gaps = [
        np.abs(image.permute(1, 2, 0).cpu().numpy().astype(int) - cv2.imdecode(file, flags)).mean()
        for image, file in zip(decode_jpeg(coded, device="cuda"), files)
    ]
    detail = f"{on_gpu:,.0f} photos/s against {on_cores:,.0f}; pixels differ by {np.mean(gaps):.2f} levels"
    yield "nvJPEG against OpenCV's one-core rate times the cores", f"{on_gpu / on_cores:.1f}×", detail
