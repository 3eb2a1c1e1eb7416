"""Asynchronous gossip against all-reduce with one slow rank of four, for docs/results.md.

python benchmarks/gossip_async.py CIFAR10 [WORK] [--sync NAME ...] [--epochs N] [--slowdown N] [--step-ms MS]
                                  [--set KEY=VALUE ...]

CIFAR10 has train/ and val/. The ranks run on the CPU, and the last sleeps until its steps take five times as long.
With fewer than four free cores, give --step-ms: every step then lasts at least that long, as on a device of its own.
The time is the run's own `seconds`. Its last model is scored on val/.
"""

import argparse
import collections
import json
import multiprocessing
import os
import socket
import statistics
import time
from pathlib import Path

from torch import nn

import logitcache as lc
from logitcache.config import presets
from logitcache.training.run import Run

RANKS = 4
SETTINGS = ["opt=nesterov", "lr=0.3", "weight_decay=5e-4", "batch_size=256", "img_size=32", "mix_prob=0"]
SETTINGS += ["crop_pad=0.06", "workers=0", "threads=1", "device=cpu"]


def network(num_classes: int) -> nn.Module:
    """It passes 70% within a few epochs, which one core can afford."""

    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    layers = [block(3, 32, 2), block(32, 64, 2), block(64, 64, 1), block(64, 128, 2), block(128, 128, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, num_classes))


def slow_down(factor: float, step_seconds: float) -> None:
    """The sleep comes before the step, since all-reduce waits for the other ranks within it."""
    step, recent = Run.step, collections.deque[float](maxlen=21)
    woke: float | None = None

    def slowed(run: Run, batch: lc.Batch) -> None:
        nonlocal woke
        if woke is not None:
            recent.append(busy := time.monotonic() - woke)
            usual = statistics.median_low(recent)  # which leaves checkpoints out
            time.sleep(max(0, factor * step_seconds - busy) if step_seconds else (factor - 1) * usual)
        woke = time.monotonic()
        step(run, batch)

    Run.step = slowed


def rank_main(rank: int, port: int, settings: list[str], slowdown: float, step_seconds: float) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    slow_down(slowdown if rank == RANKS - 1 else 1, step_seconds)
    config = presets.build("train", overrides=settings, augment="strong", model="py:gossip_async:network")
    result = lc.train(config)
    if rank == 0:
        lines = [json.loads(line) for line in (config.output / "log.jsonl").read_text().splitlines()]
        batches = [line.get("batches_by_rank") for line in lines if line["event"] == "train"][-1]
        print(f"| {config.sync} | {result.top1:.2f} | {result.seconds:.0f} s | {batches or 'equal'} |", flush=True)


def main(
    cifar: Path, work: Path, sync: list[str], epochs: int, slowdown: float, step_ms: float, overrides: list[str]
) -> None:
    print("| `sync` | top-1 | time | batches by rank |\n|---|---|---|---|", flush=True)
    for name in sync:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        own = [f"data={cifar}", f"output={work / name}", f"sync={name}", f"epochs={epochs}", f"val_every={epochs}"]
        arguments = (port, [*SETTINGS, *own, *overrides], slowdown, step_ms / 1000)
        ranks = [multiprocessing.Process(target=rank_main, args=(rank, *arguments)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("work", type=Path, nargs="?", default=Path("runs/gossip-async"))
    parser.add_argument("--sync", nargs="+", default=["gossip_async", "allreduce"])
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--slowdown", type=float, default=5)
    parser.add_argument("--step-ms", type=float, default=0)
    parser.add_argument("--set", dest="overrides", action="append", default=[])
    main(**vars(parser.parse_args()))
