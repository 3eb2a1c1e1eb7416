"""Brings what earlier releases stored up to date as it is opened, so that no other file needs to know of them."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from logitcache import console
from logitcache.config.data import DataConfig
from logitcache.config.runtime import LoaderConfig
from logitcache.data import discovery, holdout, splits
from logitcache.data.decisions import Record
from logitcache.data.layouts import layout
from logitcache.data.listing import Listing
from logitcache.data.locate import locate
from logitcache.data.samples import Samples
from logitcache.data.tags import Label, Tags
from logitcache.errors import ConfigError, some

_LISTED_BY_0_1 = "listed as in 0.1.0"  # in a run's identity; that version itself left the key out


def checkpoint_of_format_1(state: dict[str, Any], automatic: Collection[str]) -> dict[str, Any]:
    """It does not say which keys were given, so all count as chosen whose default or preset has changed since."""
    from_presets = {"lr_base", "start_size", "smoothing", "freeze_epochs", "layer_decay"}
    return state | {
        "identity": {_LISTED_BY_0_1: True} | state["identity"] | {"relative_lr": None},
        "chosen": sorted({*automatic, *from_presets}),
        "unasked": [],
        "chose_length": False,
        "holds_out": None,
        "precision": "fp32",
        "crop_mode": "center",
        "tensor_sizes": None,
    }


def checkpoint_of_decoding_1(state: dict[str, Any]) -> dict[str, Any]:
    """One that names no decoding goes on with the same files and views, and is validated on four clips of each file."""
    if "clip_decoding" in state["identity"]:
        return state
    chosen = sorted({*state["chosen"], "clip_decoding"})
    return state | {"identity": state["identity"] | {"clip_decoding": 1}, "chosen": chosen, "scored_clips": 4}


def refuse_misread_run(folder: Path, saved: dict[str, Any], now: dict[str, Any], data_name: str) -> None:
    """`saved` and `now` are a `train` run's identities. Going on would only finish a wrong model."""
    if saved.get(_LISTED_BY_0_1) and any(saved.get(key, now[key]) != now[key] for key in ("images", "labels")):
        raise ConfigError(
            f"The run in {folder} learnt other images or labels than {data_name} gives now. Unless the data has "
            "changed, version 0.1.0 misread it, such as by taking its splits for classes or its test images for "
            "training. Give another --output for a new run."
        )


def listings_without_record(
    samples: Samples, data: Any, unlabelled: Sequence[Any], settings: DataConfig, records: dict[str, Record]
) -> list[Listing]:
    """For a cache that has not stored how its data was read. If today's reading fits it, that fills `records`.

    If not, its files are found by hash wherever they lie in the data, and keep their stored labels.
    """
    guessed: dict[str, Record] = {}
    layouts: list[layout.Layout] = []
    refusal = None
    try:
        training = discovery.list_training(data, unlabelled, settings, guessed, layouts.append)
    except ConfigError as error:
        training, layouts, refusal = [], [], error
    stored = samples.label_names()
    is_distant = any(listing.root.is_at_url for listing in training)  # version 0.1.0 could not read URLs
    if not is_distant and not _lie_as_stored(samples, stored, training):
        others = discovery.other_files([data, *unlabelled], settings, training)
        located = locate(samples, [*training, *others])
        present = np.setdiff1d(np.arange(len(samples)), located.lost)
        if refusal and not len(present):
            raise refusal
        found = located.samples.take(present)
        stored = [stored[position] for position in present]
        is_alike = _alike(stored, found.label_names())
        if not is_alike or (found.rows["origin"] >= len(training)).any():
            why = f"It cannot be read as it is: {refusal}" if refusal else "It would be read otherwise today."
            console.say(f"Data as saved: the cache's images are found by their content, and keep their labels. {why}")
            listings = _with_labels(training, others, found, stored)
            _warn_of_held_out(listings[len(training) :], layouts, len(samples))
            return listings
    for each in layouts:
        each.report()
    records.update(guessed)
    return training


def _lie_as_stored(samples: Samples, labels: Sequence[Label], listings: Sequence[Listing]) -> bool:
    """Judged without reading the files, which spares the usual cache a second hashing."""
    today = {
        (key, offset): label
        for listing in listings
        for key, (offset, _), label in zip(listing.keys, listing.spans, listing.labels)
    }
    places = list(zip(samples.keys, samples.rows["offset"].tolist()))
    return all(place in today for place in places) and _alike(labels, [today[place] for place in places])


def _alike(stored: Sequence[Label], today: Sequence[Label]) -> bool:
    """Whether most labelled images are grouped as they were. Classes may be renamed, and some labels corrected."""
    if _has_tags(stored) != _has_tags(today) and any(stored):
        return False
    pairs = Counter(pair for pair in zip(stored, today) if pair[0] is not None)
    old_names, new_names, agreeing = set(), set(), 0
    for (old, new), count in pairs.most_common():
        if new is not None and old not in old_names and new not in new_names:
            old_names.add(old)
            new_names.add(new)
            agreeing += count
    return not pairs or 2 * agreeing > pairs.total()


def _has_tags(labels: Sequence[Label]) -> bool:
    return any(isinstance(label, Tags) for label in set(labels))


def _with_labels(
    training: Sequence[Listing], others: Sequence[Listing], found: Samples, labels: Sequence[Label]
) -> list[Listing]:
    """All of `training`, and of `others` only what was `found`."""
    own = dict(zip(zip(found.rows["origin"].tolist(), found.keys), labels))
    listings = []
    for origin, listing in enumerate([*training, *others]):
        if origin >= len(training):
            listing = listing.take([n for n, key in enumerate(listing.keys) if (origin, key) in own])
        kept = [own.get((origin, key), label) for key, label in zip(listing.keys, listing.labels)]
        listings.append(replace(listing, labels=kept))
    return listings


def _warn_of_held_out(cached: Sequence[Listing], layouts: Sequence[layout.Layout], total: int) -> None:
    """Version 0.1.0 did not know every kind of split, and so took some validation images for training."""
    parts = [listing for each in layouts for split in splits.HELD_OUT for listing in each.parts.get(split, ())]
    held = {address for listing in parts for address in listing.root.addresses(listing.keys)}
    test_files = {os.path.realpath(str(path)) for each in layouts for path in each.unopened}
    keys = [
        key
        for listing in cached
        for key, address in zip(listing.keys, listing.root.addresses(listing.keys))
        if address in held or os.path.realpath(listing.root.name) in test_files
    ]
    if keys:
        console.warn(
            f"{len(keys):,} of the cache's {total:,} images are validation or test images, such as "
            f"{some(sorted(keys), 3)}. Students learn from them, so scores on them are too high. "
            "Make a new cache to hold them out."
        )


def validation_without_record(
    samples: Samples, data: Any, config: LoaderConfig, settings: DataConfig
) -> holdout.HeldOut | None:
    """The validation part by today's reading, less the files that the cache took for training."""
    try:
        held_out = holdout.own_folder(None, data, config, settings)
    except ConfigError:
        if discovery.holds(data, settings):
            raise
        return None
    if held_out is None:
        return None
    validation, roots = held_out
    suspects = samples.take(np.isin(samples.rows["hash"], validation.rows["hash"]))
    if len(suspects):  # those that the training part has too are mere duplicates
        lost = locate(suspects, discovery.find(data, settings, quiet=True).listings).lost
        validation = validation.take(~np.isin(validation.rows["hash"], suspects.rows["hash"][lost]))
    return (validation, roots) if len(validation) else None
