"""`save` by default against the plain ways to run a teacher in fp32. All are in CPU time, on one thread."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from host import distinct_copies
from loading import Row
from models import fresh

import logitcache
from logitcache.cache.manifest import Manifest
from logitcache.models import loading
from logitcache.models.formats import onnx, runtimes
from logitcache.stages.save import write_targets

TEACHERS = {
    "SigLIP2": ("hf-hub:google/siglip2-base-patch16-224", 160),
    "DINOv2-S": ("hf-hub:facebook/dinov2-small", 224),
    "ResNet-50": ("resnet50.a1_in1k", 224),
}
PHOTOS, BATCH = 96, 8


def plain_rates(name: str, size: int) -> dict[str, float]:
    """The network alone: it is given its input ready."""
    torch.set_num_threads(1)
    network = loading.resized(loading.load(name), (size, size)).network().eval()
    images = torch.randint(256, (BATCH, 3, size, size), dtype=torch.uint8)
    session = runtimes.onnx_session(onnx.convert(network, (size, size)), 1)
    ways: dict[str, Callable[[Any], Any]] = {
        "eager": network,
        "`torch.compile`": torch.compile(network, options={"freezing": True}),
        "ONNX Runtime": lambda images: session.run(None, {onnx.INPUT: images.numpy()}),
    }
    seconds = {}
    with torch.no_grad():
        for title, way in ways.items():
            way(images)
            started = time.process_time()
            for _ in range(2):
                way(images)
            seconds[title] = time.process_time() - started
    return {title: 2 * BATCH / each for title, each in seconds.items()}


def save_rate(name: str, size: int, photos: Path) -> tuple[float, str]:
    """Decoding, the teacher and writing; without start-up. Also the arithmetic that it chose."""
    seconds, fill = [], write_targets.fill

    def clocked(*arguments: Any) -> Any:
        started, tally = time.process_time(), fill(*arguments)
        seconds.append(time.process_time() - started)
        return tally

    stores = {"topk": 0, "embeddings": "fp16"} if name.startswith("hf-hub:") else {}
    with tempfile.TemporaryDirectory() as cache, mock.patch.object(write_targets, "fill", clocked):
        given = {"teacher": name, "img_size": size, "unlabelled": photos, "cache": cache, "device": "cpu", **stores}
        views = logitcache.save(logitcache.SaveConfig(**given, threads=1)).new_records
        return views / seconds[0], Manifest.read(Path(cache)).precision


def teachers(data: Path, work: Path) -> Iterator[Row]:
    photos = distinct_copies(data, work / "for-teachers", PHOTOS)
    for title, (name, size) in TEACHERS.items():
        theirs, (ours, precision) = fresh(plain_rates, name, size), fresh(save_rate, name, size, photos)
        others = ", ".join(f"{way} {rate:.1f}" for way, rate in theirs.items())
        ratios = f"{ours / theirs['eager']:.2f}×; {ours / max(theirs.values()):.2f}×"
        yield (
            f"`save`, {title} at {size} px, against eager; against the best",
            ratios,
            f"{ours:.1f} views/s in {precision}; {others}",
        )
