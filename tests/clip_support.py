"""Sounds and videos that the tests encode, and teachers that keep what they are shown."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from support import CLASSES, TINY
from torch import nn

import logitcache

soundfile = pytest.importorskip("soundfile")

HERTZ = {"blue": 300, "green": 900, "red": 2100}  # the tone that goes with each class
COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}
SMALL = ["--set", f"model_kwargs={json.dumps(TINY)}", "--img-size", "32", "-b", "8", "-j", "0"]
PLAIN_SOUND = {"gain_db": 0, "time_shift": 0, "time_mask": 0, "freq_mask": 0, "mix_prob": 0}
PLAIN_PICTURE = {"scale": (1, 1), "ratio": (1, 1), "crop_pad": 0, "hflip": 0, "aa": None, "reprob": 0}
_ENCODINGS = [("wav", 16_000, 1), ("flac", 22_050, 2), ("ogg", 8000, 1), ("mp3", 44_100, 2), ("wav", 48_000, 3)]
_BITS = 8


def tone(hertz, seconds, rate, seed=0):
    generator, times = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    pitch = hertz * generator.uniform(0.95, 1.05)
    return (0.3 * np.sin(2 * np.pi * pitch * times) + generator.normal(0, 0.01, len(times))).astype(np.float32)


def make_sounds(root, count, seed=0):
    """In every format, at several rates and channel counts, from shorter than a clip of 0.5 s to five times as long."""
    for n in range(count):
        name, (extension, rate, channels) = CLASSES[n % 3], _ENCODINGS[n % 5]
        Path(root, name).mkdir(parents=True, exist_ok=True)
        waveform = tone(HERTZ[name], (0.3, 0.5, 0.9, 2.5)[n % 4], rate, 1000 * seed + n)
        soundfile.write(path := Path(root, name, f"{seed}-{n}.{extension}"), np.tile(waveform[:, None], channels), rate)
        if extension == "ogg":
            path.write_bytes(
                b"".join(_with_fixed_serial(b"OggS" + page) for page in path.read_bytes().split(b"OggS")[1:])
            )


def _with_fixed_serial(page):
    """libsndfile draws an Ogg stream's number from the clock. That would change the file's hash, and so every view."""
    head, checksum = page[:14] + (1).to_bytes(4, "little") + page[18:22], 0
    for byte in head + bytes(4) + page[26:]:
        checksum ^= byte << 24
        for _ in range(8):
            checksum = checksum << 1 ^ (0x104C11DB7 if checksum >> 31 else 0)
    return head + checksum.to_bytes(4, "little") + page[26:]


def write_video(path, pictures, fps=10, sound=None, rate=16_000, times=None, turn=None, codec="libx264", **options):
    """`times` gives each frame's timestamp, and `turn` the arguments of `set_display_rotation`.

    `sound` is [samples] or [channels, samples]. With no pictures, the file holds only that.
    """
    av = pytest.importorskip("av")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    sound_start, coding = options.pop("sound_start", 0), options.pop("coding", {})
    sound_codec = options.pop("sound_codec", "libopus" if str(path).endswith(".webm") else "aac")
    if codec == "libx264":  # whose assembly gives other bytes from run to run, and so other views
        coding = {"x264-params": "asm=0"} | coding
    with av.open(str(path), "w", options=options) as container:
        if len(pictures):
            height, width = pictures[0].shape[:2]
            track = container.add_stream(codec, Fraction(fps), {"g": "12", **coding}, width=width, height=height)
            track.codec_context.thread_count = 1
            if times is not None:
                track.codec_context.time_base = Fraction(1, 1000)
            if turn:
                track.set_display_rotation(*turn)
        if sound is not None:
            layout = "mono" if sound.ndim == 1 else {2: "stereo", 6: "5.1"}[len(sound)]
            heard = container.add_stream(sound_codec, rate, layout=layout)
            if sound_codec == "wmav2":  # which has no default
                heard.bit_rate = 128_000
            frame = av.AudioFrame.from_ndarray(np.atleast_2d(sound), "fltp", layout)
            frame.rate, frame.pts, frame.time_base = rate, round(sound_start * rate), Fraction(1, rate)
            container.mux([*heard.encode(frame), *heard.encode()])
        for number, pixels in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            if times is not None:
                frame.pts, frame.time_base = round(1000 * times[number]), Fraction(1, 1000)
            container.mux(track.encode(frame))
        if len(pictures):
            container.mux(track.encode())


def write_hdr(path, signal, curve):
    """Half a second of one BT.2020 colour in 10 bits. `signal` is from 0 to 1, and `curve` FFmpeg's number for it."""
    av = pytest.importorskip("av")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.full((32, 32, 3), np.rint(65535 * np.asarray(signal)), np.uint16)
    with av.open(str(path), "w") as container:
        track = container.add_stream("libx264", 10, {"qp": "1"}, width=32, height=32, pix_fmt="yuv420p10le")
        context = track.codec_context
        context.color_trc, context.color_primaries, context.colorspace, context.color_range = curve, 9, 9, 1
        for _ in range(5):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb48le")
            container.mux(track.encode(frame.reformat(format="yuv420p10le", dst_colorspace=9, dst_color_range=1)))
        container.mux(track.encode())


