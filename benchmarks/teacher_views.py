"""One plain view against stored augmented ones, for a dear teacher. It needs the `transformers` extra, and resumes.

python benchmarks/teacher_views.py CLOTHING [WORK]

A MobileNet learns from every third photo of CLOTHING/train, and is scored on the others. No other split is used.
"""

import sys
from pathlib import Path

from students import SIGLIP, TEACHER_SIZE, clothing_names
from typed import Work

STUDENT = ["--student", "mobilenetv3_small_100", "--img-size", 128]


def main(clothing: Path, work: Work) -> None:
    paths = sorted(clothing.glob("train/*/*"))
    photos = work.class_folders("photos", paths[::3])
    others = work.class_folders("others", [path for n, path in enumerate(paths) if n % 3])
    names = clothing_names(work, clothing / "train")
    save = ["save", "--teacher", SIGLIP, "--class-names", names, "--img-size", TEACHER_SIZE, "--unlabelled", photos]

    def row(name: str, cache: str, saved: float, *more: object) -> tuple[int, float]:
        """Holding out would make the student of a stored cache load the teacher, which is not what is compared."""
        run = work.command(name, "distill", *STUDENT, "--cache", cache, "--val-fraction", 0, "--output", name, *more)
        print(
            f"| {name} | {run['epochs']} | {saved:.0f} + {run['cpu']:.0f} | {work.top1(name, others):.1f} |", flush=True
        )
        return run["epochs"], run["cpu"]

    print("| views | epochs | CPU s | top-1 |\n|---|--:|--:|--:|")
    once = work.command("save-plain", *save, "--cache", "plain-cache")["cpu"]
    twice = work.command("save-stored", *save, "--cache", "stored-cache", "--epochs", 2)["cpu"]
    epochs, seconds = row("plain", "plain-cache", once)
    row("stored-equal-time", "stored-cache", twice, "--epochs", max(1, round(epochs * (1 - (twice - once) / seconds))))
    row("stored-equal-epochs", "stored-cache", twice)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Work(Path(sys.argv[2] if len(sys.argv) > 2 else "teacher-views-work")))
