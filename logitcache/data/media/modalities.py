"""How the files of each modality are examined and decoded."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from logitcache.config.clips import Decoding
from logitcache.data import discovery
from logitcache.data.listing import Root
from logitcache.data.media import decode, sound, sound_tracks, streams, video
from logitcache.data.media.decode import Header, Undecodable
from logitcache.data.source import Span


def excerpts(
    modality: str, file: BinaryIO, starts: Sequence[float], seconds: float, rate: int, decoding: Decoding
) -> list[np.ndarray]:
    """The sound of a sound file or a video: float32 [seconds × rate] from each of the ascending `starts`."""
    if modality == "audio":
        with contextlib.suppress(sound.OtherFormat):
            return sound.excerpts(file, starts, seconds, rate, decoding)
    return sound_tracks.excerpts(file, starts, seconds, rate, decoding, of_video=modality == "video")


def rate_of(modality: str, file: BinaryIO) -> int:
    """That of its sound; 0 if it has none."""
    if modality == "audio":
        with contextlib.suppress(sound.OtherFormat):
            return sound.rate_of(file)
    return sound_tracks.rate_of(file)


def _examine_clip(root: Root, file: BinaryIO) -> Header:
    if root.modality == "video":
        return video.examine(file, root.clip_decoding)
    try:
        return sound.examine(file, root.clip_decoding)
    except sound.OtherFormat:
        if root.clip_decoding == 1:
            raise
        return sound_tracks.examine(file)


def examined(root: Root, keys: Sequence[str], spans: Sequence[Span]) -> Iterator[tuple[int, int, Header] | str]:
    """Each file's hash, size and header; or why it cannot be used."""
    files = root.read(keys, spans) if root.modality == "image" else streams.each(root, keys, spans)
    for file in files:
        try:
            if file is None:
                yield "there is no such file"
            elif isinstance(file, bytes):
                yield discovery.content_hash(file), len(file), decode.examine(file)
            else:
                yield *streams.hash_and_size(file), _examine_clip(root, file)
        except Undecodable as error:
            yield str(error)


def hashes(root: Root, keys: Sequence[str], spans: Sequence[Span]) -> Iterator[int]:
    """0 for a file that is gone."""
    if root.modality == "image":
        return (0 if data is None else discovery.content_hash(data) for data in root.read(keys, spans))
    return (0 if file is None else streams.hash_and_size(file)[0] for file in streams.each(root, keys, spans))
