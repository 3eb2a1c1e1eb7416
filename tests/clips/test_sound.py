"""Sound files, from decoding to the exported student."""

import io
import json
import shutil
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from clip_support import HERTZ, PLAIN_SOUND, SMALL, contents, hearing, make_sounds, replayed, save, soundfile, tone
from support import CLASSES, cli, everything_in, flip_bit, make_images, make_teacher

import logitcache
from logitcache.cache.manifest import Manifest
from logitcache.config.data import DataConfig
from logitcache.data import discovery
from logitcache.data.media import sound
from logitcache.data.media.decode import Header, Undecodable
from logitcache.models import fronts
from logitcache.replay import clip_render
from logitcache.scoring import clip_inputs

AUDIO = ["-c", "audio", "--set", "clip_seconds=0.5"]


@pytest.fixture
def sounds(empty):
    make_sounds("data", 21)


def test_replay_gives_the_samples_that_the_teacher_heard(sounds):
    teacher = hearing()
    assert save(teacher, "audio", epochs=5, views_per_decode=4).samples == 21
    assert Manifest.read(Path("cache")).format == 3
    heard = contents(teacher.module.inputs)
    for epoch in (4, 0):
        audio, video, targets = replayed(epoch, batch_size=5, decoded_mb=0)
        assert audio.shape == (21, 8000) and video is None
        assert len(contents(audio)) == 21 and contents(audio) <= heard
        torch.testing.assert_close(targets, teacher.module(audio).softmax(1), atol=1e-3, rtol=0)
    assert torch.equal(replayed(0, batch_size=8, workers=2)[0], audio)
    dataset = logitcache.Cache().dataset(0)
    assert all(torch.equal(dataset[n][0], audio[n]) for n in (20, 3, 11))


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 44_100), ("a.flac", 8000), ("a.ogg", 22_050), ("a.mp3", 48_000)])
def test_an_excerpt_is_the_mean_of_the_channels_at_the_right_time(empty, name, rate):
    def sweep(times):
        return 0.4 * np.sin(2 * np.pi * (200 * times + 40 * times**2))

    signal = sweep(np.arange(4 * rate) / rate)
    soundfile.write(name, np.stack([1.5 * signal, 0.5 * signal], 1), rate)
    with open(name, "rb") as file:
        for start, got in zip((0.05, 2.34), sound.excerpts(file, [0.05, 2.34], 0.5, 16_000)):
            assert np.abs(got - sweep(start + np.arange(8000) / 16_000)).max() < 0.03
        assert not sound.excerpts(file, [3.9], 0.5, 16_000)[0][1700:].any()


def test_gain_shift_and_masks_follow_their_formulas():
    low, high = (0.3 * np.sin(2 * np.pi * hertz * np.arange(8000) / 16_000, dtype=np.float32) for hertz in (302, 2102))
    mel = np.log1p(np.array([[2000, 2200]]) / 700) / np.log1p(8000 / 700)
    expected = 2 * np.roll(low, 800)
    expected[4000:6000] = 0
    got = clip_render.augment_sound(low + high, 16_000, 2, 0.1, np.array([[0.5, 0.75]]), mel)
    np.testing.assert_allclose(got, expected, atol=1e-3)


def test_mixup_adds_the_two_waveforms(sounds):
    save(hearing(), "audio", cache="plain", **PLAIN_SOUND)
    save(hearing(), "audio", **PLAIN_SOUND | {"mix_prob": 1})
    plain, (batch,) = replayed(1, "plain")[0], logitcache.Cache().loader(1)
    assert (batch.partners != batch.samples).sum() > 15
    torch.testing.assert_close(batch.audio, plain[batch.partners].lerp(plain[batch.samples], batch.mix_ratio[:, None]))


def test_each_teacher_hears_the_same_waveform_at_its_own_rate(sounds):
    slow, fast = hearing(8000), hearing(32_000)
    save([slow, fast], "audio", epochs=1)
    assert logitcache.Cache().sample_rate == 32_000
    expected = [torch.from_numpy(sound.resampled(view.numpy(), 32_000, 8000)) for view in replayed(0)[0]]
    assert contents(expected) <= contents(slow.module.inputs)


