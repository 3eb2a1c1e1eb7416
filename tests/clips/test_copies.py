"""Sounds and videos that were saved again are copies, and those that are merely alike are not."""

from pathlib import Path

import numpy as np
import pytest
from clip_support import make_sounds, make_videos, write_scenes, write_sound

from logitcache.config.commands import EvalConfig
from logitcache.data import discovery
from logitcache.data.index import index
from logitcache.data.learnt import Learnt

pytestmark = pytest.mark.usefixtures("empty")


def listed(folder, modality):
    config = EvalConfig(model="unused", data=folder, modality=modality, workers=0)
    listings = discovery.find(Path(folder), config, quiet=True).listings
    return index(listings, config).samples, discovery.roots_of(listings)


def copies_in(folder, modality):
    samples, roots = listed(folder, modality)
    return sorted(samples.take(Learnt.of(*listed("data", modality)).holds(samples, roots)).keys)


def tune(seed):
    times, notes = np.arange(3000) / 16_000, np.random.default_rng(seed).uniform(200, 2000, 8)
    return np.concatenate([0.3 * np.sin(2 * np.pi * hertz * times) * np.hanning(3000) for hertz in notes])


def test_sounds():
    make_sounds("data", 30), make_sounds("others", 30, seed=1)
    for n, ending in enumerate(("flac", "mp3", "ogg")):
        write_sound(f"data/tune/{n}.wav", tune(n))
        write_sound(f"others/tune/{n}.{ending}", 0.7 * tune(n))
        write_sound(f"others/tune/new{n}.wav", tune(10 + n))
    assert copies_in("others", "audio") == ["tune/0.flac", "tune/1.mp3", "tune/2.ogg"]


def test_videos():
    make_videos("data", 9), make_videos("others", 9, seed=1)
    write_scenes(Path("data/red/a.mp4"), ["red"], seed=77)
    write_scenes(Path("others/red/a.mkv"), ["red"], seed=77)
    assert copies_in("others", "video") == ["red/a.mkv"]
