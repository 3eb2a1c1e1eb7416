"""Scoring hears and sees all of a long file."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from clip_support import COLOURS, HERTZ, Tones, hearing, predict, save, seeing, tone, train, write_sound, write_video
from support import CLASSES

import logitcache
from logitcache.scoring import clip_inputs

RATE = 16_000


def tagging(teacher, threshold):
    teacher.module.register_forward_hook(lambda _, inputs, logits: logits - threshold)
    return teacher


def recording(seconds, events, seed=0):
    """`events` has the start of 0.2 s of each class's tone."""
    waveform = np.random.default_rng(seed).normal(0, 0.001, round(seconds * RATE))
    for name, start in events.items():
        waveform[round(start * RATE) :][: RATE // 5] += tone(HERTZ[name], 0.2, RATE)
    return waveform


@pytest.mark.parametrize(("seconds", "start"), [(20, 0), (20, 3.4), (20.3, 20.1), (0.55, 0.35)])
def test_a_short_event_anywhere_gives_its_tag(empty, seconds, start):
    write_sound("a.wav", recording(seconds, {"green": start}))
    assert predict(tagging(hearing(), 13), "a.wav", task="multilabel")["a.wav"].tags == ["green"]


def test_an_exported_image_classifier_takes_a_lone_video(empty):
    write_video("a.mp4", [np.full((32, 32, 3), COLOURS["red"], np.uint8)] * 20)
    config = logitcache.PredictConfig(
        model=Path(__file__).parents[1] / "fixtures/models-0.2.0/float.onnx", data="a.mp4"
    )
    assert logitcache.predict(config) == logitcache.predict(config.model_copy(update={"device": "cpu"}))


def test_one_frame_of_a_video_gives_its_tag(empty):
    names = ["blue"] * 37 + ["red"] + ["blue"] * 41 + ["green"]
    write_video("a.mp4", [np.full((32, 32, 3), COLOURS[name], np.uint8) for name in names])
    found = predict(tagging(seeing(), 4), "a.mp4", task="multilabel", clip_seconds=0.8)
    assert sorted(found["a.mp4"].tags) == CLASSES


def test_one_class_is_the_mean_over_all_of_the_file_unless_clips_are_counted(empty):
    parts = np.stack([tone(HERTZ["red" if n % 3 else "blue"], 0.5, RATE, n) for n in range(10)])
    write_sound("a.wav", parts.ravel())
    logits = Tones(RATE)(torch.from_numpy(parts))
    for settings, expected in [
        ({}, logits.mean(0).softmax(0)),
        ({"clips": 4}, logits[::3].mean(0).softmax(0)),
        ({"clips": 4, "task": "multilabel"}, logits[::3].mean(0).sigmoid()),
    ]:
        got = predict(hearing(), "a.wav", **settings)["a.wav"]
        assert got.probabilities == pytest.approx(sorted(expected.tolist(), reverse=True), rel=1e-2)
        assert got.classes[0] == ("blue" if settings else "red")


@pytest.mark.parametrize("task", ["single", "multilabel"])
def test_a_result_does_not_depend_on_the_batch(empty, monkeypatch, task):
    for n, seconds in enumerate([0.3, 7, 0.5, 2.2, 11]):
        write_sound(f"data/{n}.wav", recording(seconds, {CLASSES[n % 3]: seconds - 0.25}, n))
    teacher = tagging(hearing(), 8)
    alone = [predict(teacher, f"data/{n}.wav", task=task)[f"{n}.wav"].probabilities for n in range(5)]
    monkeypatch.setattr(clip_inputs, "PIECE_BYTES", 100_000)
    for size in (1, 3, 64):
        together = predict(teacher, "data", task=task, batch_size=size)
        np.testing.assert_allclose([each.probabilities for each in together.values()], alone, rtol=1e-5)


def test_eval_and_the_trial_of_a_teacher_hear_short_events(empty, capsys):
    for n in range(48):
        write_sound(f"data/{CLASSES[n % 3]}/{n}.wav", recording(4, {CLASSES[n % 3]: 0.7}, n))
    teacher, settings = tagging(hearing(), 12), {"task": "multilabel", "clip_seconds": 0.5, "workers": 0}
    assert logitcache.evaluate(logitcache.EvalConfig(model=teacher, data="data", **settings)).map == 100
    save([teacher, tagging(hearing(8000), 11)], "audio", epochs=1, **settings)
    assert "where chance gets" not in capsys.readouterr().err


def test_validation_scores_as_eval_does_each_time(empty):
    for n in range(6):
        write_sound(f"data/{CLASSES[n % 3]}/{n}.wav", recording(0.5 + n, {CLASSES[n % 3]: 0.1}, n))
    result = train(val="data", score_learnt=True, task="multilabel", epochs=2, batch_size=4)
    scores = logitcache.evaluate(logitcache.EvalConfig(model=result.model, data="data", workers=0, score_learnt=True))
    assert scores.loss == pytest.approx(result.loss, abs=1e-4)


def test_memory_does_not_grow_with_the_length(empty, monkeypatch):
    monkeypatch.setattr(clip_inputs, "PIECE_BYTES", 1 << 18)
    teacher = hearing()
    teacher.module.register_forward_hook(lambda module, *_: module.inputs.clear())
    write_sound("short.wav", recording(1, {}))
    predict(teacher, "short.wav")  # so that no import is counted
    write_sound("long.wav", np.tile(tone(900, 1, RATE), 300))  # 19 MB of samples
    tracemalloc.start()
    predict(teacher, "long.wav", batch_size=8, out_of_band="ignore")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6


def test_default_epochs_that_would_leave_most_of_the_files_unused_are_refused(empty):
    for name in CLASSES:
        write_sound(f"data/{name}/a.wav", tone(HERTZ[name], 30, RATE))
    with pytest.raises(logitcache.ConfigError, match=r"93% of them unused. Give --epochs: about 300"):
        save(hearing(), "audio", epochs=None, clip_seconds=0.1)
    with pytest.raises(logitcache.ConfigError, match="Give --epochs"):
        train(epochs=None, clip_seconds=0.1)
    assert save(hearing(), "audio", epochs=1, clip_seconds=0.1).epochs == 1
