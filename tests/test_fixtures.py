"""Caches and checkpoints of every released format open, replay the same views and resume.

`python tests/test_fixtures.py` makes the fixture of a new format. An existing one is never changed.
"""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import CLASSES, STUDENT, Command, at, cli, make_images, views

import logitcache
from logitcache.cache import manifest
from logitcache.cache.local import Local
from logitcache.training.output import checkpoints
from logitcache.training.step.optimization import Optimization

FIXTURES = Path(__file__).with_name("fixtures")
CURRENT = FIXTURES / f"format-{max(manifest.FORMAT, checkpoints.FORMAT)}"
# Small steps and no BatchNorm, so that another processor's rounding does not grow.
DISTILL = ["distill", "--student", "resnet10t", *STUDENT, "--output", "run", "--epochs", "3", "--val", "data"]
DISTILL += [
    "--set",
    "model_kwargs.norm_layer=groupnorm1",
    "--set",
    "opt=sgd",
    "--set",
    "lr=0.02",
    "--set",
    "eval_metric=loss",
]
DISTILL += ["--set", "model_ema_decay=0.5", "--set", "extra_objectives.contrastive.queue=12"]


def replayed():
    cache = logitcache.Cache()
    images, targets = (torch.cat(parts).numpy() for parts in zip(*(views(cache, n, img_size=16) for n in (0, 4))))
    return {"images": images, "targets": targets, "keys": list(cache.keys), **vars(cache.records(4))}


@pytest.fixture(params=sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def released(request, empty):
    if (request.param / "teacher/tokenizer.json").exists():
        pytest.importorskip("transformers")
    shutil.copytree(request.param, empty, dirs_exist_ok=True)


def test_the_cache_is_whole_and_replays_the_same_views(released):
    assert cli("check", "--all").json["views"] == 5 * 14
    now, then = replayed(), dict(np.load("expected.npz"))
    assert np.abs(now["images"].astype(int) - then.pop("images")).mean() < 1  # rounding, on another installation
    np.testing.assert_allclose(now["targets"], then.pop("targets"), atol=1e-5)
    for name, values in then.items():
        np.testing.assert_array_equal(now[name], values)
    assert cli("save", "--epochs", "6").json["new_records"] == 14


def test_the_checkpoint_resumes(released):
    assert "Resuming run at step 3" in cli(*DISTILL).stderr
    torch.testing.assert_close(
        load_file("run/model/model.safetensors"), load_file("expected.safetensors"), atol=1e-3, rtol=0
    )


if __name__ == "__main__":
    from text_image import make_text_image

    CURRENT.mkdir(parents=True)
    os.chdir(CURRENT)
    make_images("data", 10)
    ramp = np.linspace(0, 4095, 30 * 40).astype(np.uint16).reshape(30, 40)
    Image.fromarray(ramp).save("data/blue/deep.png")
    make_text_image("teacher")
    teacher = ["--teacher", "teacher", "--class-names", ",".join(CLASSES), "--set", "trust_teacher=true"]
    settings = ["--set", "embeddings=int8", "--set", "pixel_range=[0, 4095]"]
    cli("save", *teacher, "--data", "data", "--epochs", "5", "--topk", "2", *settings)
    make_images("data", 3, seed=1)
    cli("save", "--append")
    np.savez_compressed("expected.npz", **replayed())
    cli(*DISTILL, "--output", "calm")
    shutil.move("calm/model/model.safetensors", "expected.safetensors")
    Command(*DISTILL, "--set", "checkpoint_seconds=0", prepare=at(Optimization, "update", 4)).wait(-signal.SIGKILL)
    for folder in ("calm", "run/model"):
        shutil.rmtree(folder)
    for path in [*Path().glob("*.out"), *Path().glob("*.err"), Path("run/.lock")]:
        path.unlink()
    local = Local.read(Path("cache"))  # without the paths of the machine that made it
    for place in (local.data, local.teachers[0].place):
        place.absolute = place.relative
    local.write(Path("cache"))
