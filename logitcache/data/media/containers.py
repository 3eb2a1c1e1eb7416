"""Opens the files that FFmpeg reads, and finds their tracks."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO

from logitcache.data.media.decode import Undecodable
from logitcache.errors import missing_extra

MISSING_SECONDS = 0.5  # a file that ends so long before its stated end is truncated
# FFmpeg goes by content, and some of its other formats are playlists that would make it open further files.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,asf,flv,mpeg,mpegts,ogg,aac,ac3,eac3,amr,caf,wv"}


def library(extra: str = "video") -> Any:
    try:
        import av
        import soxr  # noqa: F401
    except ImportError:
        raise missing_extra(extra, f"Reading {extra}") from None
    return av


@contextlib.contextmanager
def opened(file: BinaryIO, modality: str, otherwise: str) -> Iterator[Any]:
    """`otherwise` says what is wrong with a file that FFmpeg does not take."""
    av = library(modality)
    file.seek(0)
    try:
        container = av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, ValueError):
        raise Undecodable(otherwise) from None
    try:
        with container:
            yield container
    except av.FFmpegError as error:
        raise Undecodable(f"truncated or damaged: {error.strerror}") from error


def is_indexed(container: Any) -> bool:
    """MP4 and Matroska state their length, and a seek lands on a whole keyframe. In the others both are estimates."""
    return container.format.name.startswith(("mov,", "matroska,"))


def picture_track(container: Any) -> Any:
    cover = library().stream.Disposition.attached_pic
    return next((track for track in container.streams.video if not track.disposition & cover), None)


def sound_track(container: Any) -> Any:
    return next((track for track in container.streams.audio if track.codec_context), None)


def origin(track: Any) -> float:
    return float((track.start_time or 0) * track.time_base)


def whole_packets(container: Any) -> Iterator[Any]:
    """Those of all tracks, from the beginning. It raises if the file is cut short."""
    end = 0.0
    for packet in container.demux():
        if packet.is_corrupt:
            raise Undecodable(f"truncated or damaged after {end:.2f} s")
        if packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        yield packet
    if is_indexed(container) and end < (container.duration or 0) / 1e6 - MISSING_SECONDS:
        raise Undecodable(f"truncated after {end:.2f} s")


def steps_back() -> Iterator[float]:
    """The seconds by which each new seek aims earlier, while they land too late."""
    return itertools.chain([0], (2**power for power in itertools.count(-1)))
