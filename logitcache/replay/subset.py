"""A fixed, random few of the data's files."""

import numpy as np

from logitcache.data.listing import Listing
from logitcache.replay import draws


def subset(listings: list[Listing], count: int) -> list[Listing]:
    """That many files, drawn evenly from all."""
    ends = np.cumsum([len(listing.keys) for listing in listings])
    chosen = np.sort(draws.permute(np.arange(min(count, ends[-1])), int(ends[-1]), draws.hashed(0)))
    origins = np.searchsorted(ends, chosen, "right")
    starts = ends - [len(listing.keys) for listing in listings]
    return [listing.take((chosen[origins == n] - starts[n]).tolist()) for n, listing in enumerate(listings)]