def test_log_mel_is_that_of_transformers():
    tools = pytest.importorskip("transformers.audio_utils")
    front, waveform = fronts.LogMel(16_000, 8000, (40, 50), (1.0,), (2.0,)), tone(900, 0.5, 16_000)
    filters = tools.mel_filter_bank(257, 40, 0, 8000, 16_000)
    mel = tools.spectrogram(
        np.pad(waveform, 176), tools.window_function(512), 512, 160, power=2, center=False, mel_filters=filters
    )
    np.testing.assert_allclose(front(torch.from_numpy(waveform)[None])[0, 0], (np.log(mel + 1e-5) - 1) / 2, atol=2e-3)


def test_bad_files_are_listed_and_left_out(sounds):
    whole = np.random.default_rng(0).normal(0, 0.1, 64_000)
    for extension in ("wav", "flac", "ogg", "mp3", "aiff"):
        soundfile.write(path := Path(f"data/red/cut.{extension}"), whole, 16_000)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    soundfile.write("data/red/click.wav", whole[:100], 16_000)
    soundfile.write("data/red/nan.wav", np.append(whole, np.nan), 16_000, "FLOAT")
    Path("data/red/empty.wav").touch()
    Path("data/red/text.mp3").write_text("no sound")
    soundfile.write(piped := Path("data/red/piped.wav"), whole, 16_000)
    piped.write_bytes(piped.read_bytes()[:40] + b"\xff" * 4 + piped.read_bytes()[44:])  # a size that is not stated
    with pytest.raises(logitcache.LogitcacheError, match="drop --strict"):
        save(hearing(), "audio", strict=True)
    assert save(hearing(), "audio").samples == 22
    reasons = logitcache.Cache()._store.segments[0].skipped
    expected = {"click": "too short", "nan": "not finite", "empty": "empty", "text": "not sound"}
    assert len(reasons) == 9
    assert all(expected.get(Path(key).stem, "truncated") in reason for key, reason in reasons.items()), reasons


def test_a_short_file_is_padded_with_silence(sounds):
    save(hearing(), "audio", **PLAIN_SOUND)
    view = replayed(0)[0][list(logitcache.Cache().keys).index("blue/0-0.wav")]
    np.testing.assert_array_equal(view, np.pad(soundfile.read("data/blue/0-0.wav", dtype="float32")[0], (0, 3200)))


@pytest.mark.parametrize("kind", ["tar", "zip", "csv", "parquet", "sequence"])
def test_every_source_gives_the_same_views(sounds, kind):
    paths, data = sorted(Path("data").glob("*/*")), f"data.{kind}"
    if kind in ("tar", "zip"):
        shutil.make_archive("data", kind, "data")
    elif kind == "csv":
        Path(data).write_text("cover,file,label\n" + "".join(f"x.jpg,{p},{p.parent.name}\n" for p in paths))
    elif kind == "parquet":
        arrow = pytest.importorskip("pyarrow")
        rows = [{"image": b"cover", "audio": {"bytes": p.read_bytes()}, "label": p.parent.name} for p in paths]
        pytest.importorskip("pyarrow.parquet").write_table(arrow.Table.from_pylist(rows), data)
    else:
        data = [{"audio": path.read_bytes(), "label": path.parent.name} for path in paths]
    save(hearing(), "audio", epochs=1)
    save(hearing(), "audio", epochs=1, data=data, cache="other")
    (ours,), (theirs,) = logitcache.Cache().loader(), logitcache.Cache("other", data).loader()
    assert torch.equal(ours.audio, theirs.audio) and torch.equal(ours.labels, theirs.labels)


