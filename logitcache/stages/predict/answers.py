"""The images that `predict` is asked about, and what a model says about them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from logitcache import console
from logitcache.config.commands import PredictConfig
from logitcache.data import discovery
from logitcache.data.index import index
from logitcache.data.listing import Listing, PixelRange, Root
from logitcache.data.samples import Samples
from logitcache.data.source import NOUNS, is_of
from logitcache.errors import LogitcacheError
from logitcache.remote.url import is_location


@dataclass(frozen=True)
class Images:
    samples: Samples  # in the order of the answers
    roots: tuple[Root, ...]
    skipped: list[str]
    is_split: bool  # they are the validation part of their data


@dataclass(frozen=True)
class Answers:
    images: Images
    names: list[str]
    probabilities: Iterator[np.ndarray]  # by batch
    thresholds: np.ndarray | None = None  # of tags


def find(config: PredictConfig, pixel_range: PixelRange | None, hears: bool = False) -> Images:
    """`pixel_range` is the model's own."""
    listings, is_split = _listings(config)
    listings = discovery.with_pixel_range(listings, config.pixel_range or pixel_range)
    found = index(listings, config, hears=hears)
    if not len(found.samples):
        raise LogitcacheError(f"No {NOUNS[config.modality]} in {discovery.name_of(config.data)} can be decoded.")
    return Images(_in_order(found.samples), discovery.roots_of(listings), list(found.skipped), is_split)


def _listings(config: PredictConfig) -> tuple[list[Listing], bool]:
    """The images, and whether they are the validation part of split data."""
    data = config.data
    if is_location(data) and is_of(config.modality, data.name) and data.is_file():
        return [discovery.one_image(data, config)], False
    found = discovery.find_to_predict(data, config)
    discovery.require_images(found.listings, data)
    discovery.warn_of_unused(config, found.listings, [data, config.reference])
    if found.has_validation:
        console.say(
            f"{discovery.name_of(data)} is split, so this is about its validation part. Name another to get that."
        )
    return found.listings, found.has_validation


def _in_order(samples: Samples) -> Samples:
    places = list(zip(samples.rows["origin"].tolist(), samples.rows["offset"].clip(min=-1).tolist(), samples.keys))
    return samples.take(np.array(sorted(range(len(places)), key=places.__getitem__)))
