"""`copy`: publish a cache, or fetch one."""

import contextlib
import itertools
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from logitcache import console, files
from logitcache.cache import inventory, recorded, segments
from logitcache.cache import local as locals_
from logitcache.cache import manifest as manifests
from logitcache.cache.grid import GAPS, AnyShard, Grid
from logitcache.cache.local import Local
from logitcache.cache.recorded import Recording
from logitcache.cache.remote_shards import verified_bytes
from logitcache.cache.shards import Cell, DamagedShard, Shard
from logitcache.cache.store import HEAD, Store
from logitcache.config.commands import CopyConfig
from logitcache.errors import CacheError, ConfigError, counted, some
from logitcache.remote.url import Location, Url
from logitcache.stages.copy import card, strip_paths

SHARDS_AT_ONCE = 4


@dataclass(frozen=True)
class CopyResult:
    output: str
    epochs: int
    """Complete ones in the copy."""
    shards: int
    """Those of the epochs asked for."""
    new_shards: int
    """Those that this run has copied. The others were there already, and have been verified."""
    bytes: int
    """Of the whole copy."""
    seconds: float


def copy(config: CopyConfig) -> CopyResult:
    """Starts the copy at `output`, or carries on with it. Every shard is hashed on its way."""
    started, output = time.monotonic(), config.output
    if isinstance(output, Url):
        output.require_writable()
    if os.path.realpath(str(output)) == os.path.realpath(str(config.cache)):
        raise ConfigError(f"--output is the cache itself, {output}. Give another folder or URL.")
    source = recorded.open_either(config.cache, Store)
    epochs = _epochs(source, config.epochs)
    head = source.head() if isinstance(source, Store) else None
    stored = Local.read(source.folder)
    local = Local.read(output) if _holds_this_cache(output, source) else strip_paths.local(stored)
    if len(source.sizes) > 1:
        # The epochs that the copy has must cover the images that were appended since.
        epochs = sorted({*epochs, *(epoch for epoch in source.complete_epochs() if epoch < local.finished)})

    # An interrupted copy is an unfinished cache, which `check` and `distill` tell.
    leading = next(epoch for epoch in itertools.count() if epoch not in epochs)
    local = local.model_copy(update={"epochs": max(local.epochs, leading)})
    local.write(output)
    if isinstance(source, Store):
        strip_paths.manifest(source.manifest).write(output)
        _copy_sample_lists(source, output)
    else:
        source.manifest.write(output)
    if head is not None:
        files.write_atomic(output / HEAD, head.tobytes())
    if source.has_gaps:
        files.write_atomic(output / "shards" / GAPS)
    cells = [cell for epoch in epochs for cell in source.cells(epoch)]
    copied = _copy_shards(source, cells, output)

    made = type(source)(output)
    _require_arrived(made, cells, copied)
    local.model_copy(update={"finished": max(local.finished, leading)}).write(output)
    card.write(made, stored, source.folder)
    inventory.write(output)
    return CopyResult(
        output=str(output),
        epochs=len(made.complete_epochs()),
        shards=len(cells),
        new_shards=len(copied),
        bytes=sum(inventory.sizes(output).values()),
        seconds=time.monotonic() - started,
    )


def _epochs(source: Grid, asked: int | None) -> list[int]:
    complete = source.complete_epochs()
    if len(complete) < (1 if asked is None else asked):
        raise CacheError(
            f"{source.folder} has {counted(len(complete), 'complete epoch')}. "
            f"{'Lower --epochs, or let' if complete else 'Let'} {source.maker} store more.",
            "incomplete_epoch",
        )
    wanted = {*range(Local.read(source.folder).epochs), *source.started_epochs()}
    last = complete[asked - 1] if asked else -1
    if lacking := sorted(epoch for epoch in wanted.difference(complete) if asked is None or epoch < last):
        console.warn(f"Epoch(s) {some(lacking)} of the cache are incomplete, and are left out.")
    return complete[:asked]


