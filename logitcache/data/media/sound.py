"""Sound files as mono waveforms. libsndfile decodes them, and soxr changes their rate."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from logitcache.config.clips import DECODING, Decoding
from logitcache.data.media import channels
from logitcache.data.media.decode import Header, Undecodable
from logitcache.errors import missing_extra

SHORTEST_SECONDS = 0.05
SILENCE = 1e-4  # a peak below this is three steps of 16 bits at most
MARGIN_SECONDS = 0.125  # decoded around an excerpt, so that the decoder and the resampler have settled within it
_BLOCK = 1 << 16  # samples
_RAW_BLOCK = 1 << 18  # samples of all channels together
_UNSTATED_SIZE = 0x7FFF0000  # and above: what programs that write to a pipe put in a WAV header
_MP3_TAIL = 2048  # bytes: one frame and an ID3v1 tag
_REWRITE = "Rewrite it with `ffmpeg -i FILE -c copy NEW`"
OTHER_FORMAT = f"truncated, not sound in a supported format, or junk comes first. {_REWRITE} if it plays"


class OtherFormat(Undecodable):
    """libsndfile does not take the file. FFmpeg may."""


def libraries() -> tuple[Any, Any]:
    try:
        import soundfile
        import soxr
    except ImportError:
        raise missing_extra("audio", "Reading sound") from None
    return soundfile, soxr


def versions() -> dict[str, str]:
    soundfile, soxr = libraries()
    return {"libsndfile": soundfile.__libsndfile_version__, "soxr": soxr.__version__}


def resampled(waveform: np.ndarray, rate: int, wanted: int) -> np.ndarray:
    return waveform if rate == wanted else libraries()[1].resample(waveform, rate, wanted)


def padded(waveform: np.ndarray, count: int) -> np.ndarray:
    """Exactly that many samples, with silence after a waveform that is too short."""
    out = np.empty(count, np.float32)
    out[: len(waveform)] = waveform[:count]
    out[len(waveform) :] = 0
    return out


def peak(waveform: np.ndarray) -> float:
    loudest = float(np.abs(waveform).max(initial=0))
    if not np.isfinite(loudest):
        raise Undecodable("it has samples that are not finite")
    return loudest


def require_length(seconds: float) -> None:
    if seconds < SHORTEST_SECONDS:
        raise Undecodable(f"too short: {1000 * seconds:.0f} ms, under the limit of {1000 * SHORTEST_SECONDS:.0f}")


@contextlib.contextmanager
def _opened(file: BinaryIO) -> Iterator[Any]:
    soundfile = libraries()[0]
    file.seek(0)
    if not file.read(1):
        raise Undecodable("the file is empty")
    file.seek(0)
    try:
        opened = soundfile.SoundFile(file)
    except soundfile.SoundFileError:
        raise OtherFormat(OTHER_FORMAT) from None
    try:
        with opened:
            yield opened
    except soundfile.SoundFileError as error:
        raise Undecodable(f"truncated or damaged: {error}") from error


def _blocks(opened: Any, count: float = np.inf) -> Iterator[np.ndarray]:
    """float32 [channels, samples]"""
    # libsndfile hands over 16-bit samples in one read, but converts them in many small ones, one sample at a time.
    is_raw = opened.subtype == "PCM_16" and opened.format in ("WAV", "WAVEX", "RF64", "W64", "AIFF")
    dtype, most = ("int16", _RAW_BLOCK // opened.channels) if is_raw else ("float32", _BLOCK)
    if is_raw:
        count = min(count, opened.frames - opened.tell())
    while count > 0 and len(block := opened.read(int(min(count, most)), dtype, always_2d=True)):
        count -= len(block)
        if is_raw:
            block = block.astype(np.float32)
            block *= 2**-15
        yield block.T


def examine(file: BinaryIO, decoding: Decoding = DECODING) -> Header:
    """Decodes all of the file, a block at a time."""
    count, loudest = 0, 0.0
    with _opened(file) as opened:
        for block in _blocks(opened):
            count += block.shape[1]
            loudest = max(loudest, peak(channels.mean(block)))
        seconds = count / opened.samplerate
        if _says_truncated(opened.extra_info) or (count < opened.frames and _states_length(opened, file)):
            raise Undecodable(f"truncated after {seconds:.2f} s")
        if count == opened.frames and _unread(file) > _MP3_TAIL and not _states_length(opened, file):
            raise Undecodable(f"its length is not stated, so the decoder stops after {seconds:.2f} s. {_REWRITE}")
    require_length(seconds)
    if decoding == 1 and loudest < SILENCE:
        raise Undecodable("silent")
    return Header.of_clip(0, 0, seconds, has_sound=True)


def _unread(file: BinaryIO) -> int:
    position = file.tell()
    return file.seek(0, os.SEEK_END) - position


def _says_truncated(log: str) -> bool:
    """libsndfile takes what is left of a WAV or an Ogg file, and tells only its log."""
    sizes = re.search(r"^ ?(?:data|SSND) : (\d+) \(should be (\d+)\)", log, re.MULTILINE)
    is_short = sizes is not None and int(sizes[2]) < int(sizes[1]) < _UNSTATED_SIZE
    return is_short or "lacks an end-of-stream" in log or "without an End-Of-Stream" in log


def _states_length(opened: Any, file: BinaryIO) -> bool:
    """The length of an MP3 file is an estimate, unless its first frame states it."""
    if opened.format != "MP3":
        return opened.frames < 1 << 62
    file.seek(0)
    tag = file.read(10)
    tag_size = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
    file.seek(10 + tag_size if tag.startswith(b"ID3") else 0)
    return re.search(b"Xing|Info", file.read(64)) is not None


def rate_of(file: BinaryIO) -> int:
    with _opened(file) as opened:
        return opened.samplerate


def excerpts(
    file: BinaryIO, starts: Sequence[float], seconds: float, rate: int, decoding: Decoding = DECODING
) -> list[np.ndarray]:
    """float32 [seconds × rate] from each of `starts`."""
    found: list[np.ndarray] = []
    with _opened(file) as opened:
        own = opened.samplerate
        for start in starts:
            lead = min(start, MARGIN_SECONDS)
            if (first := round((start - lead) * own)) or found:
                opened.seek(first)
            blocks = list(_blocks(opened, (lead + seconds + MARGIN_SECONDS) * own // 1))
            parts = channels.mono(blocks, decoding)
            waveform = parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, np.float32), *parts])
            found.append(padded(resampled(waveform, own, rate)[round(lead * rate) :], round(seconds * rate)))
    return found
