"""The `small-folder` route against labels alone, for docs/results.md.

python benchmarks/cifar_small_folder.py CIFAR10 [WORK] [FLAGS FOR EVERY COMMAND...]

CIFAR10 has train/ and val/, each with the ten class folders. Every step is a typed command, and resumes.
"""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

IMAGES_PER_CLASS = 500
PRESET = ["-c", "small-folder"]
ALL_IMAGES = ["--data", "images", "--val-fraction", "0"]
FROM_SCRATCH = ["resnet10t", "--set", "pretrained=false", "--epochs", "30"]


def main(cifar: Path, work: Path, flags: list[str]) -> None:
    def run(*words: Any) -> dict[str, Any]:
        arguments = [*map(str, words), *flags]
        print("logitcache", shlex.join(arguments), file=sys.stderr)
        command = [sys.executable, "-m", "logitcache", *arguments, "--json"]
        return json.loads(subprocess.run(command, cwd=work, stdout=subprocess.PIPE, check=True).stdout)

    def row(name: str, output: str, *command: str) -> None:
        run(*command, "--output", output)
        print(f"| {name} | {run('eval', '--model', output, '--data', cifar / 'val')['top1']:.1f} |", flush=True)

    for folder in sorted((cifar / "train").iterdir()):
        (work / "images" / folder.name).mkdir(parents=True, exist_ok=True)
        for path in sorted(folder.iterdir())[:IMAGES_PER_CLASS]:
            shutil.copy(path, work / "images" / folder.name)

    print("| model | top-1 |\n|---|---|")
    row("teacher", "teacher", "train", *PRESET, *ALL_IMAGES, "--model", "resnet18.a1_in1k")
    run("save", *PRESET, "--teacher", "teacher", "--data", "images")
    row("distilled", "distilled", "distill", *PRESET, "--student", *FROM_SCRATCH)
    row("labels alone, default recipe", "default", "train", *ALL_IMAGES, "--model", *FROM_SCRATCH)
    row("labels alone, with the preset", "preset", "train", *PRESET, *ALL_IMAGES, "--model", *FROM_SCRATCH)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2] if len(sys.argv) > 2 else "small-folder"), sys.argv[3:])