def _holds_this_cache(output: Location, source: Store | Recording) -> bool:
    """False for a place that is free. Anything else is refused."""
    if output.is_file():
        raise ConfigError(f"{output} is a file. A cache is a folder: give another --output.")
    if not (output / manifests.NAME).exists():
        names = output.files() if isinstance(output, Url) else [path.name for path in output.glob("*")]
        if others := [name for name in names if not name.startswith(".") and name not in (card.NAME, locals_.NAME)]:
            raise ConfigError(f"{output} holds other files ({some(others, 3)}). Give an empty or a new --output.")
        return False
    there, own = manifests.fields_in(output), source.manifest.model_dump()
    lists = {path.stem for path in inventory.below(output, "samples") if path.suffix == ".bin"}
    ours = {f"{n:03}-{each.digest}" for n, each in enumerate(source.segments if isinstance(source, Store) else ())}
    if any(there.get(key) != own.get(key) for key in ("id", "head")) or (lists - ours and ours - lists):
        raise CacheError(f"{output} holds another cache than {source.folder}. Give another --output.")
    return True


def _copy_sample_lists(source: Store, output: Location) -> None:
    there = {path.stem: path for path in inventory.below(output, "samples")}
    parent = ""
    for number, segment in enumerate(source.segments):
        try:
            segments.read(there[f"{number:03}-{segment.digest}"], parent)
        except (KeyError, segments.DamagedList):
            segments.write(output, number, parent, *strip_paths.sample_list(segment))
        parent = segment.digest


def _copy_shards(source: Store | Recording, cells: Sequence[Cell], output: Location) -> dict[str, int]:
    """Returns the size of each new one, by name."""
    there = type(source)(output).shards

    def one(cell: Cell) -> tuple[str, int] | None:
        broken = [shard for shard in there.get(cell, ()) if not _is_whole(shard)]
        for shard in broken:
            console.warn(f"{shard.path} is cut short or damaged, so it is copied again.")
            shard.path.unlink()
        if len(broken) < len(there.get(cell, ())):
            return None
        shard = source.shards[cell][0]
        data = _verified(shard)
        files.write_atomic(output / "shards" / shard.path.name, data)
        return shard.path.name, len(data)

    copied = []
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(console.Progress("copying", sum(cell.end - cell.start for cell in cells)))
        threads = ThreadPoolExecutor(SHARDS_AT_ONCE)
        stack.callback(threads.shutdown, cancel_futures=True)
        for cell, new in zip(cells, threads.map(one, cells)):
            copied.append(new)
            progress.advance(cell.end - cell.start)
    return dict(filter(None, copied))


def _verified(shard: AnyShard) -> bytes:
    """Its bytes, which have the right hash and belong at its place. They do not pass through the spool."""
    if isinstance(shard, Shard):
        shard.verify()
        return shard.path.read_bytes()
    data = verified_bytes(shard.path)
    with tempfile.TemporaryDirectory(prefix="logitcache-") as scratch:
        path = Path(scratch, shard.path.name)
        path.write_bytes(data)
        try:
            Shard(path, shard.place).verify()
        except DamagedShard as error:
            raise DamagedShard(shard.path, error.reason) from None
    return data


def _is_whole(shard: AnyShard) -> bool:
    try:
        _verified(shard)
    except DamagedShard:
        return False
    return True


def _require_arrived(made: Grid, cells: Sequence[Cell], copied: dict[str, int]) -> None:
    sizes = {shard.path.name: files.size_of(shard.path) for shards in made.shards.values() for shard in shards}
    wrong = [str(cell) for cell in cells if cell not in made.shards]
    wrong += [name for name, size in copied.items() if sizes.get(name) != size]
    if wrong:
        raise CacheError(f"{made.folder} has not kept {some(wrong)} whole. Run this again.", "damaged_shard")
