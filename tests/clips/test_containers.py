"""The containers that FFmpeg reads give the right frames and sound at the right times."""

from pathlib import Path

import numpy as np
import pytest
from clip_support import (
    HERTZ,
    hearing,
    number_of,
    predict,
    replayed,
    save,
    seeing,
    stamped,
    tone,
    write_hdr,
    write_scenes,
    write_sound,
    write_video,
)

from logitcache.config.data import DataConfig
from logitcache.data import discovery, samples
from logitcache.data.media import hdr, modalities, sound_tracks, video
from logitcache.data.media.decode import Undecodable

pytest.importorskip("av")
RATE = 48_000


def sweep(seconds):
    """Its pitch is 400 Hz, plus 400 for each second."""
    times = np.arange(seconds * RATE) / RATE
    return (0.3 * np.sin(2 * np.pi * (400 * times + 200 * times**2))).astype(np.float32)


def time_of(excerpt):
    """Of the middle of an excerpt of the sweep, at 16,000 Hz."""
    return np.abs(np.fft.rfft(excerpt * np.hanning(len(excerpt)), 16_000)).argmax() / 400 - 1


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.m4a", "aac"),
        ("a.m4a", "alac"),
        ("a.aac", "aac"),
        ("a.mp4", "aac"),
        ("a.webm", "libopus"),
        ("a.mka", "flac"),
        ("a.wma", "wmav2"),
        ("a.ac3", "ac3"),
        ("a.mp2", "mp2"),
        ("a.wv", "wavpack"),
        ("a.ts", "aac"),
    ],
)
def test_sound_files(empty, name, codec):
    write_video(name, [], sound=sweep(4), rate=RATE, sound_codec=codec)
    starts = [0, 0.1, 0.3, 1.7, 1.8, 3.7]
    with open(name, "rb") as file:
        got = modalities.excerpts("audio", file, starts, 0.2, 16_000, 2)
    assert [time_of(excerpt) - 0.1 for excerpt in got] == pytest.approx(starts, abs=0.05)
    assert all(excerpt[1600:].std() > 0.15 for excerpt in got)
    write_video(f"data/{name}", [], sound=tone(HERTZ["green"], 1, RATE), rate=RATE, sound_codec=codec)
    assert predict(hearing(), "data")[name].classes[0] == "green"
    assert predict(hearing(), f"data/{name}")[name].classes[0] == "green"


@pytest.mark.parametrize(
    ("name", "codec", "sound_codec", "coding"),
    [
        ("a.avi", "mpeg4", "mp2", {}),
        ("a.avi", "mpeg4", "pcm_s16le", {"bf": "2"}),
        ("a.avi", "libx264", "ac3", {}),
        ("a.wmv", "wmv2", "wmav2", {}),
        ("a.flv", "libx264", "aac", {}),
        ("a.mpg", "mpeg2video", "mp2", {"bf": "2"}),
        ("a.ts", "libx264", "aac", {}),
        ("a.mts", "mpeg2video", "ac3", {"bf": "2"}),
        ("a.3gp", "mpeg4", "aac", {}),
    ],
)
def test_videos(empty, name, codec, sound_codec, coding):
    pictures = [stamped(n) for n in range(75)]
    write_video(name, pictures, 25, sweep(3), RATE, codec=codec, sound_codec=sound_codec, coding=coding)
    with open(name, "rb") as file:
        header = video.examine(file)
        assert header[:2] == (32, 64) and header.detail - samples.HAS_SOUND == pytest.approx(3000, abs=45)
        for chosen in [*([n] for n in range(75)), [0, 1, 1, 30, 47, 74], list(range(75))]:
            got = video.frames(file, [(n + 0.5) / 25 for n in chosen], (16, 32))
            assert [number_of(frame) for frame in got] == chosen
        starts = [0.1, 0.3, 1.2, 2.6]
        heard = modalities.excerpts("video", file, starts, 0.2, 16_000, 2)
    assert [time_of(excerpt) - 0.1 for excerpt in heard] == pytest.approx(starts, abs=0.1)
    assert all(excerpt.std() > 0.15 for excerpt in heard)


@pytest.mark.parametrize(("name", "options"), [("a.m4a", {}), ("a.m4a", {"movflags": "faststart"}), ("a.webm", {})])
def test_a_cut_sound_file_is_noticed(empty, name, options):
    write_video(path := Path(name), [], sound=sweep(4), rate=RATE, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with path.open("rb") as file, pytest.raises(Undecodable, match="truncated"):
        sound_tracks.examine(file)


def test_a_video_is_no_second_sample_beside_its_own_sound(empty):
    for name in ("x/a.wav", "x/audio/b.wav"):
        write_sound(f"data/{name}", tone(300, 0.2, 16_000))
    for name in ("x/a.mp4", "x/video/b.mp4", "y/a.mp4"):
        write_scenes(f"data/{name}", ["red"], 0.2)
    (listing,) = discovery.find(Path("data"), DataConfig(modality="audio")).listings
    assert sorted(listing.keys) == ["x/a.wav", "x/audio/b.wav", "y/a.mp4"]


def pq(light):
    root = (203 * light / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * root) / (1 + 18.6875 * root)) ** 78.84375


def hlg(light):
    shown = 203 * light / 1000
    scene = shown * (shown @ [0.2627, 0.678, 0.0593]) ** (-1 / 6)
    high = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), high)


@pytest.mark.parametrize(("curve", "encode"), [(hdr.PQ, pq), (hdr.HLG, hlg)])
def test_hdr_frames_have_the_colours_of_srgb(empty, curve, encode):
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    for colour in [(118, 118, 118), (20, 20, 20), (60, 90, 200), (200, 70, 70), (255, 255, 255)]:
        light = ((np.array(colour) / 255 + 0.055) / 1.055) ** 2.4
        write_hdr("data/a.mp4", encode(to_bt2020 @ light), curve)
        with open("data/a.mp4", "rb") as file:
            (frame,) = video.frames(file, [0.1], (16, 16))
        assert frame[8, 8].tolist() == pytest.approx(colour, abs=7)
    for decoding, white in ((2, 249), (1, 148 if curve == hdr.PQ else 191)):
        save(seeing(), "video", cache=str(decoding), epochs=1, frames=1, augment="plain", clip_decoding=decoding)
        assert replayed(0, str(decoding))[1].float().mean() == pytest.approx(white, abs=3)
