"""Images of more than 8 bits: how their values become 0 to 255, and whether that shows the picture."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

ARRAY_MAGIC = b"\x93NUMPY"
DARK = 64  # an image whose brightest pixel stays below this level is nearly black


class Extremes(NamedTuple):
    low: float
    high: float
    is_float: bool

    @classmethod
    def of(cls, values: np.ndarray) -> "Extremes":
        finite = np.nan_to_num(values, posinf=0, neginf=0)
        return cls(float(finite.min()), float(finite.max()), values.dtype.kind == "f")

    def default_white(self) -> int:
        if self.is_float:
            return 1 if self.high <= 1 else 255
        return 65535


class Doubt(NamedTuple):
    message: str
    is_grave: bool  # the default range is plainly not that of the data


def array_file(pixels: np.ndarray) -> bytes:
    """An array [H, W] or [H, W, C] as the bytes of an uncompressed file that `decode` reads."""
    pixels = np.ascontiguousarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    buffer = io.BytesIO()
    if pixels.dtype in (np.uint8, np.bool_):
        image = Image.fromarray(pixels)
        image.save(buffer, "PPM" if image.mode in ("RGB", "L") else "TIFF")
    else:
        np.save(buffer, pixels[..., :3] if pixels.ndim == 3 else pixels)
    return buffer.getvalue()


def to_8_bits(values: np.ndarray, pixel_range: tuple[float, float] | None) -> np.ndarray:
    if pixel_range:
        black, white = pixel_range
        levels = (np.nan_to_num(values.astype(np.float64), nan=black) - black) * (255 / (white - black))
    elif values.dtype.kind == "f":
        values = np.nan_to_num(values)
        levels = values * (255 if values.max() <= 1 else 1)
    else:
        return (values.astype(np.int64).clip(0, 65535) >> 8).astype(np.uint8)
    return levels.clip(0, 255).round().astype(np.uint8)


def judge(images: Sequence[tuple[str, Extremes]], pixel_range: tuple[float, float] | None, total: int) -> Doubt | None:
    """Whether some of these deep images, among `total` of any depth, come out nearly black or clipped."""
    dark, clipped, far_out = [], [], False
    for key, extremes in images:
        black, white = pixel_range or (0, extremes.default_white())
        if (beyond := max(black - extremes.low, extremes.high - white)) > 0:
            clipped.append(key)
            far_out |= beyond > (white - black) / 10
        elif (extremes.high - black) * 256 < (white - black + (not extremes.is_float)) * DARK:
            dark.append(key)
    scales = {extremes.default_white() for _, extremes in images if extremes.is_float and not pixel_range}
    if not dark and not clipped and len(scales) < 2:
        return None
    low = min(extremes.low for _, extremes in images)
    high = max(extremes.high for _, extremes in images)
    whole = not any(extremes.is_float for _, extremes in images)
    suggested = (0, 2 ** int(high).bit_length() - 1) if whole and low >= 0 else (low, high)
    kinds = [f"{len(keys):,} {word}" for word, keys in (("nearly black", dark), ("clipped", clipped)) if keys]
    finding = "some run up to 1 and some further"
    if kinds:
        finding = f"{' and '.join(kinds)} would be seen, such as {(dark + clipped)[0]}"
    # A few dark ones among others of their depth are photos of the night.
    is_usual = 2 * len(dark + clipped) > len(images) > total / 100
    return Doubt(
        f"Of {len(images):,} image(s) with more than 8 bits, {finding}. Their values run from {low:g} to {high:g}. Say "
        f"which values are black and white with pixel_range, for example --set 'pixel_range=[{suggested[0]:g}, "
        f"{suggested[1]:g}]'.",
        is_grave=not pixel_range and (is_usual or far_out or len(scales) > 1),
    )
