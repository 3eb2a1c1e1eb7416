"""Prints the tables of docs/results.md. Run it on an idle machine, with the `benchmarks` and `onnx` extras.

python benchmarks/speed.py PHOTOS --small CIFAR/val [--only photos teacher ...]

PHOTOS is a few hundred ImageNet photos in WordNet-id folders.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import commands
import gpu
import host
import loading
import models
import peers
import steps
import storage
import teachers
import torch


def start_up(data: Path, work: Path) -> Iterator[loading.Row]:
    seconds = []
    for _ in range(9):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "logitcache", "--help"], check=True, capture_output=True)
        seconds.append(time.perf_counter() - started)
    yield "`logitcache --help`", f"{statistics.median(seconds):.2f} s", ""


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    threads, cores = torch.get_num_threads(), os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    torch.set_num_threads(1)
    if cores:
        os.sched_setaffinity(0, {min(cores)})
    yield
    torch.set_num_threads(threads)
    if cores:
        os.sched_setaffinity(0, cores)


def main() -> None:
    single = [loading.photos, loading.small, loading.large, host.host]
    tables = {
        "On a GPU": [gpu.gpu_photos, gpu.gpu_small, gpu.nvjpeg],
        "Commands": [commands.commands, teachers.teachers, steps.steps],
        "With no GPU": [
            *single,
            models.teacher,
            models.student,
            models.several,
            storage.tails,
            storage.store,
            start_up,
        ],
    }
    names = [part.__name__ for parts in tables.values() for part in parts]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--small", type=Path, help="32 px images; without them those rows are left out")
    parser.add_argument("--before", type=Path, help="a checkout of an earlier version, to time the commands beside")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        print("There is no GPU here, so its table is left out.")
        del tables["On a GPU"]
    with tempfile.TemporaryDirectory() as work:
        for title, parts in tables.items():
            print(f"\n{title}\n\n| what | result | measured |\n|---|---|---|")
            for part in parts:
                data = arguments.small if part in (loading.small, gpu.gpu_small) else arguments.data
                if data and part.__name__ in arguments.only:
                    peers.seed()
                    with one_core() if part in single else contextlib.nullcontext():
                        more = [arguments.before] if part is commands.commands else []
                        for row in part(data, Path(work), *more):
                            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
