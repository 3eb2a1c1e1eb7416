"""Maps as matrices of pixels. In channels-last memory these are views."""

import math

from torch import Tensor

LONG_ROW = 512  # values


def of(maps: Tensor) -> Tensor:
    """[pixels, channels]"""
    return maps.permute(0, 2, 3, 1).reshape(-1, maps.shape[1])


def long(maps: Tensor) -> Tensor:
    """[rows, pixels in a row, channels]. torch's loops over a few channels take longer to start than to run."""
    channels = maps.shape[1]
    together = math.gcd(maps.numel() // channels, 1 << (LONG_ROW // channels).bit_length())
    return maps.permute(0, 2, 3, 1).contiguous().view(-1, together, channels)


def along(rows: Tensor, values: Tensor) -> Tensor:
    """One value for each channel, repeated along one of these long rows."""
    return values.expand(rows.shape[1:]).contiguous()


def as_maps(rows: Tensor, like: Tensor) -> Tensor:
    """With the batch, height and width of `like`."""
    return rows.view(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2)
