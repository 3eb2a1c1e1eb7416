"""Video files, from decoding to students that see or hear."""

import contextlib
import itertools
import json
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from clip_support import (
    COLOURS,
    HERTZ,
    PLAIN_PICTURE,
    PLAIN_SOUND,
    SMALL,
    contents,
    hearing,
    make_videos,
    number_of,
    replayed,
    save,
    seeing,
    soundfile,
    stamped,
    tone,
    write_scenes,
    write_video,
)
from servers import WebServer
from support import CLASSES, cli, plain_timm

import logitcache
from logitcache.data import samples
from logitcache.data.media import video

av = pytest.importorskip("av")
QUICK = ["--student", "resnet10t", *SMALL, "--set", "lr=0.01", "--set", "val_every=99", "--set", "recalibrate_bn=4"]


@pytest.fixture
def videos(empty):
    make_videos("data", 11)


def test_replay_gives_the_frames_and_samples_that_the_teachers_got(videos):
    eyes, ears = seeing(frames=3), hearing()
    save([eyes, ears], "video", epochs=5, aa="rand-m9", reprob=0.5, scale=(0.3, 1))
    for epoch in (4, 1):
        audio, frames, targets = replayed(epoch, batch_size=3)
        assert frames.shape == (11, 3, 3, 32, 32) and audio.shape == (11, 8000)
        assert len(contents(frames)) == 11 and contents(frames) <= contents(eyes.module.inputs)
        assert len(contents(audio)) == 11 and contents(audio) <= contents(ears.module.inputs)
        expected = (eyes.module(frames.float()).softmax(1) + ears.module(audio).softmax(1)) / 2
        torch.testing.assert_close(targets, expected, atol=1e-3, rtol=0)
    for options in ({"workers": 1, "batch_size": 11}, {"workers": 3, "batch_size": 2}):
        again = replayed(1, **options)
        assert torch.equal(again[0], audio) and torch.equal(again[1], frames)
    dataset = logitcache.Cache().dataset(1)
    assert all(torch.equal(dataset[n][0], frames[n]) for n in (10, 0, 6))


