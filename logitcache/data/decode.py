"""Bytes to upright RGB pixels. Pillow judges and decodes every format; OpenCV decodes ordinary JPEGs faster."""

import contextlib
import functools
import io
import warnings
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from logitcache.errors import missing_extra

cv2.setNumThreads(0)  # parallelism comes from worker processes, and a thread pool does not survive a fork

MAX_PIXELS = 178_000_000
BACKGROUND = (255, 255, 255, 255)  # what shows through transparent pixels
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_JPEG_SCALES = (0, cv2.IMREAD_REDUCED_GRAYSCALE_2, cv2.IMREAD_REDUCED_GRAYSCALE_4, cv2.IMREAD_REDUCED_GRAYSCALE_8)


class Undecodable(Exception):
    """The bytes are no whole image."""


class Header(NamedTuple):
    height: int
    width: int
    jpeg: int  # the EXIF orientation (1 to 8) of an RGB or grey JPEG; 0 for anything else


@functools.cache
def _formats() -> tuple[str, ...]:
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _open(data: bytes) -> Image.Image:
    if not data:
        raise Undecodable("the file is empty")
    try:
        image = Image.open(io.BytesIO(data), formats=_formats())
    except UnidentifiedImageError:
        if data[4:12] in _HEIC_BRANDS and "HEIF" not in _formats():
            raise missing_extra("heic", "Reading HEIC images") from None
        raise Undecodable("not an image in a supported format") from None
    except Image.DecompressionBombError:
        raise Undecodable(f"more than the limit of {MAX_PIXELS:,} pixels") from None
    if image.width * image.height > MAX_PIXELS:
        raise Undecodable(f"more than the limit of {MAX_PIXELS:,} pixels")
    return image


def _orientation(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # broken metadata does not make a broken picture
        if (value := image.getexif().get(0x0112)) in range(1, 9):
            return int(value or 1)
    return 1


def examine(data: bytes) -> Header:
    """Decodes all of the file, so that what passes here will not fail days later."""
    with warnings.catch_warnings(action="ignore"):
        try:
            image = _open(data)
            if image.format not in ("JPEG", "MPO") or image.mode not in ("RGB", "L"):
                image = open_rgb(data)
                return Header(image.height, image.width, 0)
            (width, height), orientation = image.size, _orientation(image)
            image.draft("L", (1, 1))
            image.load()
            return Header(width, height, orientation) if orientation > 4 else Header(height, width, orientation)
        except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, IndexError, KeyError) as error:
            raise Undecodable(str(error) or type(error).__name__) from error


def open_rgb(data: bytes) -> Image.Image:
    """The upright RGB image at full size."""
    with warnings.catch_warnings(action="ignore"):
        image = _open(data)
        image.load()
        if _orientation(image) != 1:
            with contextlib.suppress(Exception):  # it turns the pixels first, then may fail to rewrite the metadata
                ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        elif image.mode == "F":
            values = np.nan_to_num(np.asarray(image))
            image = Image.fromarray((values * (255 if values.max() <= 1 else 1)).clip(0, 255).round().astype(np.uint8))
        elif image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def decoded_shape(heights: np.ndarray, widths: np.ndarray, decode_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Sizes after halving for as long as the short side stays at least `decode_size`."""
    heights, widths = heights.astype(np.int64), widths.astype(np.int64)
    halvings = np.frexp(np.maximum(np.minimum(heights, widths) // decode_size, 1))[1] - 1
    return -(-heights >> halvings), -(-widths >> halvings)


def decode(data: bytes, header: Header, shape: tuple[int, int]) -> np.ndarray:
    """uint8 [height, width, 3] at `shape`, which comes from `decoded_shape`."""
    pixels = None
    if header.jpeg:
        halvings = min(3, round(header.height / shape[0]).bit_length() - 1)
        flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | _JPEG_SCALES[halvings]
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    pixels = np.asarray(open_rgb(data)) if pixels is None else _upright(pixels, header.jpeg)
    return pixels if pixels.shape[:2] == shape else cv2.resize(pixels, shape[::-1], interpolation=cv2.INTER_AREA)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    flip = (None, 1, -1, 0)[(orientation - 1) % 4]
    return pixels if flip is None else cv2.flip(pixels, flip)
