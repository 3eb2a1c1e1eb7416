"""The scripts in pipelines/ run as they are written."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support import CLASSES, cli, make_teacher, views

PIPELINES = Path(__file__).parents[1] / "pipelines"


def run(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(PIPELINES / name), run_name="__main__")


def test_plain_loop(project, monkeypatch, capsys):
    run(monkeypatch, "plain_loop.py", "cache")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 5 and min(losses[1:]) < losses[0]


@pytest.mark.slow
def test_several_students(project, monkeypatch, capsys):
    make_teacher("other", CLASSES, seed=1)
    run(monkeypatch, "several_students.py", "cache", "val", "teacher", "other")
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["teacher", "other"]


WATCHED = """
import json, sys, lightning, logitcache
sys.path.append({folder!r})
from with_lightning import Student

class Watched(Student):
    def training_step(self, batch):
        with open(f"seen-{{self.global_rank}}", "a") as file:
            for sample, image in zip(batch.samples, batch.images):
                print(json.dumps([self.current_epoch, int(sample), int(image.sum())]), file=file)
        return super().training_step(batch)

trainer = lightning.Trainer(max_epochs=3, devices=2, accelerator="cpu", logger=False, enable_checkpointing=False)
trainer.fit(Watched(logitcache.Cache()))
"""


@pytest.mark.slow
def test_lightning_on_two_ranks_gets_new_views_each_epoch(project):
    pytest.importorskip("lightning")
    Path("watched.py").write_text(WATCHED.format(folder=str(PIPELINES)))
    done = subprocess.run([sys.executable, "watched.py"], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    seen = sorted(json.loads(line) for rank in (0, 1) for line in Path(f"seen-{rank}").read_text().splitlines())
    assert seen == [
        [epoch, n, int(image.sum())] for epoch in range(3) for n, image in enumerate(views("cache", epoch)[0])
    ]


def commands_of(script, *arguments, stubs):
    """What a shell script asks of each program in `stubs`, which exit with the given status."""
    Path("bin").mkdir(exist_ok=True)
    for name, status in stubs.items():
        Path("bin", name).write_text(f'#!/bin/sh\necho {name} "$@"\nexit {status}\n')
        Path("bin", name).chmod(0o755)
    environment = os.environ | {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    done = subprocess.run(["bash", PIPELINES / script, *arguments], capture_output=True, text=True, env=environment)
    return [line.split() for line in done.stdout.splitlines()]


@pytest.mark.slow
def test_folder_to_onnx(project):
    pytest.importorskip("onnxruntime")
    os.rename("cache", "old")
    commands = commands_of("folder_to_onnx.sh", "data", "teacher", "teacher", "--epochs", "2", stubs={"logitcache": 0})
    results = {command[1]: cli(*command[1:]).json for command in commands}
    assert results["eval"]["loss"] == pytest.approx(results["distill"]["loss"], abs=1e-4)


def test_slurm_script_requeues_only_when_interrupted(empty):
    def programs(status):
        return [
            command[0] for command in commands_of("slurm.sbatch", "t", "d", "s", stubs={"srun": status, "scontrol": 0})
        ]

    assert [programs(status) for status in (0, 130, 3)] == [["srun", "srun"], ["srun", "scontrol"], ["srun"]]
