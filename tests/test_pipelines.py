"""The scripts in pipelines/ run as they are written."""

import functools
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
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


def printed(monkeypatch, capsys, name, *arguments):
    run(monkeypatch, name, *map(str, arguments))
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def scene(generator, x, y, side=16, size=64):
    """A red square on a blue, noisy ground, and its mask."""
    mask = np.zeros((size, size), np.uint8)
    mask[y : y + side, x : x + side] = 1
    return Image.fromarray(
        np.uint8([[20, 60, 160], [200, 30, 20]])[mask] + generator.integers(0, 50, (size, size, 3), np.uint8)
    ), mask


@pytest.mark.parametrize("family", ["dinov2", pytest.param("segformer", marks=pytest.mark.slow)])
def test_segmenter(empty, monkeypatch, capsys, family):
    from text_image import make_backbone, transformers

    onnxruntime, generator = pytest.importorskip("onnxruntime"), np.random.default_rng(0)
    for n, folder in enumerate(["train/images"] * 12 + ["unlabelled"] * 24 + ["test/images"] * 8):
        image, mask = scene(generator, *generator.integers(0, 32, 2), side=32)
        for path, picture in {
            f"{folder}/{n}.png": image,
            f"{Path(folder).parent}/masks/{n}.png": Image.fromarray(mask),
        }.items():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            picture.save(path)
    Path("train/images/.DS_Store").write_text("no photo")
    Path("classes.txt").write_text("ground\nsquare\n")
    if family == "dinov2":
        make_backbone("teacher")
    else:
        config = transformers.SegformerConfig(hidden_sizes=[8, 8, 10, 8], depths=[1] * 4, decoder_hidden_size=8)
        transformers.SegformerForSemanticSegmentation(config).save_pretrained("teacher")
        transformers.SegformerImageProcessor().save_pretrained("teacher")
    given = [".", "out", "--teacher", "teacher", "--student", "test_resnet", "--masks", 6, "--size", 64, 64]
    result = printed(monkeypatch, capsys, "segmenter.py", *given, "--epochs", 10, "--lr", 0.01)
    assert result["mIoU"] > (70 if family == "dinov2" else 20) and Image.open("out/student-cache.png").size == (
        512,
        192,
    )
    assert cli("inspect", "--cache", "out/cache").json["records"] == 2 * 30
    pixels = np.array(image).transpose(2, 0, 1)[None].copy()
    (logits,) = onnxruntime.InferenceSession("out/student-cache.onnx").run(None, {"pixels": pixels})
    assert logits.shape == (1, 2, 64, 64) and (family != "dinov2" or (logits[0].argmax(0) == mask).mean() > 0.85)


def test_tracker(empty, monkeypatch, capsys):
    generator, video = np.random.default_rng(0), cv2.VideoWriter("a.avi", cv2.VideoWriter_fourcc(*"MJPG"), 10, (96, 96))
    Path("a/img").mkdir(parents=True)
    for n in range(20):
        image = scene(generator, 10 + 3 * n, 60 - 2 * n, size=96)[0]
        image.save(f"a/img/{n:02}.png")
        video.write(np.array(image)[..., ::-1].copy())
    video.release()
    Path("a/img/.DS_Store").write_text("no frame")
    Path("a/groundtruth_rect.txt").write_text("".join(f"{11 + 3 * n},{61 - 2 * n},16,16\n" for n in range(20)))
    tracker = functools.partial(printed, monkeypatch, capsys, "tracker.py")
    common = ["--tracks", "a", "--backbone", "test_resnet", "--width", 16, "--pairs", 320, "--epochs", 3]
    assert tracker("train", "teacher.pt", *common) == {"steps": 60, "skipped": 0}
    tracker("train", "student.pt", *common, "--teacher", "teacher.pt")
    scores = tracker("score", "student.pt", "--tracks", "a")
    assert scores["success"] > scores["box that never moves"]["success"] + 15 and scores["precision"] == 100
    boxes = tracker("track", "student.pt", "a.avi", 11, 61, 16, 16)
    assert len(boxes) == 20 and boxes[0] == [11, 61, 16, 16] and abs(boxes[-1][0] - 68) < 10
    assert tracker("train", "stills.pt", *common[2:], "--stills", "a/img", "--pairs", 32)["steps"] == 6
