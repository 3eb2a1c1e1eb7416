"""Several channels of sound as one."""

from collections.abc import Sequence

import numpy as np

from logitcache.config.clips import Decoding

OPPOSED = -0.4  # a correlation below this is a swapped wire or a microphone out of phase, and no stereo image


def mean(channels: np.ndarray) -> np.ndarray:
    """Of float32 [channels, samples]."""
    return channels[0] if len(channels) == 1 else sum(channels[1:], channels[0]) / np.float32(len(channels))


def mono(blocks: Sequence[np.ndarray], decoding: Decoding) -> list[np.ndarray]:
    """The blocks of one excerpt, each [channels, samples], as means in which no channel cancels another."""
    counts = {len(block) for block in blocks}
    if decoding == 1 or len(counts) != 1 or counts == {1}:
        return list(map(mean, blocks))
    weights = _weights(np.concatenate(blocks, 1))
    return [mean(block * weights[:, None]) for block in blocks]


def _weights(channels: np.ndarray) -> np.ndarray:
    """Only the part of a channel that opposes a louder one is inverted, so what else the two hold is still heard."""
    centred = channels - channels.mean(1, np.float64, keepdims=True)
    products = np.einsum("in,jn->ij", centred, centred)
    powers = products.diagonal()
    correlations = products / np.sqrt(np.outer(powers, powers)).clip(min=1e-30)
    weights, upright = np.ones(len(channels), np.float32), list[int]()
    for channel in np.argsort(-powers, kind="stable").tolist():
        louder = min(upright, key=correlations[channel].__getitem__, default=channel)
        if correlations[channel, louder] < OPPOSED:
            weights[louder] -= 2 * products[channel, louder] / powers[louder]
        else:
            upright.append(channel)
    return weights
