"""Hashes and decodes every file once, in parallel and in slices that survive an interruption."""

import contextlib
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from logitcache import console, files
from logitcache.config.runtime import RuntimeConfig
from logitcache.data.listing import Listing, PixelRange, Root
from logitcache.data.media import depth, modalities
from logitcache.data.samples import ROW, Samples, is_silent
from logitcache.data.source import NOUNS, Span
from logitcache.errors import ConfigError, LogitcacheError, some
from logitcache.remote.url import Location
from logitcache.runtime import processes

SLICE_FILES = 512
SLICE_CLIPS = 32
MEMO = ".indexing"  # the folder of finished slices, in a cache or a run


@dataclass(frozen=True)
class Index:
    samples: Samples  # in order of content hash
    skipped: dict[str, str]  # key: why it cannot be decoded


class Job(NamedTuple):
    origin: int
    root: Root
    keys: list[str]
    spans: list[Span]
    memo: Location | None


class Slice(NamedTuple):
    rows: np.ndarray
    failures: dict[str, str]
    deep: list[tuple[str, depth.Extremes]]  # the images of more than 8 bits


def index(
    listings: Sequence[Listing],
    runtime: RuntimeConfig,
    *,
    strict: bool = False,
    memo: Location | None = None,
    start: float = 0,
    refuse_dark: bool = True,
    hears: bool = False,
) -> Index:
    """`memo` is a folder for finished slices. Jobs that share it split the work by starting at different shares.

    Deep images that the default range does not suit stop it. A stored cache or run goes on, without `refuse_dark`.
    With `hears`, videos with no sound are left out.
    """
    modality = listings[0].root.modality if listings else "image"
    step = SLICE_FILES if modality == "image" else SLICE_CLIPS
    jobs = [
        Job(origin, listing.root, listing.keys[n : n + step], listing.spans[n : n + step], memo)
        for origin, listing in enumerate(listings)
        for n in range(0, len(listing.keys), step)
    ]
    keys = [key for listing in listings for key in listing.keys]
    labels = [label for listing in listings for label in listing.labels]
    turns = np.roll(np.arange(len(jobs)), -int(start * len(jobs))).tolist()
    slices: dict[int, Slice] = {}
    with (
        console.Progress("indexing", len(keys)) as progress,
        contextlib.closing(_run([jobs[n] for n in turns], runtime)) as results,
    ):
        for turn, result in zip(turns, results):
            if strict and result.failures:
                key, reason = next(iter(result.failures.items()))
                raise LogitcacheError(f"Cannot decode {key}: {reason}. Remove it, or drop --strict to leave it out.")
            slices[turn] = result
            progress.advance(len(result.rows))
    done = [slices[turn] for turn in sorted(slices)]
    rows = np.concatenate([np.zeros(0, ROW), *(each.rows for each in done)])
    skipped = dict(sorted(failure for each in done for failure in each.failures.items()))
    good = np.flatnonzero(rows["bytes"])
    order = good[np.argsort(rows["hash"][good], kind="stable")].tolist()
    _report(listings, skipped, modality)
    if jobs:
        deep = [image for each in done for image in each.deep]
        _report_depth(deep, len(good), jobs[0].root.pixel_range, refuse_dark)
    found = Index(Samples.of(rows[order], [keys[n] for n in order], [labels[n] for n in order]), skipped)
    return with_sound(found, strict) if hears else found


def with_sound(found: Index, strict: bool = False) -> Index:
    """For a model that hears: leaves out the videos that have no sound."""
    silent = is_silent(found.samples.rows)
    if not silent.any():
        return found
    keys = sorted(found.samples.take(silent).keys)
    if strict:
        raise LogitcacheError(f"{keys[0]} has no sound. Remove it, or drop --strict to leave it out.")
    if silent.all():
        raise ConfigError(f"The model takes sound, and no video has any: {some(keys)}.")
    console.warn(f"Left out {len(keys):,} video(s) with no sound, since the model hears: {some(keys, 20)}")
    return Index(found.samples.take(~silent), found.skipped | dict.fromkeys(keys, "it has no sound"))


def _run(jobs: list[Job], runtime: RuntimeConfig) -> Generator[Slice, None, None]:
    workers = min(processes.cores() if runtime.workers is None else runtime.workers, len(jobs))
    if workers < 2 or not all(job.root.path for job in jobs):  # a Python sequence would be sent with each job
        yield from map(_slice, jobs)
        return
    with processes.pool(workers, runtime.start_method) as pool:
        yield from pool.map(_slice, jobs)


def _slice(job: Job) -> Slice:
    path = _memo_file(job)
    if path:
        with contextlib.suppress(OSError, ValueError, KeyError):
            done = files.unseal(path.read_bytes())
            deep = [(key, depth.Extremes(*extremes)) for key, extremes in done["deep"]]
            return Slice(np.frombuffer(done["rows"], ROW), done["failures"], deep)
    result = Slice(np.zeros(len(job.keys), ROW), {}, [])
    for number, found in enumerate(modalities.examined(job.root, job.keys, job.spans)):
        if isinstance(found, str):
            result.failures[job.keys[number]] = found
            continue
        digest, size, (height, width, detail, extremes) = found
        result.rows[number] = (digest, job.spans[number][0], size, height, width, -1, job.origin, detail)
        if extremes:
            result.deep.append((job.keys[number], extremes))
    if path:
        with contextlib.suppress(FileNotFoundError):  # another writer has finished indexing and cleared the folder
            files.write_atomic(path, files.seal(result._asdict() | {"rows": result.rows.tobytes()}))
    return result


def _memo_file(job: Job) -> Location | None:
    """Its name changes whenever an image of the slice may have."""
    if job.memo is None:
        return None
    versions = [stat.version for stat in job.root.stat(job.keys, job.spans)]
    if None in versions:
        return None
    return job.memo / files.checksum(
        files.pack([str(ROW), job.root.clip_decoding, job.origin, job.keys, job.spans, versions])
    )


def _report_depth(
    deep: list[tuple[str, depth.Extremes]], total: int, pixel_range: PixelRange | None, refuse_dark: bool
) -> None:
    doubt = depth.judge(deep, pixel_range, total)
    if doubt and doubt.is_grave and refuse_dark:
        raise ConfigError(doubt.message)
    if doubt:
        console.warn(doubt.message)
    elif pixel_range and not deep:
        console.warn("pixel_range has no effect: none of these images has more than 8 bits.")


def _report(listings: Sequence[Listing], skipped: dict[str, str], modality: str) -> None:
    if ignored := sum((listing.ignored for listing in listings), Counter[str]()):
        kinds = some([f"{count:,} {extension}" for extension, count in ignored.most_common()])
        console.say(f"Ignored files that are not {NOUNS[modality]}s: {kinds}")
    if skipped:
        lines = [f"\n  {key}: {reason}" for key, reason in list(skipped.items())[:20]]
        more = f"\n  and {len(skipped) - 20:,} more (save --json lists all)" if len(skipped) > 20 else ""
        why = "cannot be decoded" if modality == "image" else "cannot be used"
        console.warn(f"Left out {len(skipped):,} file(s) that {why}:{''.join(lines)}{more}")
