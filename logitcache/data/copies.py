"""Finds the images that show the same as another: copies, copies saved again, a burst, or a video's frames.

Each image gets a signature: the coarse pattern of its brightness and colour, as a unit vector. Two are near copies if
their signatures are close, and far closer than is usual within their class. So parts on a conveyor belt, which all
look alike, are not. The signature of a sound or a video tells how it changes over time.
"""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np

from logitcache import console
from logitcache.data import discovery
from logitcache.data.listing import Root
from logitcache.data.media import decode, images, motion, streams
from logitcache.data.samples import Samples, milliseconds
from logitcache.errors import CacheError
from logitcache.runtime import processes

MOST_IMAGES = 200_000  # beyond this, only equal bytes count
SIDE = 32  # of the thumbnail
BRIGHTNESS_WAVES, COLOUR_WAVES = 12, 4  # across the picture
WIDTH = BRIGHTNESS_WAVES**2 + 2 * COLOUR_WAVES**2
FEWEST_PEERS, PEERS = 8, 64  # that show what is usual for a class
AT_ONCE = 256
STEADY = 0.05  # a sound that changes less is like no other


class Nearness(NamedTuple):
    """Limits on one minus the cosine: by itself, and as a share of what is usual."""

    most: float
    share: float


# Keeping two images together costs nothing, while leaving one out changes a score. So that needs more certainty.
LIKELY, CERTAIN = Nearness(0.15, 0.15), Nearness(0.05, 0.07)

_WAVES = np.cos(np.pi / SIDE * np.arange(BRIGHTNESS_WAVES)[:, None] * (np.arange(SIDE) + 0.5)).astype(np.float32)
_OPPONENTS = np.array([[0.3, 0.59, 0.11], [1, -1, 0], [0.5, 0.5, -1]], np.float32)
# Photos differ least in their slowest waves, so each counts by its frequency. The mean colour counts for nothing.
_FREQUENCIES = np.hypot(*np.mgrid[:BRIGHTNESS_WAVES, :BRIGHTNESS_WAVES]).astype(np.float32)


