"""The sound of a video, or of a sound file that only FFmpeg reads, placed by its timestamps."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from logitcache.config.clips import Decoding
from logitcache.data.media import channels, containers, sound
from logitcache.data.media.decode import Header, Undecodable
from logitcache.data.media.sound import MARGIN_SECONDS

GAP_SECONDS = 0.02  # timestamps that are off by less are rounding, and not a gap


def _opened(file: BinaryIO) -> contextlib.AbstractContextManager[Any]:
    return containers.opened(file, "audio", sound.OTHER_FORMAT)


def samples_of(frame: Any, to_float: Any) -> np.ndarray:
    """float32 [channels, samples]."""
    converted = [frame] if frame.format.name == "fltp" else to_float.resample(frame)
    planes = [[np.frombuffer(plane, np.float32, each.samples) for plane in each.planes] for each in converted]
    return np.concatenate([np.zeros((frame.layout.nb_channels, 0), np.float32), *planes], 1)


def _timed(frames: Iterable[Any]) -> Iterator[Any]:
    """Some decoders end with a frame of padding that has no time."""
    return (frame for frame in frames if frame.time is not None)


def examine(file: BinaryIO) -> Header:
    """Decodes all of the sound, a frame at a time."""
    end, packets = 0.0, 0
    with _opened(file) as container:
        track, to_float = containers.sound_track(container), containers.library().AudioResampler("fltp")
        if track is None:
            raise Undecodable("it has no sound track")
        for packet in containers.whole_packets(container):
            if packet.stream.index != track.index:
                continue
            packets += packet.size > 0
            for frame in _timed(packet.decode()):
                sound.peak(samples_of(frame, to_float))
                end = max(end, frame.time + frame.samples / frame.rate - containers.origin(track))
        if containers.is_indexed(container) and packets < len(track.index_entries):
            raise Undecodable(f"truncated after {end:.2f} s")
    sound.require_length(end)
    return Header.of_clip(0, 0, end, has_sound=True)


def rate_of(file: BinaryIO) -> int:
    """0 if it has no sound."""
    with _opened(file) as container:
        track = containers.sound_track(container)
        return track.rate if track else 0


def excerpts(
    file: BinaryIO, starts: Sequence[float], seconds: float, rate: int, decoding: Decoding, of_video: bool
) -> list[np.ndarray]:
    """float32 [seconds × rate] from each of the ascending `starts`; silent where there is no sound.

    Time 0 is that of the first picture `of_video`, and else that of the first sample.
    """
    found = []
    # No seek leads back to the very beginning, so each excerpt that needs it opens the file anew.
    early = [[start] for start in starts if start <= 2 * MARGIN_SECONDS]
    for group in filter(None, [*early, list(starts[len(early) :])]):
        with _opened(file) as container:
            track = containers.sound_track(container)
            if track is None:
                return [np.zeros(round(seconds * rate), np.float32) for _ in starts]
            origin = containers.origin(containers.picture_track(container) if of_video else track)
            for picture in container.streams.video:
                picture.discard = containers.library().stream.Discard.all
            for start in group:
                begin = origin + start - MARGIN_SECONDS
                frames = _from_before(container, track, begin) if start > 2 * MARGIN_SECONDS else None
                waveform = _placed(frames or container.decode(track), begin, seconds, track.rate, decoding)
                resampled = sound.resampled(waveform, track.rate, rate)
                found.append(sound.padded(resampled[round(MARGIN_SECONDS * rate) :], round(seconds * rate)))
    return found


def _from_before(container: Any, track: Any, begin: float) -> Iterator[Any]:
    """The frames from some time before `begin`, or from the first."""
    if containers.is_indexed(container):
        container.seek(int((begin - MARGIN_SECONDS) * 1e6))
        return container.decode(track)
    for back in containers.steps_back():
        target = max(begin - MARGIN_SECONDS - back, containers.origin(track))
        container.seek(int(target / track.time_base), stream=track)
        frames = _past_fragments(container.demux(track))
        first = list(itertools.islice(frames, 1))
        if (first and first[0].time <= begin) or target == containers.origin(track):
            break
    return itertools.chain(first, frames)


def _past_fragments(packets: Iterator[Any]) -> Iterator[Any]:
    """A seek in a stream may land within a packet. Indexing has decoded all the whole ones."""
    for packet in packets:
        with contextlib.suppress(containers.library().InvalidDataError):
            yield from _timed(packet.decode())


def _placed(frames: Iterator[Any], begin: float, seconds: float, rate: int, decoding: Decoding) -> np.ndarray:
    """The waveform from `begin`, with a margin at both ends."""
    waveform = np.zeros(round((seconds + 2 * MARGIN_SECONDS) * rate), np.float32)
    to_float, end = containers.library().AudioResampler("fltp"), None
    places, blocks = [], []
    for frame in _timed(frames):
        place = round((frame.time - begin) * rate)
        if end is not None and abs(place - end) < GAP_SECONDS * rate:
            place = end
        if place >= len(waveform):
            break
        end = place + frame.samples
        if end > 0:
            places.append(max(place, 0))
            blocks.append(samples_of(frame, to_float)[:, max(-place, 0) : len(waveform) - place])
    for place, block in zip(places, channels.mono(blocks, decoding)):
        waveform[place : place + len(block)] = block
    return waveform
