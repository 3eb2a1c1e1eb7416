"""Caches of sound and of video open and replay the same views, and runs on them go on with the same files.

`PYTHONPATH=tests python tests/clips/test_clip_fixtures.py` made those of the newest format. They are never changed.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from clip_support import SMALL, make_sounds, replayed, tone, train, write_hdr, write_scenes, write_sound, write_video
from support import cli

import logitcache
from logitcache.cache.local import Local
from logitcache.data.media import hdr
from logitcache.training.output.checkpoints import Checkpoints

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


def add_what_decoding_1_misreads(root, modality):
    """Five files."""
    sound = tone(900, 0.7, 16_000)
    if modality == "audio":
        write_sound(f"{root}/green/inverted.wav", np.stack([sound, -sound], 1))
        write_sound(f"{root}/blue/silent.wav", 0 * sound)
        for extension in ("m4a", "aac", "webm"):
            write_video(f"{root}/green/memo.{extension}", [], sound=sound)
    else:
        write_hdr(f"{root}/red/pq.mp4", (0.55, 0.4, 0.3), hdr.PQ)
        write_hdr(f"{root}/blue/hlg.mp4", (0.3, 0.4, 0.7), hdr.HLG)
        write_scenes(f"{root}/green/inverted.mp4", ["green"], 0.7, sound=np.stack([sound, -sound]))
        write_scenes(f"{root}/red/a.avi", ["red"], codec="mpeg4", sound_codec="mp2")
        write_scenes(f"{root}/blue/a.ts", ["blue"])


@pytest.mark.parametrize("number", [2, 3])
@pytest.mark.parametrize("modality", ["audio", "video"])
def test_the_cache_is_whole_and_replays_the_same_views(empty, modality, number):
    pytest.importorskip("av")
    shutil.copytree(FIXTURES / f"{modality}-format-{number}", empty, dirs_exist_ok=True)
    if number == 2:
        add_what_decoding_1_misreads("data", modality)
    assert cli("check", "--all", "-j", 0).json["views"] == 5 * FILES
    now, then = contents(), dict(np.load("expected.npz"))
    assert now.keys() == then.keys() and now["keys"] == list(then["keys"])
    np.testing.assert_allclose(now["targets"], then["targets"], atol=1e-5)
    np.testing.assert_allclose(now["audio"], then["audio"], atol=2e-3)  # rounding, on another installation
    if modality == "video":
        assert np.abs(now["video"].astype(int) - then["video"]).mean() < 1
    assert cli("save", "--epochs", 6, "-j", 0).json["new_records"] == FILES


def test_a_run_that_names_no_decoding_goes_on_with_its_files_and_its_validation(empty):
    pytest.importorskip("av")
    for root, seed in (("data", 0), ("val", 1)):
        make_sounds(root, 6, seed)
        add_what_decoding_1_misreads(root, "audio")
    write_sound("val/red/long.wav", np.append(tone(2100, 1, 16_000), tone(300, 4, 16_000)))
    assert train(val="val", clip_decoding=1).validation_images == 7
    checkpoints = Checkpoints(Path("run/checkpoints"))
    state = checkpoints.newest()
    del state["identity"]["clip_decoding"], state["scored_clips"]
    checkpoints.write(state["serial"], state, ())
    for epochs in (2, 3):
        assert train(val="val", epochs=epochs).validation_images == 7
        assert checkpoints.newest()["scored_clips"] == 4
    assert train(val="val", output="new", score_learnt=True).validation_images == 12


if __name__ == "__main__":
    torch.set_num_threads(1)
    for modality in ("audio", "video"):
        (folder := FIXTURES.absolute() / f"{modality}-format-3").mkdir()
        os.chdir(folder)
        add_what_decoding_1_misreads("data", modality)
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