@dataclass(frozen=True)
class Looks:
    signatures: np.ndarray  # [N, WIDTH]; zero where there is none
    usual: np.ndarray  # [N]: the distance from each image to others of its class

    @classmethod
    def of(cls, samples: Samples, roots: Sequence[Root]) -> Self:
        if not can_compare(samples):
            return cls(np.zeros((0, WIDTH), np.float32), np.zeros(0, np.float32))
        own = signatures(samples, roots)
        labels, usual = samples.rows["label"], _usual(own, own)
        order = np.argsort(labels, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            if len(members) >= FEWEST_PEERS:
                usual[members] = _usual(own[members], own[members])
        return cls(own, usual)

    def near(self, others: np.ndarray, nearness: Nearness) -> Iterator[np.ndarray]:
        """For a few of these signatures at a time, a mask [few, N] of the images that each is a near copy of."""
        least = 1 - np.minimum(nearness.most, nearness.share * self.usual) + 1e-3  # beyond the rounding of fp16
        own = self.signatures.astype(np.float32, copy=False)
        return (others[start : start + AT_ONCE] @ own.T > least for start in range(0, len(others), AT_ONCE))


def can_compare(samples: Samples) -> bool:
    return 0 < len(samples) <= MOST_IMAGES


def groups(samples: Samples, roots: Sequence[Root], wanted: np.ndarray | None = None) -> np.ndarray:
    """A number for each sample, which copies share, and copies of copies.

    With a mask of `wanted` samples, only their groups are sure to be whole.
    """
    _, firsts, places = np.unique(samples.rows["hash"], return_index=True, return_inverse=True)
    parents = firsts[places]

    def top(n: int) -> int:
        while parents[n] != n:
            parents[n] = parents[parents[n]]
            n = int(parents[n])
        return n

    looks = Looks.of(samples, roots)
    reached = np.ones(len(samples), bool) if wanted is None else wanted.copy()
    newest = np.flatnonzero(reached)
    while len(newest) and len(looks.usual):
        before = reached.copy()
        rows = (row for part in looks.near(looks.signatures[newest], LIKELY) for row in part)
        for own, row in zip(newest.tolist(), rows):
            reached[near := np.flatnonzero(row)] = True
            for other in set(parents[near].tolist()):
                parents[top(other)] = top(own)
        newest = np.flatnonzero(reached & ~before)
    while (parents != parents[parents]).any():
        parents = parents[parents]
    return parents


def signatures(samples: Samples, roots: Sequence[Root]) -> np.ndarray:
    """A command looks at each image only once."""
    scale = f"{roots[0].modality} {roots[0].pixel_range}"
    names = [(own, scale) for own in samples.rows["hash"].tolist()]
    if len(_known) > 2 * MOST_IMAGES:
        _known.clear()
    new = np.array([n for n, name in enumerate(names) if name not in _known], np.int64)
    new = new[np.lexsort((samples.rows["offset"][new], samples.rows["origin"][new]))]
    parts = [samples.take(new[start : start + AT_ONCE]) for start in range(0, len(new), AT_ONCE)]
    with console.Progress("looking for copies", len(new)) as progress, ThreadPoolExecutor(processes.cores()) as threads:
        for part, found in zip(parts, threads.map(lambda part: _of_files(part, roots), parts)):
            pairs = zip(part.rows["hash"].tolist(), found)
            _known.update(((own, scale), each) for own, each in pairs if each.any())
            progress.advance(len(part))
    nothing = np.zeros(WIDTH, np.float32)
    return np.array([_known.get(name, nothing) for name in names], np.float32).reshape(-1, WIDTH)


_known: dict[tuple[int, str], np.ndarray] = {}


def _of_files(samples: Samples, roots: Sequence[Root]) -> np.ndarray:
    if roots[0].modality == "image":
        return _signatures(_thumbnails(samples, roots))
    found = np.zeros((len(samples), WIDTH), np.float32)
    for n, (key, row, length) in enumerate(zip(samples.keys, samples.rows, milliseconds(samples.rows) / 1000)):
        root = roots[row["origin"]]
        with contextlib.suppress(CacheError, decode.Undecodable), streams.verified(roots, key, row) as file:
            if root.modality == "video":
                found[n] = _signatures(motion.of_video(root, file, length, SIDE)[None])[0]
            else:
                changes = motion.of_sound(root, file, length)
                found[n] = changes / max(float(np.linalg.norm(changes)), STEADY)
    return found


def _thumbnails(samples: Samples, roots: Sequence[Root]) -> np.ndarray:
    thumbnails = np.zeros((len(samples), SIDE, SIDE, 3), np.uint8)
    roots = discovery.requested(roots, samples.keys, samples.rows)
    shapes = np.stack(decode.decoded_shape(samples.rows["height"], samples.rows["width"], SIDE), 1).tolist()
    for thumbnail, key, row, (height, width) in zip(thumbnails, samples.keys, samples.rows, shapes):
        with contextlib.suppress(CacheError):  # an image that is lost is not learnt from either
            pixels = images.decoded(roots, key, row, (height, width))
            thumbnail[:] = cv2.resize(pixels, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    return thumbnails


def _signatures(thumbnails: np.ndarray) -> np.ndarray:
    waves = _WAVES @ np.moveaxis(thumbnails.astype(np.float32) @ _OPPONENTS.T, -1, 1) @ _WAVES.T
    waves *= _FREQUENCIES
    parts = waves[:, 0], waves[:, 1:, :COLOUR_WAVES, :COLOUR_WAVES]
    both = np.concatenate([part.reshape(len(waves), -1) for part in parts], 1)
    return both / np.linalg.norm(both, axis=1, keepdims=True).clip(min=SIDE**2)  # a blank picture is like no other


def mirrored(own: np.ndarray) -> np.ndarray:
    """The signatures that these images would have with left and right swapped. Each row of waves has an even length."""
    return own * np.resize(np.array([1, -1], own.dtype), WIDTH)


def _usual(own: np.ndarray, peers: np.ndarray) -> np.ndarray:
    """Up to two thirds of the peers may be copies. They come in order of their hashes, so the first are random."""
    return np.quantile(1 - own @ peers[:PEERS].T, 2 / 3, axis=1).astype(np.float32)