@pytest.mark.parametrize(
    ("name", "fps", "options"),
    [
        ("a.mp4", 30, {}),
        ("a.mp4", 7, {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mp4", 24, {"coding": {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}}),
        ("a.mov", None, {}),
        ("a.mkv", 25, {}),
        ("a.webm", 20, {"codec": "libvpx-vp9"}),
    ],
)
def test_frames_are_chosen_by_timestamp(empty, name, fps, options):
    generator = np.random.default_rng(0)
    times = np.arange(90) / fps if fps else np.append(0, generator.integers(10, 200, 89).cumsum()) / 1000
    write_video(name, [stamped(n) for n in range(90)], fps or 30, times=None if fps else times, **options)
    with open(name, "rb") as file:
        header = video.examine(file)
        assert header[:2] == (32, 64) and header.detail / 1000 == pytest.approx(times[-1] + 0.1, abs=0.11)
        for chosen in [*([n] for n in range(90)), [0, 1, 1, 30, 47, 89], list(range(90))]:
            got = video.frames(file, [times[n] + 0.004 for n in chosen], (16, 32))
            assert [number_of(frame) for frame in got] == chosen
        assert [number_of(frame) for frame in video.frames(file, [0, 999], (32, 64))] == [0, 89]


def test_frames_are_those_of_a_plain_pass_through_the_file(empty):
    blobs = np.random.default_rng(0).integers(0, 255, (8, 32, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    write_video("a.mp4", [blobs[:, n : n + 48] for n in range(80)], coding={"x264-params": "bframes=5:b-adapt=0"})
    with av.open("a.mp4") as container:
        every = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    with open("a.mp4", "rb") as file:
        for step in (2, 3, 7, 29):
            got = video.frames(file, [(n + 0.5) / 10 for n in range(1, 80, step)], (32, 48))
            np.testing.assert_array_equal(list(got), every[1::step])


@pytest.mark.parametrize(("degrees", "mirrored"), list(itertools.product((0, 90, 180, 270), (False, True))))
def test_frames_are_upright(empty, degrees, mirrored):
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:16, :16] = 255
    write_video("a.mp4", [stored] * 3, turn=(degrees, mirrored))
    upright = np.rot90(stored, degrees // 90)[:, :: -1 if mirrored else 1]
    with open("a.mp4", "rb") as file:
        assert video.examine(file)[:2] == upright.shape[:2]
        (frame,) = video.frames(file, [0.1], upright.shape[:2])
    assert np.abs(frame.astype(int) - upright).mean() < 3


@pytest.mark.parametrize(("name", "seconds", "late"), [("a.mp4", 1.5, 0), ("a.mp4", 8, 0.2), ("a.webm", 8, 0)])
def test_picture_and_sound_come_from_the_same_interval(empty, name, seconds, late):
    """The pitch tells the time, as the frames' numbers do."""
    times = np.arange(round(late * 16_000), seconds * 16_000) / 16_000
    sweep = (0.3 * np.sin(2 * np.pi * (400 * times + 200 * times**2))).astype(np.float32)
    codec = "libvpx-vp9" if name.endswith("webm") else "libx264"
    frames = [stamped(n) for n in range(round(25 * seconds))]
    write_video(f"data/{name}", frames, 25, sweep, codec=codec, sound_start=late)
    teacher = logitcache.Teacher(seeing().module, (32, 64), classes=CLASSES)
    save(teacher, "video", epochs=8, frames=5, **PLAIN_PICTURE, **PLAIN_SOUND)
    middles = set()
    for epoch in range(8):
        (audio,), (clip,), _ = replayed(epoch)
        numbers = [number_of(frame.permute(1, 2, 0)) for frame in clip]
        assert set(np.diff(numbers)) == {2, 3}
        hertz = np.abs(np.fft.rfft(audio[3000:5000] * torch.hann_window(2000), 16_000)).argmax()
        assert -0.005 <= (hertz - 400) / 400 - numbers[2] / 25 <= 1 / 25 + 0.005
        middles.add(numbers[2])
    assert len(middles) > 4


def test_all_frames_of_a_view_get_one_crop_and_one_set_of_operations(empty):
    for n in range(4):
        still = np.random.default_rng(n).integers(0, 255, (9, 12, 3), np.uint8).repeat(8, 0).repeat(8, 1)
        write_video(f"data/{n}.mp4", [still] * 10, coding={"qp": "0"})
    save(seeing(), "video", frames=3, reprob=1)
    first, second = replayed(0)[1], replayed(1)[1]
    assert torch.equal(first[:, 0], first[:, 2]) and not torch.equal(first, second)


@pytest.mark.slow
def test_a_student_learns_from_sound_what_its_teacher_saw(empty):
    """Every video has a scene of each class and no label, so only the right interval teaches the right tone."""
    for n, names in enumerate(2 * list(itertools.permutations(CLASSES))):
        write_scenes(f"data/{n}.mp4", names, seed=n)
    write_scenes("data/mute.mp4", CLASSES, sound=None)
    for n, name in enumerate(4 * CLASSES):
        Path("sounds", name).mkdir(parents=True, exist_ok=True)
        soundfile.write(f"sounds/{name}/{n}.wav", tone(HERTZ[name], 1, 16_000, seed=500 + n), 16_000)
    make_videos("val", 6, seed=1)
    write_scenes("val/red/quiet.mp4", ["red"], sound=None)
    assert save(seeing(), "video", epochs=32, frames=1, mix_prob=0, time_mask=0, freq_mask=0).samples == 13
    result = cli("distill", "-c", "video", "-c", "audio", *QUICK, "--epochs", 96, "--val", "val", "--output", "ears")
    assert "since the model hears: mute.mp4" in result.stderr and "red/quiet.mp4" in result.stderr
    assert result.json["top1"] == 100
    assert cli("eval", "--model", "ears", "--data", "sounds").json["top1"] > 90
    assert cli("predict", "--model", "ears", "--data", "val").json["skipped"] == ["red/quiet.mp4"]
    assert "is complete" in cli("distill", "-c", "ears/config.yaml").stderr
    short = cli("distill", "-c", "audio", *QUICK, "--epochs", "1", "--val", "sounds", "--output", "short").json
    assert short["loss"] == pytest.approx(cli("eval", "--model", "short", "--data", "sounds").json["loss"], abs=1e-4)


@pytest.mark.slow
def test_from_an_image_teacher_to_an_onnx_file_that_takes_frames(project):
    onnxruntime = pytest.importorskip("onnxruntime")
    make_videos("clips", 12)
    make_videos("held", 6, seed=1)
    source = [
        "-c",
        "video",
        "--teacher",
        "teacher",
        "--data",
        "clips",
        "--set",
        "clip_seconds=0.5",
        "--set",
        "frames=3",
    ]
    assert cli("plan", *source, "-j", 0).json["images"] == 12
    cli("save", *source, "--cache", "seen", "--epochs", 24, "--topk", 3, "-j", 0)
    _, frames, targets = replayed(0, "seen")
    by_frame = plain_timm("teacher", frames.flatten(0, 1)).log().unflatten(0, (12, 3))
    torch.testing.assert_close(targets, by_frame.mean(1).softmax(1), atol=1e-3, rtol=0)
    assert cli("check", "--cache", "seen", "-j", 0).json["error"] < 1e-3
    assert cli("eval", "-c", "video", "--model", "teacher", "--data", "held").json["top1"] == 100
    result = cli("distill", "-c", "video", *QUICK, "--cache", "seen", "--set", "frames=2", "--val", "held").json
    assert result["top1"] == 100
    cli("inspect", "--cache", "seen", "--html", "page.html")
    cli("export", "--model", result["model"], "--output", "s.onnx")
    (logits,) = onnxruntime.InferenceSession("s.onnx").run(None, {"frames": frames[:, :2].contiguous().numpy()})
    by_frame = plain_timm(result["model"], frames[:, :2].flatten(0, 1)).log().unflatten(0, (12, 2))
    torch.testing.assert_close(torch.from_numpy(logits).softmax(1), by_frame.mean(1).softmax(1), atol=1e-4, rtol=0)
    assert cli("eval", "--model", "s.onnx", "--data", "held").json["loss"] == pytest.approx(result["loss"], abs=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        ["-c", "sandwich", "-c", "auxiliary"],
        ["-c", "simclr"],
        ["-c", "prune", "--epochs", 4],
        ["--set", "hears=true", "-c", "moco"],
    ],
)
@pytest.mark.slow
def test_methods_train_on_clips(videos, settings):
    clips = ["-c", "video", "--set", "clip_seconds=0.5", "--model", "resnet10t", "--data", "data", "--val", "data"]
    learnt = ["--set", "score_learnt=true"]
    result = cli("train", "--epochs", 1, *settings, *clips, *SMALL).json
    assert np.isfinite(result["loss"])
    assert cli("eval", "--model", result["model"], "--data", "data", *learnt).json["loss"] == pytest.approx(
        result["loss"], abs=5e-3
    )


def test_webdataset_shards_give_the_same_views(videos):
    paths = sorted(Path("data").glob("*/*"))
    for shard in range(2):
        with tarfile.open(f"shard-{shard:03}.tar", "w") as archive:
            for path in paths[shard::2]:
                Path("about.json").write_text(json.dumps({"label": path.parent.name, "url": "x.mp4"}))
                archive.add(path, path.name)
                archive.add("about.json", f"{path.stem}.json")
    save(seeing(), "video", epochs=1)
    save(seeing(), "video", epochs=1, data="shard-{000..001}.tar", cache="other")
    (ours,), (theirs,) = logitcache.Cache().loader(), logitcache.Cache("other").loader()
    assert torch.equal(ours.video, theirs.video) and torch.equal(ours.labels, theirs.labels)


def test_videos_at_a_url_give_the_same_views(videos, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LOGITCACHE_SPOOL", str(Path("spool").absolute()))
    save(seeing(), "video", epochs=1)
    with tarfile.open("all.tar", "w") as archive:
        archive.add("data")
    with contextlib.closing(WebServer(Path.cwd())) as server:
        (ours,), (theirs,) = logitcache.Cache().loader(), logitcache.Cache(data=f"{server.url}/all.tar").loader()
    assert torch.equal(ours.video, theirs.video) and torch.equal(ours.audio, theirs.audio)


def test_videos_have_tags_too(empty):
    rows = ["path,tags"]
    for n in range(14):
        names = [name for place, name in enumerate(CLASSES) if (n % 7 + 1) >> place & 1]
        colour = np.max([COLOURS[name] for name in names], 0) + n
        write_video(f"{n}.mp4", [np.full((32, 32, 3), colour, np.uint8)] * 6)
        rows.append(f"{n}.mp4,{'|'.join(names)}")
    Path("videos.csv").write_text("\n".join(rows))
    teacher = seeing()
    teacher.module.register_forward_hook(lambda _, inputs, logits: logits - 4)
    assert save(teacher, "video", data="videos.csv", frames=2, mix_prob=0, **PLAIN_PICTURE).teacher_map == 100
    _, frames, targets = replayed(1)
    torch.testing.assert_close(targets, teacher.module(frames.float()).sigmoid(), atol=2e-3, rtol=0)
    result = cli(
        "distill", *QUICK, "--epochs", 16, "--val", "videos.csv", "--set", "score_learnt=true", "--output", "run"
    ).json
    assert (
        result["map"] > 90
        and cli("eval", "--model", "run", "--data", "videos.csv", "--set", "score_learnt=true").json["map"]
        == result["map"]
    )


def test_memory_does_not_grow_with_a_files_length(empty):
    make_videos("data", 2)
    save(seeing(), "video", cache="warm")  # so that no import is counted
    noise = np.random.default_rng(0).integers(0, 255, (7, 128, 128, 3), np.uint8)
    write_video("data/blue/long.mp4", [noise[n % 7] for n in range(600)], coding={"qp": "0", "preset": "ultrafast"})
    tracemalloc.start()
    assert save(seeing(), "video").samples == 3
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6e6 < Path("data/blue/long.mp4").stat().st_size / 2


def test_bad_files_are_listed_and_left_out_or_padded(empty):
    noise = list(np.random.default_rng(0).integers(0, 255, (40, 32, 32, 3), np.uint8))
    for name, options in {"a.mp4": {}, "b.mp4": {"movflags": "faststart"}, "c.mkv": {}}.items():
        write_video(path := Path(f"data/cut-{name}"), noise, **options)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    write_video("data/radio.mp4", [], sound=tone(HERTZ["red"], 1, 16_000))
    write_video("data/flash.mp4", noise[:1], 30)
    Path("data/list.mp4").write_text("ffconcat version 1.0\nfile brief.mp4\n")
    write_video("data/brief.mp4", [stamped(n) for n in range(3)])
    write_scenes("data/whole.mp4", CLASSES)
    teacher = logitcache.Teacher(seeing().module, (32, 64), classes=CLASSES)
    save(teacher, "video", frames=5, **PLAIN_PICTURE, **PLAIN_SOUND)
    segment = logitcache.Cache()._store.segments[0]
    expected = {"radio": "no picture track", "flash": "too short", "list": "not a video"}
    assert len(segment.skipped) == 6
    assert all(expected.get(Path(key).stem, "truncated") in why for key, why in segment.skipped.items()), (
        segment.skipped
    )
    brief = list(segment.samples.keys).index("brief.mp4")
    audio, frames, _ = replayed(0)
    assert [number_of(frame.permute(1, 2, 0)) for frame in frames[brief]] == [0, 1, 2, 2, 2]
    assert not audio[brief].any() and audio[1 - brief].any() and samples.is_silent(segment.samples.rows).sum() == 1
    assert "brief.mp4" in save(hearing(), "video", cache="heard").skipped


def test_probes_catch_a_decoder_that_drifts(videos, monkeypatch):
    save(seeing(), "video", epochs=1)
    assert cli("check", "--no-teacher", "-j", 0).json["pixels"] == "identical"

    converter = av.video.reformatter.VideoReformatter()

    class OtherColours:
        def reformat(self, frame, *arguments, **options):
            return converter.reformat(frame, *arguments, src_color_range="JPEG", **options)

    monkeypatch.setattr(av.video.reformatter, "VideoReformatter", OtherColours)
    (problem,) = cli("check", "--no-teacher", "-j", 0, status=3).json["problems"]
    assert "H.264 and AAC frame decoding" in problem["message"] and "sound" not in problem["message"]
