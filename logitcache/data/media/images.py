"""A sample's pixels, from bytes that are proved to be the ones that were indexed."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from logitcache.data import discovery
from logitcache.data.listing import Root
from logitcache.data.media import decode
from logitcache.data.source import NOUNS
from logitcache.errors import CacheError, LogitcacheError


def decoded(roots: Sequence[Root], key: str, row: np.void, shape: tuple[int, int]) -> np.ndarray:
    """uint8 [height, width, 3] at `shape`, which comes from `decode.decoded_shape`. Views are made from these."""
    header = decode.Header(int(row["height"]), int(row["width"]), int(row["detail"]))
    return decode.decode(verified(roots, key, row), header, shape, roots[row["origin"]].pixel_range)


def whole(roots: Sequence[Root], key: str, row: np.void) -> Image.Image:
    """The upright RGB image at full size. Models are scored on these."""
    return decode.open_rgb(verified(roots, key, row), roots[row["origin"]].pixel_range, int(row["detail"]))


@contextlib.contextmanager
def unchanged(key: str) -> Iterator[None]:
    """For a command that has just indexed the image itself."""
    try:
        yield
    except CacheError as error:
        raise LogitcacheError(f"The image {key} changed or went during the run. Run the command again.") from error


def verified(roots: Sequence[Root], key: str, row: np.void) -> bytes:
    data = discovery.read_sample(roots, key, row)
    if data is None or discovery.content_hash(data) != row["hash"]:
        what, kind = ("is gone", "missing_image") if data is None else ("has changed", "changed_image")
        raise CacheError(
            f"The {NOUNS[roots[0].modality]} {key} in {roots[row['origin']].name} {what}. Restore it, give --data to "
            "look for it, or leave its views out with --skip-changed.",
            kind,
        )
    return data
