"""Records: how true their targets are, and what they cost in disk, reading time and memory."""

import time
from collections.abc import Iterator
from pathlib import Path

import fixed
import numpy as np
import psutil
import torch
from loading import Row

import logitcache
from logitcache.cache import segments
from logitcache.cache.local import Local
from logitcache.cache.manifest import Manifest
from logitcache.cache.store import Store
from logitcache.cache.writer import ShardWriter
from logitcache.data.samples import Keys, Samples
from logitcache.models import loading
from logitcache.models.model import Normalize
from logitcache.models.teachers import ensemble
from logitcache.replay import open_cache
from logitcache.replay.pairing import Views
from logitcache.targets import Targets
from logitcache.targets.kind import TargetSpec, TeacherOutput
from logitcache.targets.topk_softmax import TopKSoftmax, soften

IMAGENET = 1_281_167


def cheap_cache(data: Path, work: Path) -> Store:
    """One epoch of views of the images, from a teacher that costs nothing."""
    teacher = logitcache.Teacher(torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten()))
    logitcache.save(fixed.SaveConfig(teacher=teacher, unlabelled=data, cache=work / "views", epochs=1))
    return Store(work / "views")


def real_outputs(data: Path, work: Path) -> tuple[torch.Tensor, np.ndarray | None, Store]:
    """ResNet-50's log-probabilities on one epoch of views, its head, and a cache of those images."""
    real = cheap_cache(data, work)
    model = loading.load("resnet50.a1_in1k")
    if not (work / "outputs.pt").exists():
        network = torch.nn.Sequential(Normalize(model.mean, model.std), model.module).eval()
        with torch.no_grad():
            batches = logitcache.Cache(work / "views").loader(0, 4)
            torch.save(torch.cat([network(batch.images) for batch in batches]).log_softmax(1), work / "outputs.pt")
    return torch.load(work / "outputs.pt"), ensemble.linear_head(model, None, 1000), real


def synthetic(folder: Path, real: Store, log_probs: torch.Tensor, count: int, topk: int, classes: int = 1000) -> Store:
    """A cache of `count` samples that all point at the real images.

    Each record is a real one with its classes shifted at random and its probabilities jittered, so nothing repeats.
    """
    source, generator = real.segments[0].samples, np.random.default_rng(0)
    repeats = -(-count // len(source))
    ends = (source.keys.ends + np.arange(repeats)[:, None] * len(source.keys.text)).reshape(-1)[:count]
    samples = Samples(
        np.tile(source.rows, repeats)[:count], Keys(np.tile(source.keys.text, repeats)[: ends[-1]], ends), []
    )
    targets = Targets(TargetSpec(topk, classes))
    fields = dict(real.manifest) | {"samples": segments.chain("", samples), "topk": topk, "head": None}
    fields |= {"classes": list(map(str, range(classes))), "columns": targets.columns()}
    del fields["chunk_rows"], fields["shard_rows"]
    segments.write(folder, 0, "", samples, {})
    Manifest.new(**fields).write(folder)
    data = Local.read(real.folder).unlabelled
    Local(unlabelled=data, roots=data).write(folder)  # as `save` leaves a cache too large to list at each opening
    store, records = (
        Store(folder),
        {name: values.numpy() for name, values in targets.encode(TeacherOutput(log_probs)).items()},
    )
    for cell in store.lacking(0):
        rows = np.arange(cell.start, cell.end)
        columns = {name: values[generator.integers(len(log_probs), size=len(rows))] for name, values in records.items()}
        columns["indices"] = (columns["indices"] + generator.integers(classes, size=(len(rows), 1))) % classes
        columns["probs"] = columns["probs"] * generator.uniform(0.9, 1, (len(rows), 1)).astype(np.float32)
        columns["log_tail"] = columns["log_tail"] * generator.uniform(0.9, 1, (len(rows), 1))
        columns["seed"] = open_cache.pairing_of(store).draw(Views.of(0, rows)).seeds[:, None]
        writer = ShardWriter(store, cell, {})
        writer._keep(rows - cell.start, columns, {"precision": "fp32"})
        writer.finish()
    return Store(folder)


def worker_memory(folder: Path, method: str) -> float:
    """Private MB of a loader worker after some batches."""
    others, batches = (
        psutil.Process().children(),
        iter(logitcache.Cache(folder).loader(0, 32, workers=1, start_method=method, decoded_mb=0)),
    )
    for _ in range(5):
        next(batches)
    return max(child.memory_full_info().uss for child in psutil.Process().children() if child not in others) / 1e6


def tails(data: Path, work: Path) -> Iterator[Row]:
    log_probs, head, _ = real_outputs(data, work)
    kind = TopKSoftmax(TargetSpec(10, 1000, head=head))
    records = kind.encode(TeacherOutput(log_probs))
    for temperature in (1, 2, 4):
        dense = soften(log_probs, temperature)
        rebuilt = [soften(kind.log_probs(records, shaped), temperature) for shaped in (True, False)]
        shaped, flat = ((dense.exp() * (dense - target)).sum(1).mean() for target in rebuilt)
        yield (
            f"KL to the dense teacher at T={temperature}, shaped over flat tail",
            f"{shaped / flat:.2f}",
            f"{shaped:.3f} against {flat:.3f}",
        )


def store(data: Path, work: Path) -> Iterator[Row]:
    log_probs, _, real = real_outputs(data, work)
    for topk, count, peer in ((10, IMAGENET, 51), (100, 1 << 17, 411)):
        made = synthetic(work / f"k{topk}", real, log_probs, count, topk)
        size = sum(path.stat().st_size for path in made.folder.glob("shards/*")) / count
        yield f"Disk per added record, k={topk} of 1,000", f"{size:.1f} B", f"TinyViT's layout takes {peer} B"
    seconds = []
    for _ in range(3):
        cache, started = logitcache.Cache(work / "k10"), time.perf_counter()
        cache.records(0)
        seconds.append(time.perf_counter() - started)
    yield (
        "Reading and verifying records, k=10",
        f"{IMAGENET / np.median(seconds) / 1e6:.1f} M/s",
        "`Cache.records`, on one core",
    )
    for method in ("fork", "spawn"):
        large, small = worker_memory(work / "k10", method), worker_memory(real.folder, method)
        detail = f"{large:.0f} MB in all, against {small:.0f} MB with {real.sizes[0]} samples"
        yield f"Private memory per worker for 1.28 M samples, {method}", f"{max(large - small, 0):.0f} MB", detail
