"""`-c prune` against even narrowing, and `-c dyrep` against `-c dbb`, for docs/results.md. Run it again to resume.

python benchmarks/cifar_reshaping.py CACHE VAL [--work DIR] [--seeds N] [--only WORD] [--set KEY=VALUE]

CACHE is a cache of CIFAR-10's training images. No run sees VAL: each one's last model is scored on it afterwards.
Times are this process's CPU seconds, so they suit one thread with no workers.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import fixed
import numpy as np
import onnxruntime
import torch

import logitcache as lc

RESNET = {
    "student": "resnet10t",
    "model_kwargs": {"channels": [32, 64, 96, 128], "stem_width": 16, "output_stride": 16},
    "epochs": 3,
    "lr": 6e-3,
}
# A fresh MobileNet hardly learns in so few steps. Depthwise layers are slow in bf16 on a CPU.
MOBILENET = {
    "student": "mobilenetv3_small_100.lamb_in1k",
    "pretrained": True,
    "epochs": 2,
    "lr": 2e-3,
    "precision": "fp32",
}


def pruned(macs: float, **others: Any) -> dict[str, Any]:
    return {"transform": "prune", "transform_kwargs": {"macs": macs, **others}}


def rows() -> dict[str, dict[str, Any]]:
    found = {}
    for name, network in (("ResNet", RESNET), ("MobileNet", MOBILENET)):
        found[f"{name}, whole"] = network
        for macs in (0.5, 0.25):
            found[f"{name}, {macs} evenly"] = network | pruned(macs, search=0)
            found[f"{name}, {macs} searched"] = network | pruned(macs)
    found["ResNet, dyrep"] = RESNET | {"transform": "dyrep"}
    found["ResNet, dyrep at random"] = RESNET | {"transform": "dyrep", "transform_kwargs": {"grow": "random"}}
    found["ResNet, dbb"] = RESNET | {"transform": "dbb"}
    return found


def measure(run: Path, val: Path, settings: dict[str, Any]) -> dict[str, Any]:
    path = run.with_name(f"{run.name}.json")
    if not path.exists():
        start = time.process_time()
        result = lc.distill(fixed.DistillConfig(output=run, **settings))
        seconds = time.process_time() - start
        scores = lc.evaluate(lc.EvalConfig(model=run, data=val, threads=1, workers=0))
        path.write_text(json.dumps({"top1": scores.top1, "loss": scores.loss, "macs": result.macs, "seconds": seconds}))
        print(run.name, path.read_text(), flush=True)
    return json.loads(path.read_text())


def latencies(runs: list[Path]) -> list[float]:
    """Microseconds for one image in ONNX Runtime on one thread. The models take turns, so they share any noise."""
    options, sessions = onnxruntime.SessionOptions(), []
    options.intra_op_num_threads = 1
    images = np.zeros((1, 3, 32, 32), np.float32)
    for run in runs:
        if not (file := run / "plain.onnx").exists():
            torch.onnx.export(lc.load_model(run), (torch.from_numpy(images),), file, input_names=["x"], verbose=False)
        sessions.append(onnxruntime.InferenceSession(file, options))
    rounds: list[list[float]] = [[] for _ in runs]
    for _ in range(21):
        for session, times in zip(sessions, rounds):
            start = time.process_time()
            for _ in range(100):
                session.run(None, {"x": images})
            times.append(1e4 * (time.process_time() - start))
    return [statistics.median(times) for times in rounds]


def main(arguments: argparse.Namespace) -> None:
    shared = {"cache": arguments.cache, "img_size": 32, "batch_size": 128}
    shared |= {"val_every": 1000, "threads": 1, "workers": 0, "precision": "bf16"}
    given = {key: json.loads(value) for key, _, value in (each.partition("=") for each in arguments.set)}
    chosen = {name: row for name, row in rows().items() if any(word in name for word in arguments.only or [""])}
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in chosen}
    arguments.work.mkdir(parents=True, exist_ok=True)
    for seed in range(arguments.seeds):
        for name, row in chosen.items():
            settings = shared | row | given | {"seed": seed}
            results[name].append(measure(arguments.work / f"{name} {seed}", arguments.val, settings))
    print("| student | M MACs | top-1 | each seed | training | latency |\n|---|---|---|---|---|---|")
    for (name, runs), latency in zip(results.items(), latencies([arguments.work / f"{name} 0" for name in chosen])):
        macs, top1, seconds = (statistics.mean(run[key] for run in runs) for key in ("macs", "top1", "seconds"))
        each = ", ".join(f"{run['top1']:.1f}" for run in runs)
        print(f"| {name} | {macs / 1e6:.2f} | {top1:.1f} | {each} | {seconds:.0f} s | {latency:.0f} µs |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cache", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument("--work", type=Path, default=Path("runs/cifar-reshaping"))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", action="append", help="run the rows whose names contain this")
    parser.add_argument("--set", action="append", default=[], help="a setting of every run, with its value in JSON")
    main(parser.parse_args())
