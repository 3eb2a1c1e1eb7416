"""Video files as upright RGB frames, through FFmpeg. Time 0 is that of the first frame."""

import bisect
import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import cv2
import numpy as np

from logitcache.config.clips import DECODING, Decoding
from logitcache.data.media import channels, containers, hdr, sound, sound_tracks
from logitcache.data.media.containers import library
from logitcache.data.media.decode import MAX_PIXELS, Header, Undecodable

REORDER_SECONDS = 0.25  # an index lists frames by when they are decoded, up to this long before they are shown
_OTHER_FORMAT = "truncated, or not a video in a supported format"
_UNTIMED = ("avi", "asf")  # these say when a frame is decoded, and not when it is shown


def versions() -> dict[str, str]:
    return {"av": library().__version__, **sound.versions()}


@contextlib.contextmanager
def _opened(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    """The container and its picture track."""
    with containers.opened(file, "video", _OTHER_FORMAT) as container:
        track = containers.picture_track(container)
        if track is None:
            raise Undecodable("it has no picture track")
        if track.codec_context is None:
            raise Undecodable("FFmpeg has no decoder for its picture track")
        track.codec_context.thread_count = 1  # parallelism comes from worker processes
        yield container, track


def examine(file: BinaryIO, decoding: Decoding = DECODING) -> Header:
    """Decodes all of the file, a frame at a time."""
    first, end, count = None, 0.0, 0
    is_loud = set[bool]()  # of each frame of its sound
    with _opened(file) as (container, track):
        if decoding == 1 and not containers.is_indexed(container):
            raise Undecodable(_OTHER_FORMAT)
        origin = containers.origin(track)
        heard, to_float = containers.sound_track(container), library().AudioResampler("fltp")

        def picture_packets() -> Iterator[Any]:
            nonlocal count
            for packet in containers.whole_packets(container):
                if heard and packet.stream.index == heard.index:
                    waveforms = (channels.mean(sound_tracks.samples_of(frame, to_float)) for frame in packet.decode())
                    is_loud.update(sound.peak(waveform) >= sound.SILENCE for waveform in waveforms)
                elif packet.stream.index == track.index:
                    count += packet.size > 0
                    yield packet

        for frame in _timed(container, track, picture_packets()):
            if frame.pts is None or frame.is_corrupt or frame.width * frame.height > MAX_PIXELS:
                raise Undecodable(f"damaged after {end:.2f} s")
            first = first or frame
            end = max(end, float(frame.pts * track.time_base) + float((frame.duration or 0) * track.time_base) - origin)
        if containers.is_indexed(container) and count < len(track.index_entries):
            raise Undecodable(f"truncated after {end:.2f} s")
        if first is None:
            raise Undecodable("its picture track has no frames")
        height, width = first.height, max(1, round(first.width * (track.sample_aspect_ratio or 1)))
    sound.require_length(end)
    if _orientation(first)[0]:
        height, width = width, height
    has_sound = True in is_loud if decoding == 1 else bool(is_loud)
    return Header.of_clip(height, width, end, has_sound)


def _timed(container: Any, track: Any, packets: Iterator[Any]) -> Iterator[Any]:
    """The packets' frames, with the time at which each is shown as its `pts`."""
    decoded = (frame for packet in packets for frame in packet.decode())
    if container.format.name not in _UNTIMED:
        yield from decoded
        return
    # A frame leaves the decoder a fixed number of packets after its turn. The last ones leave with no packet.
    step, shown = max(1, round(1 / (track.time_base * (track.guessed_rate or 25)))), None
    for frame in decoded:
        if frame.dts is not None:
            shown = frame.dts - track.codec_context.reorder_depth * step
        elif shown is None:
            return
        else:
            shown += step
        frame.pts, frame.duration = shown, step
        yield frame


def _orientation(frame: Any) -> tuple[bool, int | None]:
    """Whether a player transposes the frame, and OpenCV's code of the flip that follows."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, None
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) goes to (ax + cy, bx + dy)
    transposed = abs(b) > abs(a)
    across, down = (c, b) if transposed else (a, d)
    return transposed, (None, 1, 0, -1)[(across < 0) + 2 * (down < 0)]


def frames(
    file: BinaryIO, times: Sequence[float], shape: tuple[int, int], decoding: Decoding = DECODING
) -> Iterator[np.ndarray]:
    """uint8 [height, width, 3] at `shape`: the frame that a player shows at each of these ascending times."""
    with _opened(file) as (container, track):
        converter = library().video.reformatter.VideoReformatter()
        ticks = [int(time / track.time_base) + (track.start_time or 0) for time in times]
        converted, pixels, orientation = None, np.empty(0), None
        for frame in _shown_at(container, track, ticks):
            if frame is not converted:
                transposed, flip = orientation = orientation or _orientation(frame)
                height, width = shape[::-1] if transposed else shape
                is_hdr = decoding > 1 and frame.color_trc in (hdr.PQ, hdr.HLG)
                layout = "rgb48le" if is_hdr else "rgb24"
                pixels = converter.reformat(frame, width, height, layout, interpolation="AREA", threads=1).to_ndarray()
                if is_hdr:
                    pixels = hdr.to_srgb(pixels, frame.color_trc, frame.color_primaries)
                if transposed:
                    pixels = cv2.transpose(pixels)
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
    for back in containers.steps_back():
        target = tick - int(back / track.time_base)
        container.seek(target if containers.is_indexed(container) else max(target, 0), stream=track)
        rest = _timed(container, track, _needed(container, track, ticks))
        frame = next(rest, None)
        at_start = target < (track.start_time or 0) - 1 / track.time_base
        if frame is not None and (frame.pts <= tick or at_start):
            return frame, rest
        if at_start:
            break
    raise Undecodable("its picture track has no frames")


def _needed(container: Any, track: Any, ticks: list[int]) -> Iterator[Any]:
    """The packets from the next keyframe on. H.264 skips the frames that no timestamp and no other frame needs."""
    recent = collections.deque[int](maxlen=16)
    may_skip = containers.is_indexed(container) and track.codec_context.name == "h264"
    for packet in _from_keyframe(container, track):
        is_needed = True
        if may_skip and packet.pts is not None:
            replaced_at = min((pts for pts in recent if pts > packet.pts), default=np.inf)
            is_needed = replaced_at == np.inf or bisect.bisect_left(ticks, packet.pts) < bisect.bisect_left(
                ticks, replaced_at
            )
            if not packet.is_discard:
                recent.append(packet.pts)
        track.codec_context.skip_frame = "DEFAULT" if is_needed else "NONREF"
        yield packet


def _from_keyframe(container: Any, track: Any) -> Iterator[Any]:
    packets = container.demux(track)
    if containers.is_indexed(container):
        return packets
    if container.format.name == "mpeg":
        # A seek may land within a frame. The times are then wrong up to the next packet that states its own.
        first = next(packets)
        if first.is_keyframe and first.pts == track.start_time:
            return itertools.chain([first], packets)
        packets = itertools.dropwhile(lambda packet: packet.pos is None, packets)
    return itertools.dropwhile(lambda packet: not packet.is_keyframe, packets)
