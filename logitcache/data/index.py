"""Hashes and decodes every file once, in parallel and in slices that survive an interruption."""

import contextlib
import os
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from logitcache import console, files
from logitcache.config.runtime import RuntimeConfig
from logitcache.data import sources
from logitcache.data.decode import Undecodable, examine
from logitcache.data.listing import Listing, Root, Span
from logitcache.data.samples import ROW, Samples
from logitcache.errors import LogitcacheError, some
from logitcache.runtime import processes

SLICE_FILES = 512
MEMO = ".indexing"  # the folder of finished slices, in a cache or a run


@dataclass(frozen=True)
class Index:
    samples: Samples  # in order of content hash
    skipped: dict[str, str]  # key: why it cannot be decoded


def index(
    listings: Sequence[Listing],
    runtime: RuntimeConfig,
    *,
    strict: bool = False,
    memo: Path | None = None,
    start: float = 0,
) -> Index:
    """`memo` is a folder for finished slices. Jobs that share it split the work by starting at different shares."""
    jobs = [
        (
            origin,
            listing.root,
            listing.keys[first : first + SLICE_FILES],
            listing.spans[first : first + SLICE_FILES],
            memo,
        )
        for origin, listing in enumerate(listings)
        for first in range(0, len(listing.keys), SLICE_FILES)
    ]
    keys = [key for listing in listings for key in listing.keys]
    labels = [label for listing in listings for label in listing.labels]
    turns = np.roll(np.arange(len(jobs)), -int(start * len(jobs))).tolist()
    parts, skipped = dict[int, np.ndarray](), dict[str, str]()
    with (
        console.Progress("indexing", len(keys)) as progress,
        contextlib.closing(_run([jobs[n] for n in turns], runtime)) as results,
    ):
        for turn, (rows, failures) in zip(turns, results):
            if strict and failures:
                key, reason = next(iter(failures.items()))
                raise LogitcacheError(f"Cannot decode {key}: {reason}. Remove it, or drop --strict to leave it out.")
            parts[turn] = rows
            skipped.update(failures)
            progress.advance(len(rows))
    rows = np.concatenate([np.zeros(0, ROW), *(parts[turn] for turn in sorted(parts))])
    skipped = dict(sorted(skipped.items()))
    good = np.flatnonzero(rows["height"])
    order = good[np.argsort(rows["hash"][good], kind="stable")].tolist()
    _report(listings, skipped)
    return Index(Samples.of(rows[order], [keys[n] for n in order], [labels[n] for n in order]), skipped)


Job = tuple[int, Root, list[str], list[Span], Path | None]
Slice = tuple[np.ndarray, dict[str, str]]


def _run(jobs: list[Job], runtime: RuntimeConfig) -> Generator[Slice, None, None]:
    workers = min(processes.cores() if runtime.workers is None else runtime.workers, len(jobs))
    if workers < 2 or not all(isinstance(job[1], str) for job in jobs):  # a Python sequence would be sent with each job
        yield from map(_slice, jobs)
        return
    with processes.pool(workers, runtime.start_method) as pool:
        yield from pool.map(_slice, jobs)


def _slice(job: Job) -> Slice:
    origin, root, keys, spans, memo = job
    path = None
    if memo and isinstance(root, str):
        stamps = [_stamp(os.path.join(root, key)) for key in keys] if spans[0][0] < 0 else _stamp(root)
        path = memo / files.checksum(files.pack([str(ROW), origin, keys, stamps]))
    if path:
        with contextlib.suppress(OSError, ValueError, KeyError):
            done = files.unseal(path.read_bytes())
            return np.frombuffer(done["rows"], ROW), done["failures"]
    rows, failures = np.zeros(len(keys), ROW), {}
    for place, (key, span) in enumerate(zip(keys, spans)):
        data = sources.read(root, key, span)
        try:
            if data is None:
                raise Undecodable("there is no such file")
            height, width, jpeg = examine(data)
            rows[place] = (sources.content_hash(data), span[0], len(data), height, width, -1, origin, jpeg)
        except Undecodable as error:
            failures[key] = str(error)
    if path:
        with contextlib.suppress(FileNotFoundError):  # another writer has finished indexing and cleared the folder
            files.write_atomic(path, files.seal({"rows": rows.tobytes(), "failures": failures}))
    return rows, failures


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _report(listings: Sequence[Listing], skipped: dict[str, str]) -> None:
    if ignored := sum((listing.ignored for listing in listings), Counter[str]()):
        console.say("Ignored files that are not images: " + some([f"{n:,} {ext}" for ext, n in ignored.most_common()]))
    if skipped:
        lines = [f"\n  {key}: {reason}" for key, reason in list(skipped.items())[:20]]
        more = f"\n  and {len(skipped) - 20:,} more (save --json lists all)" if len(skipped) > 20 else ""
        console.warn(f"Left out {len(skipped):,} file(s) that cannot be decoded:{''.join(lines)}{more}")
