"""The page's whole images: those that the teacher gives each class, and those that it is least sure of."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import ImageOps
from torch import Tensor

from logitcache.data.media import images
from logitcache.errors import CacheError, counted, some
from logitcache.replay.view_loader import ViewLoader
from logitcache.report import clips, markup
from logitcache.report.guesses import Guesses
from logitcache.report.markup import Html, tag

PER_CLASS = 8
CLASSES = 30
LEAST_SURE = 16
SIDE = 126


def whole_image(files: clips.Files, position: int, *lines: Any) -> Html:
    """A figure that ends with the file's name. An image that has changed is not shown."""
    key, row = files.samples.keys[position], files.samples.rows[position]
    name = key.rpartition("/")[2]
    lines = (*lines, tag("div", name, title=name if os.path.isabs(key) or key.startswith("..") else key))
    with contextlib.suppress(CacheError):
        if files.roots[row["origin"]].modality != "image":
            return clips.of_file(files, position, *lines)
        picture = np.asarray(ImageOps.pad(images.whole(files.roots, key, row), (SIDE, SIDE), color="white"))
        return markup.figure(picture, *lines)
    return Html()


def view(loader: ViewLoader, shown: Tensor, *lines: Any) -> Html:
    """A figure of one item of `Batch.images`."""
    if loader.recipe.modality == "audio":
        return clips.of_sound(shown.numpy(), loader.spec().rate, *lines)
    pixels = shown.movedim(-3, -1).numpy()
    return clips.of_frames(pixels, *lines) if loader.recipe.modality == "video" else markup.figure(pixels, *lines)


def sections(loader: ViewLoader, guesses: Guesses, names: list[str]) -> list[Html]:
    def row(positions: Iterable[int]) -> Html:
        figures = []
        for n in positions:
            (first, second), (likeliest, next_likeliest) = guesses.classes[n], guesses.probabilities[n]
            best = tag("div", tag("b", f"{likeliest:.2f} {names[first]}"), title=names[first])
            other = f"{next_likeliest:.2f} {names[second]}" if next_likeliest >= 0.005 else "\N{NO-BREAK SPACE}"
            figures.append(whole_image(loader, n, best, other))
        return tag("div", *figures, class_="row")

    counts = np.bincount(guesses.classes[guesses.shown, 0], minlength=len(names) - 1)
    largest = [place for place in np.argsort(-counts, kind="stable")[:CLASSES].tolist() if counts[place]]
    note = "Each row runs from the surest image to the least sure, by the teacher's mean over the stored views."
    if len(guesses.shown) < len(loader.samples):
        note += f" The counts are of {len(guesses.shown):,} images drawn at random."
    if np.count_nonzero(counts) > CLASSES:
        note += f" These are the {CLASSES} largest classes."
    if empty := [names[place] for place in np.flatnonzero(counts == 0)]:
        note += f" No image is given {some(empty, 10)}."
    parts = [tag("h2", "What the teacher gives each class"), tag("p", note)]
    for place in largest:
        members = guesses.given(place)
        spread = np.unique(np.linspace(0, len(members) - 1, min(PER_CLASS, len(members))).round().astype(int))
        share = f"{counted(int(counts[place]), 'image')}, {counts[place] / counts.sum():.0%}"
        parts += [tag("h3", f"{names[place]} ", tag("small", share)), row(members[spread].tolist())]
    doubtful = guesses.least_sure()[:LEAST_SURE]
    note = "The teacher is least sure of these. The CSV file beside this page lists them all, with a column to fill in."
    return [*parts, tag("h2", "Images to label next"), tag("p", note), row(doubtful.tolist())]
