"""Every command as a user types it, on one thread and in CPU seconds, beside a limit or another checkout."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from host import distinct_copies
from loading import Row, paths_in
from students import SIGLIP, TEACHER_SIZE

PHOTOS, FEW = 660, 60
NAMES = "dress,hat,sweater,jacket,pants,shirt,shoes,shorts,skirt,t-shirt"
STUDENT = "mobilenetv3_small_100.lamb_in1k"


# A process inherits its parent's peak memory, so a small one stands between.
TIMER = (
    "import resource, subprocess, sys; code = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode; "
    "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(code, used.ru_utime + used.ru_stime, used.ru_maxrss)"
)


def cost(words: list[Any], folder: Path, checkout: Path | None = None, status: int = 0) -> tuple[float, float]:
    """CPU seconds, and the peak memory in GB."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "LOGITCACHE_SPOOL": str(folder / ".spool")}
    environment |= {"PYTHONPATH": str(checkout.absolute())} if checkout else {}
    command = [sys.executable, "-c", TIMER, sys.executable, *map(str, words)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True)
    code, seconds, kilobytes = map(float, done.stdout.split())
    assert code == status, done.stderr
    return seconds, kilobytes / 1e6


def commands(data: Path, work: Path, before: Path | None = None) -> Iterator[Row]:
    """`data` has class folders. `before` is another checkout, which runs right after each command."""
    (folder := work / "commands").mkdir()
    pile, paths = distinct_copies(data, folder / "pile", PHOTOS), sorted(paths_in(data))
    for path in paths[:: max(1, len(paths) // FEW)][:FEW]:
        (labelled := folder / "labelled" / path.parent.name).mkdir(parents=True, exist_ok=True)
        photo = shutil.copy(path, labelled)
    for imports in ("torch", "timm", "timm; from transformers import SiglipModel"):
        yield f"limit: `import {imports}`", f"{cost(['-c', f'import {imports}'], folder)[0]:.1f} s", ""

    def row(title: str, *words: Any, status: int = 0, compared: bool = True, new: tuple[str, ...] = ()) -> Row:
        """A word that ends in * is an output, of which each checkout has its own. `before` is not given `new`."""

        def run(checkout: Path | None, suffix: str) -> tuple[float, float]:
            own = [f"{suffix}{word[:-1]}" if str(word).endswith("*") else word for word in words]
            return cost(["-m", "logitcache", *own, *(() if checkout else new)], folder, checkout, status)

        seconds, memory = run(None, "")
        detail = f"{memory:.1f} GB"
        if before and compared:
            then, memory = run(before, "before-")
            detail += f"; {seconds / then:.2f} of the other checkout's {then:.1f} s, with {memory:.1f} GB"
        return title, f"{seconds:.1f} s", detail

    teacher = ["--teacher", SIGLIP, "--img-size", TEACHER_SIZE, "--class-names", NAMES, "--unlabelled", pile]
    cache = ["--cache", "cache*"]
    yield row("a mistyped path", "save", "--teacher", "resnet50", "--data", "mistyped", status=2)
    yield row(f"`plan`, SigLIP2 on {PHOTOS} photos", "plan", *teacher)
    yield row("`plan` again, with the prompts embedded", "plan", *teacher)
    yield row("`save` of the same", "save", *teacher, "--epochs", 1, "-c", "embeddings", *cache)
    yield row("`check`", "check", *cache, compared=False)
    yield row("`check --no-teacher`", "check", "--no-teacher", *cache)
    yield row("`inspect`", "inspect", *cache)
    yield row("`inspect --html`", "inspect", "--html", "page.html*", *cache)
    yield row("`copy`", "copy", "--output", "copy*", *cache)
    probe = ["train", "-c", "probe", "--model", SIGLIP, "--img-size", TEACHER_SIZE, "--data", "labelled"]
    yield row(f"a probe on {FEW} photos", *probe, "--output", "probe*")
    yield row("`save --from` with it", "save", "--from", "cache*", "--teacher", "probe*", "--cache", "probed*")
    student = ["distill", "--student", STUDENT, "--img-size", 128, "--epochs", 2, "--output", "student"]
    yield row("`distill`, two epochs of MobileNetV3-S at 128 px", *student, compared=False)
    yield row("`export`", "export", "--model", "student", "--output", "float.onnx*")
    int8 = ["export", "--model", "student", "--int8", "--set", "max_loss=5", *cache, "--output", "int8.onnx*"]
    yield row("`export --int8`", *int8, new=("--set", "allow_unjudged=true"))
    yield row("`predict` of one photo from ONNX", "predict", "--model", "float.onnx*", "--data", photo)
    yield row(f"`predict` of {PHOTOS}", "predict", "--model", "float.onnx*", "--data", pile, "--output", "p.csv*")
    yield row("`compare` of both files", "compare", "--model", "float.onnx", "--model", "int8.onnx", compared=False)
