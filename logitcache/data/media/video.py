"""Video files as upright RGB frames and mono sound, through FFmpeg. Time 0 is that of the first frame."""

import bisect
import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import cv2
import numpy as np

from logitcache.data.media import sound
from logitcache.data.media.decode import MAX_PIXELS, Header, Undecodable
from logitcache.errors import missing_extra

MISSING_SECONDS = 0.5  # a file that ends so long before its stated end is truncated
GAP_SECONDS = 0.02  # timestamps of sound that are off by less are rounding, and not a gap
REORDER_SECONDS = 0.25  # an index lists frames by when they are decoded, up to this long before they are shown
# FFmpeg goes by content, and some of its other formats are playlists that would make it open further files.
_OPTIONS = {"format_whitelist": "mov,matroska"}


def library() -> Any:
    try:
        import av
        import soxr  # noqa: F401
    except ImportError:
        raise missing_extra("video", "Reading video") from None
    return av


def versions() -> dict[str, str]:
    return {"av": library().__version__, **sound.versions()}


@contextlib.contextmanager
def _opened(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    """The container and its picture track."""
    av = library()
    file.seek(0)
    try:
        container = av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, ValueError):
        raise Undecodable("truncated, or not a video in a supported format") from None
    try:
        with container:
            tracks = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
            if not tracks:
                raise Undecodable("it has no picture track")
            if tracks[0].codec_context is None:
                raise Undecodable("FFmpeg has no decoder for its picture track")
            tracks[0].codec_context.thread_count = 1  # parallelism comes from worker processes
            yield container, tracks[0]
    except av.FFmpegError as error:
        raise Undecodable(f"truncated or damaged: {error.strerror}") from error


def _origin(track: Any) -> float:
    return float((track.start_time or 0) * track.time_base)


def _sound_track(container: Any) -> Any:
    return next((track for track in container.streams.audio if track.codec_context), None)


