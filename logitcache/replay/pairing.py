"""Which sample a row of an epoch shows, with which seed, and mixed with which partner.

Within a block of epochs the rows keep one order, and partners come from the same eight rows. So eight decoded
images serve all their views of the block.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from logitcache.replay import draws
from logitcache.replay.draws import Stream

GROUP = 8


@dataclass(frozen=True)
class Views:
    epochs: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Any) -> "Views":
        return Views(self.epochs[chosen], self.rows[chosen])

    @classmethod
    def of(cls, epoch: int, rows: np.ndarray) -> Self:
        return cls(np.full(len(rows), epoch, np.int64), rows)

    @classmethod
    def join(cls, parts: Sequence["Views"]) -> Self:
        return cls(np.concatenate([part.epochs for part in parts]), np.concatenate([part.rows for part in parts]))


class Drawn(NamedTuple):
    positions: np.ndarray  # in the sample list
    seeds: np.ndarray  # int32


class Pairing:
    def __init__(self, seed: int, sizes: Sequence[int], block_epochs: int) -> None:
        """`sizes` are those of the segments. Nothing about a segment depends on the ones after it."""
        self.seed, self.sizes, self.block_epochs = seed, np.asarray(sizes), block_epochs
        self.starts = np.cumsum([0, *sizes])

    def draw(self, views: Views) -> Drawn:
        positions = self._permute(views, inverse=False)
        segments = self._segments(views.rows)
        bits = draws.hashed(Stream.SEED, self.seed, segments, views.epochs, positions - self.starts[segments])
        return Drawn(positions, bits.astype(np.uint32).view(np.int32))

    def views_of(self, epoch: int, positions: np.ndarray) -> Views:
        return Views.of(epoch, self._permute(Views.of(epoch, positions), inverse=True))

    def partners(self, views: Views) -> Views:
        """Pairs are mutual, except that one view of an odd group borrows. A lone sample is its own partner."""
        segments = self._segments(views.rows)
        rows, size = views.rows - self.starts[segments], self.sizes[segments]
        member = rows % GROUP
        members = np.minimum(size - (rows - member), GROUP)
        bits = draws.hashed(Stream.PARTNER, self.seed, segments, views.epochs, rows // GROUP)
        # In a last, short group, partners add up to a drawn number. If it is odd, an even group leaves nobody out.
        mirrored = ((draws.below(bits, members) | 1 - members % 2) - member) % members
        mirrored = np.where(mirrored == member, (member + 1) % members, mirrored)
        other = np.where(members == GROUP, member ^ draws.below(bits, GROUP - 1) + 1, mirrored)
        other = np.where((members == 1) & (size > 1), -1 - draws.below(bits, GROUP), other)
        return Views(views.epochs, views.rows - member + other)

    def groups(self, views: Views) -> np.ndarray:
        """Equal for views that need the same decoded images."""
        member = (views.rows - self.starts[self._segments(views.rows)]) % GROUP
        return views.epochs // self.block_epochs << 40 | views.rows - member

    def _segments(self, rows: np.ndarray) -> Any:
        return np.searchsorted(self.starts, rows, "right") - 1 if len(self.sizes) > 1 else 0

    def _permute(self, views: Views, inverse: bool) -> np.ndarray:
        result, segments = np.empty(len(views), np.int64), self._segments(views.rows)
        for segment in np.unique(segments):
            chosen, start = slice(None) if np.isscalar(segments) else segments == segment, self.starts[segment]
            blocks = views.epochs[chosen] // self.block_epochs
            keys = draws.hashed(
                Stream.GROUPS, self.seed, segment, blocks[:1] if (blocks == blocks[:1]).all() else blocks
            )
            size = int(self.sizes[segment])
            result[chosen] = start + draws.permute(views.rows[chosen] - start, size, keys, inverse=inverse)
        return result
