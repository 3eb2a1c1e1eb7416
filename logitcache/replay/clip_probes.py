"""Built-in sounds and a built-in video, put through each decoder and operation on its own."""

import contextlib
import functools
import importlib.util
import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from logitcache.config.recipe import Recipe
from logitcache.data.media import containers, hdr, modalities, sound, video
from logitcache.replay import clip_choices, clip_render, draws, image_probes

RATE = 22_050
LEVELS = 10_000  # in full scale: a change of one level counts like one grey level of a picture
_SOUND_FORMATS = {
    "WAV": ("WAV", "PCM_16"),
    "FLAC": ("FLAC", "PCM_16"),
    "Vorbis": ("OGG", "VORBIS"),
    "Opus": ("OGG", "OPUS"),
    "MP3": ("MP3", "MPEG_LAYER_III"),
}
_VIDEO_FORMATS = {"H.264 and AAC": ("mp4", "libx264", "aac"), "VP9 and Opus": ("webm", "libvpx-vp9", "libopus")}


def waveform(count: int) -> np.ndarray:
    """float32: a rising tone that swells and fades, in a little noise."""
    steps = np.arange(count)
    tone = np.sin(steps * (0.05 + 0.6 * steps / count)) * (0.3 + 0.2 * np.sin(steps * 20 / count))
    return (tone + draws.uniform(draws.hashed(steps), -0.02, 0.02)).astype(np.float32)


def sound_files() -> dict[str, bytes]:
    soundfile, encoded = sound.libraries()[0], {}
    stereo = np.stack([waveform(12_000), waveform(12_000)[::-1]], 1)
    for name, (container, codec) in _SOUND_FORMATS.items():
        with contextlib.suppress(ValueError, soundfile.SoundFileError):  # this libsndfile was built without the format
            soundfile.write(buffer := io.BytesIO(), stereo, 24_000, codec, format=container)
            encoded[name] = buffer.getvalue()
    if importlib.util.find_spec("av"):
        with containers.library().open(buffer := io.BytesIO(), "w", "mp4") as container:
            container.mux(_sound_packets(container.add_stream("aac", 24_000, layout="mono")))
        encoded["AAC"] = buffer.getvalue()
    return encoded


def _sound_packets(track: Any) -> list[Any]:
    frame = containers.library().AudioFrame.from_ndarray(waveform(12_000)[None], "fltp", "mono")
    frame.rate, frame.pts = 24_000, 0
    return [*track.encode(frame), *track.encode()]


def video_files() -> dict[str, bytes]:
    av, picture, encoded = containers.library(), image_probes.picture(32), {}
    for name, (kind, picture_codec, sound_codec) in _VIDEO_FORMATS.items():
        if not {picture_codec, sound_codec} <= av.codecs_available:
            continue
        with av.open(buffer := io.BytesIO(), "w", kind) as container:
            track = container.add_stream(picture_codec, 20, width=picture.shape[1], height=picture.shape[0])
            track.codec_context.thread_count = 1
            track.codec_context.gop_size = 4
            track.set_display_rotation(90)
            heard = container.add_stream(sound_codec, 24_000, layout="mono")
            for number in range(10):
                container.mux(track.encode(av.VideoFrame.from_ndarray(np.roll(picture, 2 * number, 1))))
            container.mux([*track.encode(), *_sound_packets(heard)])
        encoded[name] = buffer.getvalue()
    return encoded


def _levels(samples: np.ndarray) -> np.ndarray:
    return samples[:: len(samples) // 200] * np.float32(LEVELS)


def _heard(recipe: Recipe, data: bytes, start: float) -> np.ndarray:
    return _levels(modalities.excerpts(recipe.modality, io.BytesIO(data), [start], 0.15, RATE, recipe.clip_decoding)[0])


def _seen(data: bytes, side: int) -> np.ndarray:
    return np.stack(list(video.frames(io.BytesIO(data), [0.12, 0.47], (side, side))))


def _tone_mapped() -> np.ndarray:
    pixels = image_probes.picture(16).astype(np.uint16) * 257
    return np.stack([hdr.to_srgb(pixels, curve, primaries=0) for curve in (hdr.PQ, hdr.HLG)])


def _augmented() -> np.ndarray:
    masks = np.array([[0.3, 0.5]])
    return _levels(clip_render.augment_sound(waveform(4000), RATE, 1.3, 0.2, masks, masks))


def drawn(recipe: Recipe, seeds: np.ndarray) -> list[np.ndarray]:
    return [clip_choices.starts(recipe, seeds, np.full(len(seeds), 100_000)), *clip_choices.choose_sound(recipe, seeds)]


def probes(recipe: Recipe, encoded: dict[str, bytes]) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
    for name, data in encoded.items():
        yield f"{name} sound decoding", functools.partial(_heard, recipe, data, 0)
        yield f"{name} sound seeking", functools.partial(_heard, recipe, data, 0.3)
        if recipe.modality == "video":
            yield f"{name} frame decoding", functools.partial(_seen, data, 32)
            yield f"{name} frame decoding at 1/2", functools.partial(_seen, data, 16)
    if recipe.modality == "video":
        yield from image_probes.of_operations(recipe)
        yield "tone mapping", _tone_mapped
    yield "resampling", lambda: _levels(sound.resampled(waveform(4000), 44_100, 16_000))
    yield "gain, shift and masks", _augmented
