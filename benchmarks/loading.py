"""Views per second on one core, beside timm, torchvision and Albumentations."""

import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fixed
import numpy as np
import peers
import torch
from PIL import Image

import logitcache
from logitcache.config.recipe import Recipe
from logitcache.data import discovery
from logitcache.replay import open_cache, order
from logitcache.replay.train_data import TrainData
from logitcache.runtime.processes import WorkerOptions
from logitcache.runtime.ranks import World
from logitcache.targets.store import TargetStore
from logitcache.training.batches.sampler import BatchSampler

ROUNDS = 5
Row = tuple[str, str, str]  # what, ours, against


def sampler_on(data: Path, size: int, work: Path, per_decode: int, batch: int) -> BatchSampler:
    """The order of an endless run on a cache of these images, with the full recipe."""
    folder = work / f"loader-{data.name}"
    cheap = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten())
    settings = {"epochs": 4, "threads": 1, "device": "cpu", **Recipe().model_dump()}
    logitcache.save(
        fixed.SaveConfig(teacher=logitcache.Teacher(cheap, size), unlabelled=data, cache=folder, **settings)
    )
    store = TargetStore(folder)
    loader = open_cache.view_loader(store, open_cache.find_images(store, None, ()))
    train_data = TrainData(loader, range(4), store.manifest.chunk_rows, np.zeros(len(loader.samples), bool))
    window = order.WINDOW_STEPS * per_decode
    return BatchSampler(train_data, 0, 100_000, batch, per_decode, window, (size, size), None, (), twins=False)


def ours(data: Path, size: int, work: Path, per_decode: int, decoded: bool, batch: int = peers.BATCH) -> Iterator[Any]:
    """The batches that `distill` gets: full recipe, image hashes verified, records read."""
    sampler = sampler_on(data, size, work, per_decode, batch)
    loader = sampler.data.loader
    if decoded:
        loader.keep_decoded(float("inf"))
    batches = loader.batches(sampler.windows(0, World()), WorkerOptions())
    for _ in range(2 * sampler.epoch_steps * decoded):
        next(batches)
    return batches


def race(loaders: dict[str, tuple[Iterator[Any], int]], batch: int = peers.BATCH) -> dict[str, list[float]]:
    """Views per second in each round. The loaders take turns, so that noise falls on all alike."""
    rates: dict[str, list[float]] = {name: [] for name in loaders}
    for turn in range(ROUNDS + 1):
        for name, (loader, steps) in loaders.items():
            started = time.perf_counter()
            count = sum(1 for _ in itertools.islice(loader, steps))
            rates[name] += [count * batch / (time.perf_counter() - started)] * (turn > 0)
    return rates


def compared(title: str, rates: dict[str, list[float]], name: str, peer: str = "timm") -> Row:
    ratio = statistics.median(a / b for a, b in zip(rates[name], rates[peer]))
    mine, theirs = (statistics.median(rates[key]) for key in (name, peer))
    return title, f"{ratio:.1f}×", f"{mine:,.0f} views/s against {peer}'s {theirs:,.0f}"


def paths_in(data: Path) -> list[Path]:
    return [data / key for key in discovery.find(data).listings[0].keys]


def photos(data: Path, work: Path) -> Iterator[Row]:
    paths = paths_in(data)
    # Step counts are whole windows of ours.
    rates = race(
        {
            "one": (ours(data, 224, work, 1, False), 16),
            "timm": (peers.timm_stock(paths, 224), 7),
            "four": (ours(data, 224, work, 4, False), 32),
            "decoded": (ours(data, 224, work, 1, True), 32),
            "torchvision v2": (peers.torchvision_v2(paths, 224), 7),
            "Albumentations": (peers.albumentations(paths, 224), 7),
        }
    )
    yield compared("Photos to 224 px, one view per decode", rates, "one")
    yield compared("The same, four views per decode", rates, "four")
    yield compared("The same, from decoded images", rates, "decoded")
    for peer in ("torchvision v2", "Albumentations"):
        yield compared(f"One view per decode, against {peer} with no mixing", rates, "one", peer)


def small(data: Path, work: Path) -> Iterator[Row]:
    loaders = {"ours": (ours(data, 32, work, 1, True, 128), 80), "timm": (peers.timm_stock(paths_in(data), 32, 128), 8)}
    yield compared("Small images at 32 px, decoded", race(loaders, 128), "ours")


def large(data: Path, work: Path) -> Iterator[Row]:
    """The photos enlarged to 12 megapixels, with noise so that the files are as large as a camera's."""
    folder, generator = work / "12-megapixel", np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    noise = generator.integers(-5, 6, (3000, 4000, 1), np.int16)
    for number, path in enumerate(paths_in(data)[:16]):
        pixels = np.asarray(Image.open(path).convert("RGB").resize((4000, 3000), Image.Resampling.BILINEAR))
        Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=90)
    loaders = {
        "ours": (ours(folder, 224, work, 1, False, 4), 4),
        "timm": (peers.timm_stock(paths_in(folder), 224, 4), 4),
    }
    megabytes = statistics.mean(path.stat().st_size for path in paths_in(folder)) / 1e6
    yield compared(f"12-megapixel JPEGs of {megabytes:.1f} MB, one view per decode", race(loaders, 4), "ours")
