"""Gossip against all-reduce on two ranks, for docs/results.md. It uses a cache that cifar_table.py has made.

python benchmarks/cifar_gossip.py CIFAR [WORK]
"""

import json
import subprocess
import sys
from pathlib import Path

import logitcache

if __name__ == "__main__":
    work = Path(sys.argv[2] if sys.argv[2:] else "runs/cifar-table")
    for sync in ("allreduce", "gossip", "gossip_overlap"):
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        command += ["-m", "logitcache"]
        command += ["distill", "-c", "cifar", "--student", "resnet10t", "--cache", str(work / "cache unlabelled")]
        command += ["--epochs", "8", "--set", f"sync={sync}", "--output", str(work / sync), "--json"]
        command += ["--val-fraction", "0", "--set", "label_weight=0"]
        model = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["model"]
        print(
            f"{sync}: top-1 {logitcache.evaluate(logitcache.EvalConfig(model=model, data=sys.argv[1])).top1:.2f}",
            flush=True,
        )
