"""Finds a cache's samples in the data as it is today: moved, renamed, relabelled, changed or gone."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from logitcache.data import discovery
from logitcache.data.listing import Listing, Root
from logitcache.data.media import modalities
from logitcache.data.samples import Samples
from logitcache.data.source import Span

# Data up to these limits is hashed whenever a cache opens. Larger data is compared by name and size, and each
# file's hash is verified when it is read.
HASH_ALL_FILES = 100_000
HASH_ALL_BYTES = 1 << 30
DISTANT_SHARE = 1 / 64  # of those limits, where each read is a request to a server

Measure = Callable[[Root, Sequence[str], Sequence[Span]], Iterable[int]]


@dataclass(frozen=True)
class Located:
    samples: Samples  # the same images in the same order, under today's keys and labels
    roots: tuple[Root, ...]
    lost: np.ndarray  # positions of the samples that are nowhere
    changed: list[str]  # lost keys that now hold other bytes
    missing: list[str]  # lost keys that are gone
    moved: int
    unknown: list[Listing]  # per origin: the files that are no sample
    unhashed: int = 0  # how many samples were compared by name and size only, or not at all


def locate(samples: Samples, listings: Sequence[Listing], *, thorough: bool = False) -> Located:
    """Only listed files are opened, so a key in a cache cannot name anything outside the data."""
    roots = discovery.roots_of(listings)
    entries = [(origin, *pair) for origin, listing in enumerate(listings) for pair in zip(listing.keys, listing.spans)]
    labels = [label for listing in listings for label in listing.labels]
    keys, named = list(samples.keys), _by_name(samples, entries)

    distant = any(root.is_distant for root in roots)
    share = DISTANT_SHARE if distant else 1
    total = samples.rows["bytes"].sum(dtype=np.int64)
    small = len(samples) <= share * HASH_ALL_FILES and total <= share * HASH_ALL_BYTES

    def measured(function: Measure, chosen: np.ndarray) -> np.ndarray:
        def of_part(part: np.ndarray) -> np.ndarray:
            values: list[int] = []
            for origin, group in itertools.groupby((entries[n] for n in part.tolist()), key=lambda entry: entry[0]):
                _, own_keys, spans = zip(*group)
                values += function(roots[origin], own_keys, spans)
            return np.array(values, np.uint64)

        order = np.argsort(chosen)  # each source is read in its own order
        result = np.zeros(len(chosen), np.uint64)
        if small or distant or not all(root.path for root in roots):
            result[order] = of_part(chosen[order])
        else:
            with ThreadPoolExecutor(16) as threads:  # large data often lies on a network
                result[order] = np.concatenate(list(threads.map(of_part, np.array_split(chosen[order], 256))))
        return result

    found = named.copy()
    doubted = np.flatnonzero(named >= 0)
    unhashed = 0
    if not thorough and not small:
        sizes = measured(_sizes, named[doubted])
        same_size = sizes == samples.rows["bytes"][doubted]
        if (
            distant
        ):  # a list or a web server's listing gives no sizes, and asking for each would cost as much as reading
            is_distant = np.array([root.is_distant for root in roots])
            same_size |= (sizes == 0) & is_distant[[entries[n][0] for n in named[doubted].tolist()]]
        unhashed = int(same_size.sum())
        doubted = doubted[~same_size]
    found[doubted[measured(modalities.hashes, named[doubted]) != samples.rows["hash"][doubted]]] = -1
    free = np.ones(len(entries), bool)
    free[found[found >= 0]] = False

    moved = 0
    if (found < 0).any():
        candidates = defaultdict(list)
        unclaimed = np.flatnonzero(free)
        for entry, digest in zip(unclaimed.tolist(), measured(modalities.hashes, unclaimed).tolist()):
            candidates[digest].append(entry)
        for position in np.flatnonzero(found < 0).tolist():
            if matches := candidates.get(int(samples.rows["hash"][position])):
                found[position] = matches.pop(0)
                free[found[position]] = False
                moved += 1
        _stand_in_for_duplicates(samples.rows["hash"], found)

    lost = np.flatnonzero(found < 0)
    unknown = [replace(listing.take([]), ignored=Counter()) for listing in listings]
    for entry in np.flatnonzero(free).tolist():
        unknown[entries[entry][0]].add(entries[entry][1], labels[entry], entries[entry][2])
    rows, chosen = samples.rows.copy(), found.tolist()
    rows["origin"] = [entries[n][0] if n >= 0 else 0 for n in chosen]
    rows["offset"] = [entries[n][2][0] if n >= 0 else -1 for n in chosen]
    today = Samples.of(
        rows,
        [entries[n][1] if n >= 0 else key for n, key in zip(chosen, keys)],
        [labels[n] if n >= 0 else None for n in chosen],
    )
    changed = [keys[n] for n in lost if named[n] >= 0]
    return Located(today, roots, lost, changed, [keys[n] for n in lost if named[n] < 0], moved, unknown, unhashed)


def _sizes(root: Root, keys: Sequence[str], spans: Sequence[Span]) -> Iterable[int]:
    """0, which no sample has, where the source cannot tell."""
    return (stat.size or 0 for stat in root.stat(keys, spans))


def _by_name(samples: Samples, entries: list[tuple[int, str, Span]]) -> np.ndarray:
    """Each sample's entry, or -1. Two origins may use one key, and adding an archive numbers them anew."""
    exact, anywhere = (
        {entry[:2]: n for n, entry in enumerate(entries)},
        {key: n for n, (_, key, _) in enumerate(entries)},
    )
    pairs = zip(samples.rows["origin"].tolist(), samples.keys)
    return np.array([exact.get(pair, anywhere.get(pair[1], -1)) for pair in pairs], np.int64)


def _stand_in_for_duplicates(hashes: np.ndarray, found: np.ndarray) -> None:
    """A deleted copy is not lost while another sample has the same bytes."""
    twins = np.flatnonzero((found >= 0) & np.isin(hashes, hashes[found < 0]))
    entry = dict(zip(hashes[twins].tolist(), found[twins].tolist()))
    for position in np.flatnonzero(found < 0):
        found[position] = entry.get(int(hashes[position]), -1)
