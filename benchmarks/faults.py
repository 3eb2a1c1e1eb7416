"""Kills `save` at random moments and damages a cache at random, counting what goes wrong. Needs fork.

python benchmarks/faults.py IMAGES [--kills 200] [--corruptions 1000]

IMAGES is a folder of class folders, of which 40 files are used. Every command runs in a process of its own.
"""

import argparse
import collections
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.models._hub import save_for_hf

import logitcache
import logitcache.stages.check
import logitcache.stages.distill
from logitcache.cache import manifest
from logitcache.cli import main as command_line
from logitcache.data import discovery

TINY = {"channels": [8, 8, 8, 8], "stem_width": 8}
SAVE = ["save", "--teacher", "teacher", "--unlabelled", "data", "--epochs", "3", "--topk", "4", "-b", "8"]
DISTILL = [
    "distill",
    "--student",
    "resnet10t",
    "--set",
    f"model_kwargs={json.dumps(TINY)}",
    "-b",
    "40",
    "--set",
    "val_every=9",
]
CRASHED, WRONG = 70, 71


def forked(job: Callable[[], Any], kill_after: float | None = None) -> int:
    """The job's exit status, negative for a signal."""
    sys.stdout.flush()
    if not (pid := os.fork()):
        os.dup2(log := os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
        os.dup2(log, 2)
        try:
            status = job() or 0
        except SystemExit as stop:
            status = stop.code
        except logitcache.LogitcacheError as error:
            status = error.status
        except BaseException:
            traceback.print_exc()
            status = CRASHED
        os._exit(status)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def command(*arguments: str, kill_after: float | None = None) -> int:
    return forked(lambda: command_line([*arguments, "--set", "threads=1"]), kill_after)


def served(cache: logitcache.Cache, epoch: int) -> tuple[np.ndarray, np.ndarray]:
    (batch,) = cache.loader(epoch, 40)
    return batch.images.numpy(), batch.soft_targets().numpy()


def compare(truth: list[tuple[np.ndarray, np.ndarray]], whole: bool) -> int:
    """Whatever the cache serves must be the truth."""
    cache, refused = logitcache.Cache(), 0
    for epoch in cache.complete_epochs:
        try:
            images, targets = served(cache, epoch)
        except logitcache.CacheError:
            refused = 3
            continue
        if not np.array_equal(images, truth[epoch][0]) or not np.allclose(targets, truth[epoch][1], atol=1e-3):
            return WRONG
    return WRONG if whole and (refused or cache.epochs != len(truth)) else refused


def set_up(images: Path, chance: random.Random) -> float:
    """Returns how long an undisturbed `save` takes."""
    Path("data").mkdir()
    for number, key in enumerate(chance.sample(discovery.find(images).listings[0].keys, 40)):
        shutil.copy(images / key, f"data/{number}{Path(key).suffix}")
    torch.manual_seed(0)
    model = timm.create_model("resnet10t", num_classes=12, **TINY)
    for _ in range(30):
        model(torch.randn(8, 3, 32, 32))
    model.fc.weight.data *= 20
    model.pretrained_cfg = {**model.pretrained_cfg, "input_size": (3, 32, 32), "num_classes": 12}
    save_for_hf(model, "teacher", model_args=TINY, safe_serialization=True)
    for arguments in (SAVE, DISTILL):  # also imports, once, all that the children need
        try:
            command_line([*arguments, "--set", "threads=1", "--json"])
        except SystemExit as stop:
            assert not stop.code
    Path("cache").rename("whole")
    started = time.monotonic()
    assert command(*SAVE) == 0
    return time.monotonic() - started


def kills(count: int, seconds: float, truth: Any, chance: random.Random) -> collections.Counter[str]:
    """Each cache is killed again and again until a run gets through."""
    tally = collections.Counter[str]()
    while tally["kills"] < count:
        shutil.rmtree("cache")
        while (
            status := command(*SAVE, kill_after=chance.uniform(0.2, 1) * seconds if tally["kills"] < count else None)
        ) < 0:
            tally["kills"] += 1
            tally["FAILURES"] += status != -signal.SIGKILL or forked(lambda: compare(truth, False)) not in (0, 2, 3)
        tally["caches finished"] += 1
        tally["FAILURES"] += bool(status or forked(lambda: compare(truth, True)) or command("check", "--no-teacher"))
    return tally


def damage(chance: random.Random) -> str:
    paths = sorted(path for path in Path("cache").rglob("*") if path.is_file())
    how = chance.choice(["flip", "flip", "cut", "delete", "swap"])
    path, other = chance.sample(
        [p for p in paths if p.suffix == ".mdb"] if how == "swap" and chance.random() < 0.7 else paths, 2
    )
    data = bytearray(path.read_bytes())
    if how == "delete":
        path.unlink()
    elif how == "swap":
        path.write_bytes(other.read_bytes())
        other.write_bytes(data)
    else:
        place = chance.randrange(len(data))
        data[place] ^= 1 << chance.randrange(8)
        path.write_bytes(data[:place] if how == "cut" else data)
    return f"{how} {path}"


def corruptions(count: int, truth: Any, chance: random.Random) -> collections.Counter[str]:
    tally = collections.Counter[str]()
    for number in range(count):
        shutil.rmtree("cache")
        shutil.rmtree("runs", ignore_errors=True)
        shutil.copytree("whole", "cache")
        what = damage(chance)
        statuses = {"check": command("check", "--no-teacher"), "loader": forked(lambda: compare(truth, False))}
        good = statuses["check"] == 3 and statuses["loader"] in (0, 3)
        if number % 10 == 0:
            statuses["distill"] = command(*DISTILL)
            for _ in range(2):  # damage to the manifest hides the rest
                command("check", "--no-teacher", "--repair")
                statuses["save"] = command(*SAVE)
            good = (
                good
                and statuses["distill"] in (0, 3)
                and not statuses["save"]
                and not forked(lambda: compare(truth, True))
            )
            tally["also distilled, repaired and saved again"] += 1
        tally.update({what.split()[0]: 1, "caught by check": statuses["check"] == 3, "FAILURES": not good})
        if not good:
            print(what, statuses, Path("log").read_text())
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--corruptions", type=int, default=1000)
    arguments, chance = parser.parse_args(), random.Random(0)
    images = arguments.images.absolute()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        seconds = set_up(images, chance)
        truth = [served(logitcache.Cache("whole"), epoch) for epoch in range(3)]
        tallies = [kills(arguments.kills, seconds, truth, chance), corruptions(arguments.corruptions, truth, chance)]
    print(*map(dict, tallies), sep="\n")
    sys.exit(any(tally["FAILURES"] for tally in tallies))


if __name__ == "__main__":
    manifest.CHUNK_ROWS, manifest.SHARD_ROWS = 8, 24  # so that even this small cache has several of each
    main()
