"""The three basic commands against labels alone, for "From scratch" in docs/results.md. It resumes.

python benchmarks/from_scratch.py CIFAR10 [WORK]

CIFAR10 has train/ and val/, each with the ten class folders.
"""

import sys
from pathlib import Path

from typed import Work, first_of_each_class

IMAGES_PER_CLASS = 500
FROM_SCRATCH = ["resnet10t", "--no-pretrained"]


def main(cifar: Path, work: Work) -> None:
    data = ["--data", work.class_folders("images", first_of_each_class(cifar / "train", IMAGES_PER_CLASS))]

    def row(name: str, *command: object) -> None:
        seconds = work.command(name, *command, "--output", name)["cpu"]
        print(f"| {name} | {work.top1(name, cifar / 'val'):.1f} | {seconds:.0f} s |", flush=True)

    print("| model | top-1 | CPU time |\n|---|--:|--:|")
    row("teacher", "train", "--model", "resnet18.a1_in1k", *data)
    print(f"| `save` | | {work.command('save', 'save', '--teacher', 'teacher', *data)['cpu']:.0f} s |")
    assert work.command("check", "check")["ok"]
    row("distilled", "distill", "--student", *FROM_SCRATCH)
    row("labels", "train", "--model", *FROM_SCRATCH, *data)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Work(Path(sys.argv[2] if len(sys.argv) > 2 else "from-scratch-work")))