def stamped(number):
    """A frame that shows its number as black and white bars."""
    bars = (number >> np.arange(_BITS) & 1).astype(np.uint8) * 255
    return np.broadcast_to(bars.repeat(8)[None, :, None], (32, 8 * _BITS, 3))


def number_of(pixels):
    """Reads a stamped frame of any size, with the colours last."""
    bars = np.asarray(pixels).mean((0, 2)).reshape(_BITS, -1).mean(1)
    return int(((bars > 128) << np.arange(_BITS)).sum())


def write_scenes(path, names, seconds=1.0, fps=10, seed=0, **options):
    """A scene of each class in turn, in its colour and with its tone."""
    blobs = np.random.default_rng(seed).integers(0, 30, (6, 8, 3)).repeat(8, 0).repeat(8, 1)
    frames = [
        (np.roll(blobs, 3 * step, 1) + COLOURS[name]).astype(np.uint8)
        for name in names
        for step in range(round(seconds * fps))
    ]
    sound = np.concatenate([tone(HERTZ[name], seconds, 16_000, 10 * seed + n) for n, name in enumerate(names)])
    write_video(path, frames, fps, **{"sound": sound} | options)


def make_videos(root, count, seed=0):
    """From shorter than a clip of 0.5 s to four times as long, at several frame rates, and some of them turned."""
    for n in range(count):
        name, turn = CLASSES[n % 3], (90,) if n % 5 == 0 else None
        path = Path(root, name, f"{seed}-{n}.mp4")
        write_scenes(path, [name], (0.4, 1, 1.2, 2)[n % 4], (10, 25, 15, 8, 30)[n % 5], 1000 * seed + n, turn=turn)


class Colours(nn.Module):
    """Names the prevailing colour of pictures or of whole clips, and keeps them."""

    def __init__(self):
        super().__init__()
        self.inputs = []

    def forward(self, pixels):
        self.inputs += list(pixels.round().byte())
        return pixels.movedim(-3, 1).flatten(2).mean(2).flip(1) / 30


class Tones(nn.Module):
    """Names the prevailing tone of waveforms, and keeps them."""

    def __init__(self, rate):
        super().__init__()
        self.inputs = []
        self.rate = rate

    def forward(self, waveforms):
        self.inputs += list(waveforms.clone())
        power, hertz = torch.fft.rfft(waveforms).abs().square(), torch.fft.rfftfreq(waveforms.shape[1], 1 / self.rate)
        return torch.stack([power[:, (hertz / own - 1).abs() < 0.1].sum(1) + 1 for own in HERTZ.values()], 1).log()


def seeing(frames=None):
    return logitcache.Teacher(Colours(), 32, (0, 0, 0), (1 / 255,) * 3, CLASSES, frames=frames)


def hearing(rate=16_000):
    return logitcache.Teacher(Tones(rate), classes=CLASSES, sample_rate=rate)


def save(teacher, modality, **settings):
    defaults = {"data": "data", "epochs": 2, "clip_seconds": 0.5, "workers": 0}
    return logitcache.save(logitcache.SaveConfig(teacher=teacher, modality=modality, **defaults | settings))


def predict(model, data, **settings):
    """By key."""
    config = logitcache.PredictConfig(model=model, data=data, **{"clip_seconds": 0.5, "workers": 0} | settings)
    return {prediction.key: prediction for prediction in logitcache.predict(config).predictions}


def train(**settings):
    defaults = {"model": "test_resnet", "pretrained": False, "img_size": 32, "modality": "audio", "data": "data"}
    defaults |= {"epochs": 1, "clip_seconds": 0.5, "workers": 0, "output": "run"}
    return logitcache.train(logitcache.TrainConfig(**defaults | settings))


def write_sound(path, samples, rate=16_000):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate)


def replayed(epoch, cache="cache", **options):
    """An epoch's audio, video and targets in the order of the keys."""
    batches = list(logitcache.Cache(cache).loader(epoch, **options))
    order = torch.cat([batch.samples for batch in batches]).argsort()
    parts = [(batch.audio, batch.video, batch.soft_targets()) for batch in batches]
    return [None if each[0] is None else torch.cat(each)[order] for each in zip(*parts)]


def contents(tensors):
    return {tensor.contiguous().numpy().tobytes() for tensor in tensors}
