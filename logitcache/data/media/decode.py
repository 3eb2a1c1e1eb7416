"""Bytes to upright RGB pixels. Pillow judges and decodes every format; OpenCV decodes ordinary JPEGs faster."""

import contextlib
import functools
import io
import warnings
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from logitcache.data.media import depth, transparency
from logitcache.data.samples import HAS_SOUND, LOST_ON_WHITE
from logitcache.errors import missing_extra

MAX_PIXELS = 178_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_JPEG_SCALES = (0, cv2.IMREAD_REDUCED_GRAYSCALE_2, cv2.IMREAD_REDUCED_GRAYSCALE_4, cv2.IMREAD_REDUCED_GRAYSCALE_8)


class Undecodable(Exception):
    """The bytes are no whole image, sound or video."""


class Header(NamedTuple):
    height: int
    width: int
    # Of an image: the EXIF orientation (1 to 8) of an RGB or grey JPEG; LOST_ON_WHITE; or else 0.
    # Of a sound or a video: its length in milliseconds, plus HAS_SOUND unless it is silent.
    detail: int
    extremes: depth.Extremes | None = None  # of an image with more than 8 bits

    @classmethod
    def of_clip(cls, height: int, width: int, seconds: float, has_sound: bool) -> "Header":
        return cls(height, width, round(1000 * seconds) + (HAS_SOUND if has_sound else 0))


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
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return 1  # which is quicker to see than to ask
    with contextlib.suppress(Exception):  # broken metadata does not make a broken picture
        if (value := image.getexif().get(0x0112)) in range(1, 9):
            return int(value or 1)
    return 1


def examine(data: bytes) -> Header:
    """Decodes all of the file, so that what passes here will not fail days later."""
    with warnings.catch_warnings(action="ignore"):
        try:
            image = None if data.startswith(depth.ARRAY_MAGIC) else _open(data)
            if image is None or image.format not in ("JPEG", "MPO") or image.mode not in ("RGB", "L"):
                is_lost = bool(image and image.has_transparency_data and transparency.rescued(image))
                image, values = _load(data, image, None, 0)
                extremes = None if values is None else depth.Extremes.of(values)
                return Header(image.height, image.width, LOST_ON_WHITE * is_lost, extremes)
            (width, height), orientation = image.size, _orientation(image)
            image.draft("L", (1, 1))
            image.load()
            return Header(width, height, orientation) if orientation > 4 else Header(height, width, orientation)
        except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, IndexError, KeyError) as error:
            raise Undecodable(str(error) or type(error).__name__) from error


def open_rgb(data: bytes, pixel_range: tuple[float, float] | None = None, detail: int = 0) -> Image.Image:
    """The upright RGB image at full size. `pixel_range` is for images of more than 8 bits."""
    with warnings.catch_warnings(action="ignore"):
        return _load(data, None if data.startswith(depth.ARRAY_MAGIC) else _open(data), pixel_range, detail)[0]


def _load(
    data: bytes, image: Image.Image | None, pixel_range: tuple[float, float] | None, detail: int
) -> tuple[Image.Image, np.ndarray | None]:
    """The upright RGB image, and its own values if they have more than 8 bits. `image` is None for a NumPy array."""
    if image is None:
        array = np.load(io.BytesIO(data))
        return Image.fromarray(depth.to_8_bits(array, pixel_range)).convert("RGB"), array
    image.load()
    deep_colour = _has_deep_colour(image, data)
    if _orientation(image) != 1:
        with contextlib.suppress(Exception):  # it turns the pixels first, then may fail to rewrite the metadata
            ImageOps.exif_transpose(image, in_place=True)
    values = None
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
    elif deep_colour:  # Pillow keeps only the high byte of each channel, which is the default range
        values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
        values = None if values is None else values[..., ::-1]
    if values is not None and (pixel_range or values.ndim == 2):
        image = Image.fromarray(depth.to_8_bits(values, pixel_range))
    elif image.has_transparency_data:
        image = (detail == LOST_ON_WHITE and transparency.rescued(image)) or transparency.on("white", image)
    return image if image.mode == "RGB" else image.convert("RGB"), values


def _has_deep_colour(image: Image.Image, data: bytes) -> bool:
    if image.format == "TIFF":
        return max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) > 8  # type: ignore[attr-defined]
    return image.format == "PNG" and data[24] == 16  # the bit depth in its header


def decoded_shape(heights: np.ndarray, widths: np.ndarray, decode_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Sizes after halving for as long as the short side stays at least `decode_size`."""
    heights, widths = heights.astype(np.int64), widths.astype(np.int64)
    halvings = np.frexp(np.maximum(np.minimum(heights, widths) // decode_size, 1))[1] - 1
    return -(-heights >> halvings), -(-widths >> halvings)


def decode(
    data: bytes, header: Header, shape: tuple[int, int], pixel_range: tuple[float, float] | None = None
) -> np.ndarray:
    """uint8 [height, width, 3] at `shape`, which comes from `decoded_shape`."""
    pixels = None
    if 0 < header.detail < LOST_ON_WHITE:
        halvings = min(3, round(header.height / shape[0]).bit_length() - 1)
        flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | _JPEG_SCALES[halvings]
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    pixels = (
        np.asarray(open_rgb(data, pixel_range, header.detail)) if pixels is None else _upright(pixels, header.detail)
    )
    return pixels if pixels.shape[:2] == shape else cv2.resize(pixels, shape[::-1], interpolation=cv2.INTER_AREA)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    flip = (None, 1, -1, 0)[(orientation - 1) % 4]
    return pixels if flip is None else cv2.flip(pixels, flip)
