"""What shows through transparent pixels: white, unless the picture would be lost against it."""

import numpy as np
from PIL import Image, ImageStat

CLEAR, OPAQUE = 8, 247  # levels of alpha
FAINT = 0.15  # of the contrast that the picture has on black


def on(ground: str, image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image.convert("RGBA")).convert("RGB")


def rescued(image: Image.Image) -> Image.Image | None:
    """The RGB picture, if white would blank or bleach it. docs/shipping.md has the same rule for apps."""
    image = image.convert("RGBA")
    alpha = np.asarray(image.getchannel("A"))
    if alpha.min() >= OPAQUE:
        return None
    # An outline is nearly all clear or opaque. What is not may be infrared or depth, or have been left unset.
    is_outline = alpha.max() > CLEAR and 2 * np.count_nonzero((alpha > CLEAR) & (alpha < OPAQUE)) < alpha.size
    if not is_outline and _contrast(colours := image.convert("RGB")) > 1:
        return colours
    return black if _contrast(on("white", image)) < FAINT * _contrast(black := on("black", image)) else None


def _contrast(image: Image.Image) -> float:
    return max(ImageStat.Stat(image).stddev)