@pytest.mark.slow
@pytest.mark.parametrize("data", ["data", "data.tar", "data.zip"])
def test_memory_does_not_grow_with_a_files_length(empty, data, monkeypatch):
    monkeypatch.setattr(clip_inputs, "PIECE_BYTES", 1 << 20)
    make_sounds("data", 3)
    save(hearing(), "audio", cache="warm")  # so that no import is counted
    soundfile.write("data/red/long.wav", np.tile(tone(2100, 1, 16_000), 1000), 16_000)  # 32 MB
    with tarfile.open("data.tar", "w") as tar, zipfile.ZipFile("data.zip", "w") as archive:
        for path in Path("data").glob("*/*"):
            tar.add(path)
            archive.write(path)
    tracemalloc.start()
    assert save(hearing(), "audio", data=data, out_of_band="ignore").samples == 4  # that check holds a whole minute
    replayed(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6


def test_a_long_file_that_changes_is_noticed(empty):
    make_sounds("data", 3)
    soundfile.write("data/red/long.wav", np.tile(tone(2100, 1, 16_000), 200), 16_000)
    save(hearing(), "audio")
    cache = logitcache.Cache()
    list(cache.loader(0))
    flip_bit("data/red/long.wav")
    with pytest.raises(logitcache.CacheError, match=r"long\.wav .* has changed"):
        list(cache.loader(1))


def test_probes_catch_a_decoder_that_drifts(sounds, monkeypatch):
    save(hearing(), "audio")
    assert cli("check", "--no-teacher").json["pixels"] == "identical"
    read = soundfile.SoundFile.read

    def late(self, *arguments, **options):
        return np.roll(read(self, *arguments, **options), self.format == "MP3", 0)

    monkeypatch.setattr(soundfile.SoundFile, "read", late)
    (problem,) = cli("check", "--no-teacher", status=3).json["problems"]
    assert "in: MP3 sound decoding, MP3 sound seeking." in problem["message"] and "libsndfile" in problem["message"]
    assert "MP3" in cli("distill", "--student", "resnet10t", *SMALL, status=3).stderr


@pytest.mark.slow
def test_from_labels_to_an_onnx_file_that_takes_a_waveform(sounds):
    onnxruntime = pytest.importorskip("onnxruntime")
    make_sounds("val", 12, seed=1)
    make_teacher("pictures", 5)
    quick = ["--val", "val", "--set", "lr=0.01", "--set", "val_every=99"]
    taught = cli(
        "train", *AUDIO, *SMALL, *quick, "--model", "pictures", "--data", "data", "--epochs", 20, "--output", "t"
    )
    assert taught.json["top1"] > 90 and "21 sounds, 3 classes" in taught.stderr
    assert cli("plan", "-c", "audio", "--teacher", "t", "--data", "data", "--student", "resnet10t").json["images"] == 21
    cli("save", "-c", "audio", "--teacher", "t", "--data", "data", "--epochs", 24, "-j", 0)
    assert cli("check", "-j", 0).json["error"] < 1e-3
    student = ["--student", "resnet10t", "--set", "sample_rate=8000", "--epochs", 72]
    result = cli("distill", *SMALL, *quick, *student, "--output", "s").json
    assert result["top1"] > 90
    assert cli("eval", "--model", "s", "--data", "val").json["loss"] == pytest.approx(result["loss"], abs=1e-4)
    assert (
        cli("predict", "--model", "s", "--data", "val/green/1-1.flac").json["predictions"][0]["classes"][0] == "green"
    )
    assert "hflip" not in cli("inspect", "--html", "page.html").json["recipe"]
    assert Path("page.html").read_text().count("<audio") == 64  # 32 views, and the rows of neighbours

    cli("export", "--model", "s", "--output", "s.onnx")
    session = onnxruntime.InferenceSession("s.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["clip"])["sample_rate"] == 8000
    (logits,) = session.run(None, {"waveform": np.stack([tone(HERTZ[name], 0.5, 8000) for name in CLASSES])})
    assert logits.argmax(1).tolist() == [0, 1, 2]
    assert cli("eval", "--model", "s.onnx", "--data", "val").json["loss"] == pytest.approx(result["loss"], abs=1e-3)
    int8 = ["--int8", "--data", "val", "--set", "allow_unjudged=true"]
    assert cli("export", "--model", "s", "--output", "int8.onnx", *int8).json["top1"] > 90
    files = cli("compare", "--model", "s.onnx", "--model", "int8.onnx", "--data", "val", "--set", "timing_seconds=0.01")
    assert files.json["models"][0]["top1"] == result["top1"]


def test_a_live_teacher_gives_the_cached_student(sounds):
    teacher = hearing()
    save(teacher, "audio")
    settings = {"student": "test_resnet", "img_size": 32, "workers": 0, "val": "data", "opt": "sgd", "lr": 0.01}
    settings |= {"pretrained": False, "epochs": 2, "label_weight": 0, "score_learnt": True}
    cached = logitcache.distill(logitcache.DistillConfig(output="cached", **settings))
    live = logitcache.distill(logitcache.DistillConfig(output="live", live=True, teacher=teacher, **settings))
    assert live.loss == pytest.approx(cached.loss, abs=2e-3)


def test_the_score_of_a_long_file_averages_evenly_spaced_clips(empty):
    parts = [tone(HERTZ[name], 0.5, 16_000) for name in ("blue", "red", "red", "green")]
    soundfile.write("long.wav", np.concatenate(parts), 16_000, "FLOAT")
    teacher = hearing()
    config = logitcache.PredictConfig(model=teacher, data="long.wav", clip_seconds=0.5)
    (prediction,) = logitcache.predict(config).predictions
    expected = teacher.module(torch.from_numpy(np.stack(parts))).mean(0).softmax(0).sort(descending=True).values
    assert prediction.classes[0] == "red" and prediction.probabilities == pytest.approx(expected.tolist(), rel=1e-3)


def test_settings_that_do_not_fit_the_data_are_refused(sounds):
    make_images("photos", 6)
    make_teacher("pictures", CLASSES)
    save(hearing(), "audio")
    before = everything_in(".")
    fresh = ["resnet10t", "--no-pretrained"]
    train, distill = ["train", "--model", *fresh, "--data"], ["distill", "--student", *fresh]
    for words, message in [
        ([*train, "data"], "add -c audio"),
        ([*train, "data", *AUDIO, "--set", "hflip=0.5"], "hflip is for pictures"),
        ([*train, "data", *AUDIO, "--set", "frames=4"], "takes no frames"),
        ([*train, "data", *AUDIO, "--set", "render=device"], "is for images"),
        ([*train, "photos", "--set", "gain_db=3"], "gain_db is for clips"),
        ([*train, "photos", "--set", "sample_rate=8000"], "sample_rate is for clips"),
        ([*distill, "--set", "sample_rate=32000"], "decode_rate=32000"),
        (["save", *AUDIO, "--teacher", "pictures", "--data", "data", "--cache", "new"], "pictures, not sound"),
        (["predict", "--model", "pictures", "--data", "data/blue/0-0.wav"], "pictures, not sound"),
    ]:
        assert message in cli(*words, status=2).stderr
    assert "clip_seconds: the cache has 0.5" in cli(*distill, "--set", "clip_seconds=1", status=3).stderr
    assert (
        "modality: the cache has audio"
        in cli("check", "-c", "video", "--no-teacher", status=3).json["problems"][0]["message"]
    )
    assert {path: data for path, data in everything_in(".").items() if data} == {p: d for p, d in before.items() if d}


def test_an_mp3_file_that_does_not_state_its_length_is_whole_or_listed():
    def without_length(**options):
        noise = np.random.default_rng(0).normal(0, 0.2, 44_100)
        soundfile.write(buffer := io.BytesIO(), np.append(noise, noise.repeat(3) * 0), 44_100, format="MP3", **options)
        data = buffer.getvalue()
        return io.BytesIO(data[data.index(b"\xff\xfb", 4) :])  # the first frame states it

    constant = without_length(bitrate_mode="CONSTANT", compression_level=0.5)
    assert sound.examine(constant).detail == pytest.approx(Header.of_clip(0, 0, 4, has_sound=True).detail, rel=0.03)
    with pytest.raises(Undecodable, match=r"length is not stated.*ffmpeg"):
        sound.examine(without_length())


def test_rules_for_images_do_not_reach_sounds(sounds):
    shutil.copy("data/blue/0-0.wav", "data/blue/0-0_mask.wav")
    assert "blue/0-0_mask.wav" in discovery.find(Path("data"), DataConfig(modality="audio")).listings[0].keys
    np.savez("waves.npz", x=np.zeros((4, 1, 8000)))
    for arrays in (Path("waves.npz"), [np.zeros(8000)]):
        with pytest.raises(logitcache.ConfigError, match="For audio"):
            discovery.find(arrays, DataConfig(modality="audio"))
