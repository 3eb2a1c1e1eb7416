"""Finds out what a transformers image processor does, by showing it test pictures.

Its settings alone do not tell: one processor divides by the std twice, another swaps red and blue, and several resize
to more than the size that they state.
"""

import math
from typing import Any

import numpy as np
from PIL import Image

from logitcache.errors import ConfigError

_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_TEST_COLOUR = (40, 130, 220)


class Preprocessing:
    """A processor's work in timm's terms. `mean` and `std` are in RGB order, even if the model takes BGR."""

    def __init__(self, processor: Any, channels: int, name: str) -> None:
        self._processor = processor
        self._mode = "L" if channels == 1 else "RGB"
        self._name = name
        self.interpolation = _interpolation(processor)
        self._measure_colours()
        self._measure_geometry()

    def whole_image(self, image: Image.Image) -> np.ndarray:
        """Returns the processor's own resized and cropped image, as uint8 RGB of shape [3, H, W]."""
        pixels = self._pixels(image).round().clip(0, 255).astype(np.uint8)
        return np.broadcast_to(pixels, (3, *pixels.shape[1:]))

    def _inputs(self, image: Image.Image) -> np.ndarray:
        """Returns what the model would get for this image."""
        try:
            values = self._processor(images=image.convert(self._mode), return_tensors="pt")["pixel_values"]
        except Exception as error:  # each processor has its own
            raise ConfigError(f"The image processor of {self._name} failed: {error}") from error
        if values.ndim != 4 or len(values) != 1:
            raise ConfigError(
                f"The image processor of {self._name} cuts an image into patches or tiles. "
                "Use a variant of the model that takes whole images of a fixed size."
            )
        return values[0].double().numpy()

    def _pixels(self, image: Image.Image) -> np.ndarray:
        """Returns the same with the colour changes undone: RGB from 0 to 255."""
        inputs = self._inputs(image)
        if self.bgr:
            inputs = inputs[::-1]
        return 255 * (inputs * np.reshape(self.std, (-1, 1, 1)) + np.reshape(self.mean, (-1, 1, 1)))

    def _measure_colours(self) -> None:
        def response(colour: tuple[int, int, int]) -> np.ndarray:
            inputs = self._inputs(Image.new("RGB", (64, 64), colour))
            return inputs[:, inputs.shape[1] // 2, inputs.shape[2] // 2]

        black = response((0, 0, 0))
        span = response((255, 255, 255)) - black
        seen = 255 * (response(_TEST_COLOUR) - black) / span
        shown = np.ravel(np.asarray(Image.new("RGB", (1, 1), _TEST_COLOUR).convert(self._mode)))
        self.bgr = not np.allclose(seen, shown, atol=0.1)
        if not np.allclose(seen[::-1] if self.bgr else seen, shown, atol=0.1) or span.min() <= 0:
            raise ConfigError(
                f"The image processor of {self._name} changes colours in a way that no mean and std describe. "
                "Wrap the processor's steps and the model in one module, and give that as a logitcache.Teacher."
            )
        if self.bgr:
            black, span = black[::-1], span[::-1]
        self.mean = _tidy(-black / span, getattr(self._processor, "image_mean", None))
        self.std = _tidy(1 / span, getattr(self._processor, "image_std", None))

    def _measure_geometry(self) -> None:
        height, width = self._inputs(Image.new("RGB", (600, 600))).shape[1:]
        self.size = (height, width)
        # Each picture is twice as wide as high, and its brightness tells where a pixel came from.
        rows, columns = np.indices((1024, 2048))
        down = self._pixels(Image.fromarray((rows // 4).astype(np.uint8)))[0]
        across = self._pixels(Image.fromarray((columns // 8).astype(np.uint8)))[0]
        self.fixed_size = down.shape == self.size
        resized_height = _full_length(down[:, down.shape[1] // 2])
        resized_width = _full_length(across[len(across) // 2])
        keeps_aspect = abs(resized_width / resized_height - 2) < 0.1
        self.crop_mode = "center" if keeps_aspect else "squash"
        self.crop_pct = height / resized_height
        if math.floor(height / self.crop_pct) < resized_height:  # timm rounds this quotient down
            self.crop_pct = math.nextafter(self.crop_pct, 0)


def _interpolation(processor: Any) -> str:
    resample = getattr(processor, "resample", None)
    if isinstance(resample, int):
        return _INTERPOLATIONS[resample]
    return getattr(processor, "data_config", {}).get("interpolation", "bicubic")  # a timm model inside transformers


def _tidy(measured: np.ndarray, stated: Any) -> tuple[float, ...]:
    """Returns the stated values if the measured ones confirm them, so that a cache's id holds no rounding noise."""
    if stated is not None and np.size(stated) in (1, len(measured)) and np.allclose(measured, stated, atol=1e-6):
        return tuple(np.broadcast_to(stated, measured.shape).astype(float).tolist())
    return tuple(float(f"{value:.6g}") + 0.0 for value in measured)


def _full_length(ramp: np.ndarray) -> int:
    """Returns how long a ramp through all 256 levels was before it was cropped to this."""
    inside = np.flatnonzero((ramp > 16) & (ramp < 240))  # neither padding nor a blurred edge
    return round(256 / np.polyfit(inside, ramp[inside], 1)[0])
