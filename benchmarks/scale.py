"""Opens synthetic caches of ImageNet-22k's shape (21,841 classes, k=100), for the table in docs/results.md.

python benchmarks/scale.py PHOTOS [--samples 1400000 14000000]

It needs about 6 GB in the temporary folder.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import models
import storage
import torch

import logitcache
from logitcache.replay import open_cache
from logitcache.stages.check.verify import read_whole


def measure(folder: Path) -> tuple[float, float]:
    """In a fresh process, after its imports: seconds to the first batch of 256, and a worker's private MB."""
    started = time.perf_counter()
    next(iter(logitcache.Cache(folder).loader(0, 256, workers=2, start_method="fork"))).soft_targets()
    return time.perf_counter() - started, storage.worker_memory(folder, "fork")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--samples", type=int, nargs="+", default=[1_400_000, 14_000_000])
    arguments = parser.parse_args()
    print("| samples | writing an epoch | per record | opening and first batch | reading an epoch | worker memory |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        real = storage.cheap_cache(arguments.data, Path(scratch))
        log_probs = (3 * torch.randn(512, 21_841, generator=torch.Generator().manual_seed(0))).log_softmax(1)
        for count in arguments.samples:
            folder, started = Path(scratch, "cache"), time.perf_counter()
            store = storage.synthetic(folder, real, log_probs, count, 100, 21_841)
            writing = time.perf_counter() - started
            seconds, worker = models.fresh(measure, folder)
            started = time.perf_counter()
            for cell, (shard,) in store.shards.items():
                read_whole(store, open_cache.pairing_of(store), cell, shard)
            reading, size = (
                time.perf_counter() - started,
                sum(p.stat().st_size for p in folder.glob("shards/*")) / count,
            )
            print(
                f"| {count:,} | {writing:.0f} s | {size:.0f} B | {seconds:.1f} s | {reading:.0f} s | {worker:.0f} MB |",
                flush=True,
            )
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
