"""Caches of sound and of video in format 2 open, and replay the same views.

`PYTHONPATH=tests python tests/clips/test_clip_fixtures.py` made the fixtures. They are never changed.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from clip_support import SMALL, make_sounds, make_videos, replayed
from support import cli

import logitcache
from logitcache.cache.local import Local

FIXTURES = Path(__file__).parents[1] / "fixtures"
FILES = 5


def contents():
    audio, video, targets = replayed(4)
    pictures = {} if video is None else {"video": video[..., ::2, ::2].numpy()}
    return {
        "audio": audio[:, ::7].numpy(),
        "targets": targets.numpy(),
        "keys": list(logitcache.Cache().keys),
        **pictures,
    }


@pytest.mark.parametrize("modality", ["audio", "video"])
def test_the_cache_is_whole_and_replays_the_same_views(empty, modality):
    if modality == "video":
        pytest.importorskip("av")
    shutil.copytree(FIXTURES / f"{modality}-format-2", empty, dirs_exist_ok=True)
    assert cli("check", "--all", "-j", 0).json["views"] == 5 * FILES
    now, then = contents(), dict(np.load("expected.npz"))
    assert now.keys() == then.keys() and now["keys"] == list(then["keys"])
    np.testing.assert_allclose(now["targets"], then["targets"], atol=1e-5)
    np.testing.assert_allclose(now["audio"], then["audio"], atol=2e-3)  # rounding, on another installation
    if modality == "video":
        assert np.abs(now["video"].astype(int) - then["video"]).mean() < 1
    assert cli("save", "--epochs", 6, "-j", 0).json["new_records"] == FILES


if __name__ == "__main__":
    torch.set_num_threads(1)
    for modality, make in {"audio": make_sounds, "video": make_videos}.items():
        (folder := FIXTURES.absolute() / f"{modality}-format-2").mkdir()
        os.chdir(folder)
        make("data", FILES)
        clips = ["-c", modality, "--data", "data", "--set", "clip_seconds=0.5"]
        frames = ["--set", "frames=3"] if modality == "video" else []
        cli("train", *clips, *SMALL, *frames, "--model", "resnet10t", "--epochs", 20, "--output", "run")
        shutil.move("run/model", "teacher")
        shutil.rmtree("run")
        cli("save", *clips, "--teacher", "teacher", "--epochs", 5, "--topk", 2, "--set", "trust_teacher=true")
        np.savez_compressed("expected.npz", **contents())
        local = Local.read(Path("cache"))  # without the paths of the machine that made it
        for place in (local.data, local.teachers[0].place):
            place.absolute = place.relative
        local.write(Path("cache"))
