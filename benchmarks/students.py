"""The default students of docs/results.md, each beside its floor and a plain loop. It resumes.

python benchmarks/students.py CLOTHING GROCERY [--work DIR] [--piles NAME ...] [--students MODEL:PX ...] [--no-loop]

CLOTHING has train/, val/ and test/, and GROCERY train/ and test/, each with class folders. No command gets a flag
beyond its models, sizes and paths. It needs the `transformers` extra.
"""

import argparse
import functools
import json
import random
import statistics
from pathlib import Path
from typing import Any

import cv2
import torch
from short_script import Script
from typed import Work, first_of_each_class

from logitcache.runtime.processes import keep_freed_memory
from logitcache.text import read_yaml

SIGLIP, TEACHER_SIZE = "hf-hub:google/siglip2-base-patch16-224", 160
DESCRIPTIONS = {
    "hat": "hat or cap",
    "longsleeve": "long-sleeve sweater or sweatshirt",
    "outwear": "jacket or coat",
    "shirt": "button-up shirt with a collar",
}
PILES = ["clothing-300", "clothing", "grocery"]
STUDENTS = [
    "mobilenetv3_small_100:128",
    "mobilenetv4_conv_small.e2400_r224_in1k:96",
    "resnet18:64",
    "convnext_atto:64",
    "vit_tiny_patch16_224:64",
]


def clothing_names(work: Work, photos: Path) -> Path:
    names = work.folder / "clothing.json"
    names.write_text(json.dumps({each.name: DESCRIPTIONS.get(each.name) for each in sorted(photos.iterdir())}))
    return names


def save(work: Work, pile: str, clothing: Path, grocery: Path) -> tuple[Path, Path, float, float]:
    """Returns the unlabelled photos, the test photos, the teacher's top-1 on those, and the CPU seconds of `save`."""
    size = ["--img-size", TEACHER_SIZE]
    if pile == "grocery":
        photos, test, names = grocery / "train", grocery / "test", work.folder / "grocery.json"
        names.write_text(json.dumps({each.name: each.name.replace("-", " ") for each in sorted(photos.iterdir())}))
        draw = random.Random(0)
        chosen = [path for each in sorted(photos.iterdir()) for path in draw.sample(sorted(each.iterdir()), 5)]
        labels = ["--class-names", names, "--data", work.class_folders("five-labels", chosen)]
        work.command("probe", "train", "-c", "probe", "--model", SIGLIP, *size, *labels, "--output", "probe")
        teacher: list[Any] = ["probe"]
    else:
        photos, names = clothing / "train", clothing_names(work, clothing / "train")
        test = work.class_folders("val-and-test", [*clothing.glob("val/*/*"), *clothing.glob("test/*/*")])
        if pile == "clothing-300":
            photos = work.class_folders("300-photos", first_of_each_class(photos, 30))
        teacher = [SIGLIP, "--class-names", names, *size]
    saved = work.command(f"save-{pile}", "save", "--teacher", *teacher, "--unlabelled", photos, "--cache", pile)
    assert work.command(f"check-{pile}", "check", "--cache", pile)["ok"]
    scored = f"teacher-{test.name}"  # a plain cache of the test photos, which is quicker than `eval` in fp32
    top1 = work.command(scored, "save", "--teacher", *teacher, "--data", test, "--cache", scored)["teacher_top1"]
    return photos, test, top1, saved["cpu"]


def by_script(work: Work, pile: str, photos: Path, test: Path, run: str, loop: bool) -> dict[str, float]:
    """With the run's student, size, epochs and arithmetic."""
    own = read_yaml(work.folder / run / "config.yaml")["distill"]
    script = Script(work.folder / pile, photos, test, own["student"], own["img_size"][0], own["precision"] == "bf16")
    return {"floor": script.floor()} | (script.fine_tune(own["epochs"]) if loop else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clothing", type=Path)
    parser.add_argument("grocery", type=Path)
    parser.add_argument("--work", type=Path, default=Path("students-work"))
    parser.add_argument("--piles", nargs="+", choices=PILES, default=PILES)
    parser.add_argument("--students", nargs="*", default=STUDENTS)
    parser.add_argument("--no-loop", action="store_true")
    given = parser.parse_args()
    work, gains = Work(given.work), []
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    keep_freed_memory()
    print("| photos | student | px | floor | plain loop | `distill` | CPU s |\n|---|---|--:|--:|--:|--:|--:|")
    for pile in given.piles:
        photos, test, taught, seconds = save(work, pile, given.clothing.absolute(), given.grocery.absolute())
        print(f"| {pile} | the teacher | {TEACHER_SIZE} | | | {taught:.1f} | {seconds:.0f} |", flush=True)
        for student, size in (each.split(":") for each in given.students):
            run = f"{pile}-{student}-{size}"
            ours = work.command(
                run, "distill", "--cache", pile, "--student", student, "--img-size", size, "--output", run
            )
            top1, measure = work.top1(run, test), functools.partial(by_script, work, pile, photos, test, run)
            theirs = work.once(
                f"{'floor' if given.no_loop else 'script'}-{run}", functools.partial(measure, not given.no_loop)
            )
            loop, loop_seconds = ("", "") if given.no_loop else (f"{theirs['top1']:.1f}", f"{theirs['cpu']:.0f}, ")
            cells = [pile, f"`{student.partition('.')[0]}`", size, f"{theirs['floor']:.1f}", loop, f"{top1:.1f}"]
            print(f"| {' | '.join(cells)} | {loop_seconds}{ours['cpu']:.0f} |", flush=True)
            gains.append((top1 - theirs["floor"], top1 - theirs.get("top1", float("nan"))))
    if gains:
        over_floor, over_loop = zip(*gains)
        print(f"\nLeast gain over the floor {min(over_floor):.1f}, mean over the loop {statistics.mean(over_loop):.1f}")


if __name__ == "__main__":
    main()
