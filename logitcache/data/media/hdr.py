"""Frames of high dynamic range as sRGB. The curves are those of ITU-R BT.2100, and white is that of BT.2408."""

import functools

import cv2
import numpy as np

PQ, HLG = 16, 18  # a frame's `color_trc`
BT709 = 1  # its `color_primaries`, if they are sRGB's already
WHITE_NITS, HLG_PEAK_NITS = 203, 1000
KNEE = 0.9  # light up to this share of white is kept, and all that is brighter shares the rest of the range
_LEVELS = 65535
_LUMINANCE = np.array([[0.2627, 0.6780, 0.0593]])
_FROM_BT2020 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])


@functools.cache
def _light(curve: int) -> np.ndarray:
    """For each 16-bit level. That of PQ is in nits, and that of HLG is the scene's, from 0 to 1."""
    signal = np.linspace(0, 1, _LEVELS + 1)
    if curve == HLG:
        logarithmic = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, logarithmic).astype(np.float32)
    root = signal ** (32 / 2523)
    ratio = (root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)
    return (10_000 * ratio ** (8192 / 1305)).astype(np.float32)


@functools.cache
def _srgb_levels() -> np.ndarray:
    light = np.linspace(0, 1, _LEVELS + 1)
    return np.rint(255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)).astype("u1")


def to_srgb(pixels: np.ndarray, curve: int, primaries: int) -> np.ndarray:
    """From uint16 [height, width, 3] to uint8."""
    nits = _light(curve)[pixels]
    if curve == HLG:
        nits *= HLG_PEAK_NITS * cv2.transform(nits, _LUMINANCE)[..., None] ** 0.2
    light = (nits if primaries == BT709 else cv2.transform(nits, _FROM_BT2020)).clip(0) / WHITE_NITS
    # All three colours are dimmed alike, which keeps the hue of a highlight.
    brightest = np.maximum(np.maximum(light[..., :1], light[..., 1:2]), light[..., 2:]).clip(KNEE)
    light *= (1 - (1 - KNEE) ** 2 / (brightest + 1 - 2 * KNEE)) / brightest
    return _srgb_levels()[(light * _LEVELS + 0.5).astype(np.uint16)]
