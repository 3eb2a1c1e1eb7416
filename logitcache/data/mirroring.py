"""Tells from the labels whether mirroring an image changes its class."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from logitcache import console
from logitcache.data import copies
from logitcache.data.listing import Root
from logitcache.data.samples import Samples

MOST_IMAGES = 4096
FEWEST_TURNED = 6  # images of one class, which luck alone would not all turn into one other class
AS_TYPICAL = 0.8  # how like the other class the mirror images must be, beside the originals and their own
_SIDES = re.compile("left|right|east|west|(?:counter|anti)?[ _-]?clockwise|c?cw|(?<![a-z])[lr](?![a-z])")


def recipe_keys(samples: Samples, roots: Sequence[Root]) -> dict[str, Any]:
    """What the default recipe must change, so that no view gets the label of its mirror image."""
    if roots[0].modality == "audio" or not (pair := _by_names(samples.classes) or _by_looks(samples, roots)):
        return {}
    console.say(f"Mirroring turns {pair[0]} into {pair[1]}, so views are not flipped (hflip=0).")
    return {"hflip": 0.0}


def _by_names(classes: list[str]) -> tuple[str, str] | None:
    seen: dict[str, str] = {}
    for name in classes:
        rest, sides = _SIDES.subn("|", name.lower())
        if sides and (other := seen.setdefault(rest, name)).lower() != name.lower():
            return other, name
    return None


def _by_looks(samples: Samples, roots: Sequence[Root]) -> tuple[str, str] | None:
    """Whether most images of one label, once mirrored, are nearest to those of one other label."""
    samples = samples.take(np.flatnonzero(samples.rows["label"] >= 0)[:MOST_IMAGES])
    if roots[0].modality != "image" or not len(samples):
        return None
    own, labels = copies.signatures(samples, roots), samples.rows["label"]
    nearest = []
    for looks in (own, copies.mirrored(own)):
        np.fill_diagonal(cosines := looks @ own.T, -math.inf)
        nearest.append((labels[cosines.argmax(1)], cosines.max(1)))
    (plain, plain_cosines), (turned, turned_cosines) = nearest
    for label in np.unique(labels).tolist():
        members = labels == label
        other = np.bincount(turned[members]).argmax()
        gain = np.count_nonzero(turned[members] == other) - np.count_nonzero(plain[members] == other)
        is_typical = np.median(turned_cosines[members]) >= AS_TYPICAL * np.median(plain_cosines[members]) > 0.5
        if other != label and gain >= max(FEWEST_TURNED, members.sum() / 2) and is_typical:
            names = samples.label_names()
            return str(names[members.argmax()]), str(names[(labels == other).argmax()])
    return None
