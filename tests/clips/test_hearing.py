"""No sound is lost: not to its channels, not for being silent, and not outside a model's band."""

import numpy as np
import pytest
from clip_support import HERTZ, hearing, make_sounds, predict, replayed, save, tone, train, write_sound, write_video
from support import CLASSES

import logitcache
from logitcache.data.media import band, channels

ONE, TWO, THREE = (tone(hertz, 0.5, 16_000, seed) for seed, hertz in enumerate(HERTZ.values()))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([ONE, -ONE], ONE),
        ([-0.9 * ONE, ONE], 0.95 * ONE),
        ([ONE, 0.3 * TWO - 0.5 * ONE], 0.75 * ONE + 0.15 * TWO),
        ([ONE, -ONE, 3 * THREE, 0 * ONE, TWO, -TWO], (2 * ONE + 2 * TWO + 3 * THREE) / 6),
        ([ONE, -ONE, -ONE, ONE], ONE),
        ([ONE, TWO], (ONE + TWO) / 2),
        ([ONE, 0 * ONE], ONE / 2),
        ([0 * ONE, 0 * ONE], 0 * ONE),
    ],
)
def test_no_channel_cancels_another(given, expected):
    blocks = np.array_split(np.stack(given), 3, axis=1)
    np.testing.assert_allclose(np.concatenate(channels.mono(blocks, 2)), expected, atol=2e-3)


def test_inverted_channels_are_heard_in_views_and_in_scoring(empty):
    write_sound("data/a.wav", np.stack([TWO, -TWO], 1))
    write_video("data/b.m4a", [], sound=np.stack([TWO, -TWO, 0 * TWO, 0 * TWO, TWO, -TWO]))
    write_video("videos/a.mp4", [np.zeros((32, 32, 3), np.uint8)] * 5, sound=np.stack([TWO, -TWO]))
    for data, modality, count in (("data", "audio", 2), ("videos", "video", 1)):
        assert [each.classes[0] for each in predict(hearing(), data, modality=modality).values()] == ["green"] * count
        save(hearing(), modality, data=data, cache=modality, epochs=1, augment="plain")
        assert replayed(0, modality)[0].std(1).min() > 0.1


@pytest.mark.parametrize("modality", ["audio", "video"])
def test_silence_is_a_class_and_gets_a_prediction(empty, modality):
    for n in range(4):
        name, waveform = ("quiet", np.zeros(8000 + 800 * n, np.float32)) if n % 2 else ("loud", ONE / (n + 1))
        if modality == "audio":
            write_sound(f"data/{name}/{n}.wav", waveform)
        else:
            write_video(f"data/{name}/{n}.mp4", [np.zeros((32, 32, 3), np.uint8)] * 5, sound=waveform)
    result = train(modality=modality, hears=modality == "video", val="data", score_learnt=True)
    found = predict(result.model, "data")
    assert result.validation_images == len(found) == 4
    assert all(sorted(each.classes) == ["loud", "quiet"] for each in found.values())


def test_sound_outside_the_band_is_told_from_sound_that_only_reaches_beyond_it():
    rate, generator = 96_000, np.random.default_rng(0)
    times, white = np.arange(2 * rate) / rate, generator.normal(0, 0.1, 2 * rate)

    def steady(hertz):
        return np.sin(2 * np.pi * hertz * times) / 4

    def outside(waveform):
        return band.outside([waveform.astype(np.float32)], rate, 16_000)

    calls = steady(30_000) * (times % 0.5 < 0.008)
    assert outside(steady(9000) + white / 10) == pytest.approx(9000, abs=100)
    assert outside(steady(30_000) / 5 + steady(50)) == pytest.approx(30_000, abs=100)
    assert outside(calls / 2 + steady(1000) + white / 30) == pytest.approx(30_000, abs=300)
    assert outside(steady(12) + white / 30) == pytest.approx(12, abs=1)
    rumble, clicks = np.cumsum(white) / 300, white * (times % 0.5 < 0.002)
    for harmless in (white, rumble, clicks, 0 * white, white / 1e3, steady(60), steady(900) + steady(15_700)):
        assert outside(harmless) is None


def test_a_class_above_the_band_stops_each_command_until_a_setting_decides(empty):
    make_sounds("data", 6)
    for n in range(3):
        write_sound(f"data/red/call{n}.wav", tone(40_000, 0.5, 250_000, n), 250_000)
    for command in (
        train,
        lambda: save(hearing(), "audio"),
        lambda: save(hearing(), "audio", decode_rate=96_000),
        lambda: save(hearing(96_000), "audio", decode_rate=16_000),
        lambda: predict(hearing(), "data/red/call0.wav"),
        lambda: logitcache.evaluate(logitcache.EvalConfig(model=hearing(), data="data", workers=0)),
    ):
        with pytest.raises(logitcache.ConfigError, match=r"call0.* above 8,000 Hz.*sample_rate=96000.*out_of_band"):
            command()
    assert len(predict(hearing(), "data", out_of_band="ignore")) == 9
    assert sorted(predict(train(sample_rate=96_000).model, "data")["red/call0.wav"].classes) == CLASSES
    save(hearing(96_000), "audio", epochs=1)
    student = {"student": "test_resnet", "pretrained": False, "workers": 0, "sample_rate": 16_000}
    with pytest.raises(logitcache.ConfigError, match="sample_rate=96000"):
        logitcache.distill(logitcache.DistillConfig(**student))
