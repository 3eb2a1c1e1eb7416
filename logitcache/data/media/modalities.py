"""How the files of each modality are examined and decoded."""

from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import numpy as np

from logitcache.data import discovery
from logitcache.data.listing import Root
from logitcache.data.media import decode, sound, streams, video
from logitcache.data.media.decode import Header, Undecodable
from logitcache.data.source import Span

# From a file, a start and a length in seconds, and a rate, to a waveform.
SOUND_READERS: dict[str, Callable[[BinaryIO, float, float, int], np.ndarray]] = {
    "audio": sound.read,
    "video": video.read_sound,
}
_EXAMINERS = {"audio": sound.examine, "video": video.examine}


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
                yield *streams.hash_and_size(file), _EXAMINERS[root.modality](file)
        except Undecodable as error:
            yield str(error)


def hashes(root: Root, keys: Sequence[str], spans: Sequence[Span]) -> Iterator[int]:
    """0 for a file that is gone."""
    if root.modality == "image":
        return (0 if data is None else discovery.content_hash(data) for data in root.read(keys, spans))
    return (0 if file is None else streams.hash_and_size(file)[0] for file in streams.each(root, keys, spans))