def examine(file: BinaryIO) -> Header:
    """Decodes all of the file, a frame at a time."""
    first, packets, end, any_end, loudest = None, 0, 0.0, 0.0, 0.0
    with _opened(file) as (container, track):
        heard, to_float = _sound_track(container), library().AudioResampler("fltp")
        for packet in container.demux():
            if packet.is_corrupt:
                raise Undecodable(f"truncated or damaged after {end:.2f} s")
            if packet.pts is not None:
                any_end = max(any_end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if heard and packet.stream.index == heard.index:
                loudest = max([loudest, *(sound.peak(_waveform(frame, to_float)) for frame in packet.decode())])
            elif packet.stream.index == track.index:
                packets += packet.size > 0
                for frame in packet.decode():
                    if frame.pts is None or frame.is_corrupt or frame.width * frame.height > MAX_PIXELS:
                        raise Undecodable(f"damaged after {end:.2f} s")
                    first = first or frame
                    end = max(end, frame.time + float((frame.duration or 0) * track.time_base) - _origin(track))
        if packets < len(track.index_entries) or any_end < (container.duration or 0) / 1e6 - MISSING_SECONDS:
            raise Undecodable(f"truncated after {end:.2f} s")
        if first is None:
            raise Undecodable("its picture track has no frames")
        height, width = first.height, max(1, round(first.width * (track.sample_aspect_ratio or 1)))
    sound.require_length(end)
    if _orientation(first)[0]:
        height, width = width, height
    return Header.of_clip(height, width, end, has_sound=loudest >= sound.SILENCE)


def _orientation(frame: Any) -> tuple[bool, int | None]:
    """Whether a player transposes the frame, and OpenCV's code of the flip that follows."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, None
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) goes to (ax + cy, bx + dy)
    transposed = abs(b) > abs(a)
    across, down = (c, b) if transposed else (a, d)
    return transposed, (None, 1, 0, -1)[(across < 0) + 2 * (down < 0)]


def frames(file: BinaryIO, times: Sequence[float], shape: tuple[int, int]) -> Iterator[np.ndarray]:
    """uint8 [height, width, 3] at `shape`: the frame that a player shows at each of these ascending times."""
    with _opened(file) as (container, track):
        converter = library().video.reformatter.VideoReformatter()
        ticks = [int(time / track.time_base) + (track.start_time or 0) for time in times]
        converted, pixels, orientation = None, np.empty(0), None
        for frame in _shown_at(container, track, ticks):
            if frame is not converted:
                transposed, flip = orientation = orientation or _orientation(frame)
                height, width = shape[::-1] if transposed else shape
                rgb = converter.reformat(frame, width, height, "rgb24", interpolation="AREA", threads=1)
                pixels = cv2.transpose(rgb.to_ndarray()) if transposed else rgb.to_ndarray()
                converted, pixels = frame, pixels if flip is None else cv2.flip(pixels, flip)
            yield pixels


def _shown_at(container: Any, track: Any, ticks: list[int]) -> Iterator[Any]:
    """For each timestamp, the last frame that is not after it. Seeking only saves work: it never picks a frame."""
    shown: Any = None
    coming: Any = None
    rest: Iterator[Any] = iter(())
    for tick in ticks:
        if shown is None or (coming is not None and _keyframe(track, tick) > coming.pts):
            shown, rest = _from_before(container, track, tick, ticks)
            coming = next(rest, None)
        while coming is not None and coming.pts <= tick:
            shown, coming = coming, next(rest, None)
        yield shown


def _keyframe(track: Any, tick: int) -> float:
    number = track.index_entries.search_timestamp(tick - int(REORDER_SECONDS / track.time_base))
    return track.index_entries[number].timestamp if number >= 0 else -np.inf


def _from_before(container: Any, track: Any, tick: int, ticks: list[int]) -> tuple[Any, Iterator[Any]]:
    """A frame that is not after `tick`, and those that follow it. A seek may land too late, and is then repeated."""
    for back in itertools.chain([0], (2**power for power in itertools.count(-1))):
        target = tick - int(back / track.time_base)
        container.seek(target, stream=track)
        rest = _decoded(container, track, ticks)
        frame = next(rest, None)
        at_start = target < (track.start_time or 0) - 1 / track.time_base
        if frame is not None and (frame.pts <= tick or at_start):
            return frame, rest
        if at_start:
            break
    raise Undecodable("its picture track has no frames")


def _decoded(container: Any, track: Any, ticks: list[int]) -> Iterator[Any]:
    """The frames from here on. Of H.264, those that neither a timestamp nor another frame needs are not decoded."""
    recent = collections.deque[int](maxlen=16)
    may_skip = track.codec_context.name == "h264"
    for packet in container.demux(track):
        is_needed = True
        if may_skip and packet.pts is not None:
            replaced_at = min((pts for pts in recent if pts > packet.pts), default=np.inf)
            is_needed = replaced_at == np.inf or bisect.bisect_left(ticks, packet.pts) < bisect.bisect_left(
                ticks, replaced_at
            )
            if not packet.is_discard:
                recent.append(packet.pts)
        track.codec_context.skip_frame = "DEFAULT" if is_needed else "NONREF"
        yield from packet.decode()


def _waveform(frame: Any, to_float: Any) -> np.ndarray:
    converted = [frame] if frame.format.name == "fltp" else to_float.resample(frame)
    return np.concatenate([np.zeros(0, np.float32), *(sound.mono(_channels(each)) for each in converted)])


def _channels(frame: Any) -> np.ndarray:
    return np.stack([np.frombuffer(plane, np.float32, frame.samples) for plane in frame.planes])


def read_sound(file: BinaryIO, start: float, seconds: float, rate: int) -> np.ndarray:
    """float32 [seconds × rate] from `start` on, placed by its timestamps. Where there is none, it is silent."""
    with _opened(file) as (container, track):
        heard = _sound_track(container)
        if heard is None:
            return np.zeros(round(seconds * rate), np.float32)
        own, begin = heard.rate, _origin(track) + start - sound.MARGIN_SECONDS
        waveform = np.zeros(round((seconds + 2 * sound.MARGIN_SECONDS) * own), np.float32)
        track.discard = library().stream.Discard.all
        if start > 2 * sound.MARGIN_SECONDS:
            container.seek(int((begin - sound.MARGIN_SECONDS) * 1e6))
        to_float, end = library().AudioResampler("fltp"), None
        for frame in container.decode(heard):
            place = round((frame.time - begin) * own)
            if end is not None and abs(place - end) < GAP_SECONDS * own:
                place = end
            if place >= len(waveform):
                break
            end = place + frame.samples
            if end > 0:
                waveform[max(place, 0) : end] = _waveform(frame, to_float)[max(-place, 0) : len(waveform) - place]
    return sound.padded(
        sound.resampled(waveform, own, rate)[round(sound.MARGIN_SECONDS * rate) :], round(seconds * rate)
    )
