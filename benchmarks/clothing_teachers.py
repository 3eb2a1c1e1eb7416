"""Teachers from names or ten labels, and their students, for docs/results.md. Needs the `transformers` extra.

python benchmarks/clothing_teachers.py CLOTHING [WORK] [FLAGS FOR EVERY COMMAND...]

CLOTHING has train/ and test/, each with the ten class folders. Every step is a typed command. It resumes, but the
times are those of the steps that do the work.
"""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

SIGLIP = "hf-hub:google/siglip2-base-patch16-224"
SIZE = "160"
LABELS_PER_CLASS = 10
DESCRIPTIONS = {
    "hat": "hat or cap",
    "longsleeve": "long-sleeve sweater or sweatshirt",
    "outwear": "jacket or coat",
    "shirt": "button-up shirt with a collar",
}


def main(clothing: Path, work: Path, flags: list[str]) -> None:
    def run(*words: Any) -> dict[str, Any]:
        """Returns the command's result, with its wall time from start to exit."""
        arguments, started = [*map(str, words), *flags], time.monotonic()
        print("logitcache", shlex.join(arguments), file=sys.stderr)
        command = [sys.executable, "-m", "logitcache", *arguments, "--json"]
        output = subprocess.run(command, cwd=work, stdout=subprocess.PIPE, check=True).stdout
        return json.loads(output) | {"wall": time.monotonic() - started}

    def row(name: str, made: dict[str, Any] | None, *model: str) -> None:
        top1 = run("eval", "--data", clothing / "test", "--model", *model)["top1"]
        seconds = f"{made['wall']:.0f} s" if made else ""
        print(f"| {name} | {top1:.1f} | {seconds} |", flush=True)

    folders = sorted((clothing / "train").iterdir())
    for folder in folders:
        (work / "few" / folder.name).mkdir(parents=True, exist_ok=True)
        for path in sorted(folder.iterdir())[:LABELS_PER_CLASS]:
            shutil.copy(path, work / "few" / folder.name)
    (work / "classes.json").write_text(json.dumps({folder.name: DESCRIPTIONS.get(folder.name) for folder in folders}))

    zero_shot = [SIGLIP, "--class-names", "classes.json", "--img-size", SIZE]
    first = run(
        "save", "-c", "from-names", "--teacher", *zero_shot, "--unlabelled", clothing / "train", "--cache", "names"
    )
    renamed = run("save", "--from", "names", "--class-names", ",".join(f.name for f in folders), "--cache", "bare")
    probe = run("train", "-c", "probe", "--model", SIGLIP, "--img-size", SIZE, "--data", "few", "--output", "probe")
    probed = run("save", "--from", "names", "--teacher", "probe", "--cache", "probed")
    run("check", "--cache", "probed", "--set", "views=32")
    student = ["distill", "-c", "from-names", "--student", "resnet18.a1_in1k"]

    print("| model | top-1 | time |\n|---|---|---|")
    row("names and descriptions", None, *zero_shot)
    row("its student", run(*student, "--cache", "names", "--output", "names-student"), "names-student")
    row("probe", probe, "probe")
    short = ["--img-size", 96, "--epochs", 4]
    row("its student", run(*student, *short, "--cache", "probed", "--output", "probe-student"), "probe-student")
    for name, result in (("first save", first), ("--from, other names", renamed), ("--from, the probe", probed)):
        print(f"{name}: {result['wall']:.0f} s, {result['wall'] / first['wall']:.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2] if len(sys.argv) > 2 else "clothing-teachers"), sys.argv[3:])
