"""`record`: runs any teacher on the seeded items of any data set, once."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logitcache import console
from logitcache.cache import codec, finishing, uploads
from logitcache.cache import manifest as manifests
from logitcache.cache.local import Local
from logitcache.cache.recorded import RecordedManifest, Recording, RecordResult
from logitcache.cache.shards import Cell, DamagedShard
from logitcache.cache.writer import ShardWriter
from logitcache.config.recording import RecordConfig
from logitcache.errors import CacheError, ConfigError, counted
from logitcache.recording import formats, trial
from logitcache.recording.dataset import require_length
from logitcache.recording.seeding import Seeded
from logitcache.recording.trial import Batches, Key, Teach
from logitcache.remote.url import Location, Url
from logitcache.runtime import processes, ranks
from logitcache.runtime.process_settings import puts_back_settings


@puts_back_settings
@torch.no_grad()
def record(
    dataset: Any,
    teacher: Callable[[Any], Mapping[str, Tensor]],
    cache: str | os.PathLike[str] = "cache",
    epochs: int | None = None,
    *,
    store: Mapping[str, str] | None = None,
    batch_size: int = 16,
    workers: int = 0,
    seed: int | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    part: tuple[int, int] = (0, 1),
) -> RecordResult:
    """Creates the cache or carries on with it, until it holds `epochs` views of each item.

    `store` gives an output its format: `fp16`, the default; `int8`; or `topK`, for logits with the classes along
    dimension 1. `epochs`, `store` and `seed` default to the cache's own, or else to one epoch and the seed 0.
    `part` is (I, N): this call does only share I of N. Ranks under torchrun or SLURM share that out again.
    """
    given: dict[str, Any] = {"cache": os.fspath(cache), "epochs": epochs, "store": store, "seed": seed, "part": part}
    config = RecordConfig(**given, batch_size=batch_size, workers=workers)
    is_map = hasattr(dataset, "__len__") and not isinstance(dataset, torch.utils.data.IterableDataset)
    if not (is_map and hasattr(dataset, "__getitem__") and len(dataset)):
        raise ConfigError("`record` needs a map-style data set: one with `__getitem__`, `__len__` and some items.")
    if isinstance(config.cache, Url):
        config.cache.require_writable()
    processes.adopt_slurm()
    with ranks.joined() as world, _in_eval_mode(teacher):
        recording, batches, said = _open(config, dataset, teacher, collate_fn or torch.utils.data.default_collate)
        local = Local.read(config.cache)
        local = local.model_copy(update={"epochs": config.epochs or local.epochs or 1})
        local.write(config.cache)
        cells = [cell for epoch in range(local.epochs) for cell in recording.cells(epoch)]
        mine = cells[config.part[0] * world.size + world.rank :: config.part[1] * world.size]
        uploads.drop_broken(recording, local, mine)
        if missing := [cell for cell in mine if cell not in recording.shards]:
            _announce(recording, local.epochs, said)
        count = int(world.sum([_fill(recording, batches, teacher, missing, config)])[0])
        recording.refresh()
        if world.leads:
            finishing.tidy(recording, local, alone=config.part[1] == 1)
        world.wait()
    return recording.result(count)


@contextlib.contextmanager
def _in_eval_mode(teacher: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if isinstance(teacher, nn.Module):
            for layer in teacher.modules():
                undo.callback(setattr, layer, "training", layer.training)
            teacher.eval()
        yield


def _open(
    config: RecordConfig, dataset: Any, teacher: Teach, collate: Callable[[list[Any]], Any]
) -> tuple[Recording, Batches, dict[str, Tensor]]:
    folder, seed, store = config.cache, config.seed or 0, config.store or {}
    if folder.is_file():
        raise ConfigError(f"{folder} is a file. A cache is a folder: give another one.")
    if exists := (folder / manifests.NAME).exists():
        saved = Recording(folder)
        require_length(saved, dataset)
        if config.seed not in (None, saved.manifest.seed):
            raise CacheError(f"{folder} has the seed {saved.manifest.seed}. Leave `seed` out, or give another folder.")
        seed, store = saved.manifest.seed, config.store or {each.name: each.store for each in saved.manifest.outputs}
    batches = Batches(Seeded(dataset, seed), collate)
    prints, said = trial.require_seeded(batches, config.workers), trial.ask(teacher, batches)
    manifest = trial.new_manifest(batches.items, prints, said, store)
    _columns(manifest, said)  # which refuses what a format cannot hold
    if not exists:
        _refuse_foreign_shards(folder, manifest)
        manifest.write(folder)
    recording = Recording(folder)  # perhaps another writer's
    trial.require_same(recording, batches.items, manifest)
    return recording, batches, said


def _refuse_foreign_shards(folder: Location, manifest: RecordedManifest) -> None:
    """A lost manifest may be made again, but only the same one."""
    draft = Recording(folder, manifest)
    with contextlib.suppress(DamagedShard):
        if not draft.strays and all(shards[0].verify() for shards in itertools.islice(draft.shards.values(), 1)):
            return
    if not (folder / manifests.NAME).exists():  # or else another writer has just begun it
        raise CacheError(
            f"{folder} has no manifest, and holds another cache's shards. Give another folder.", "manifest"
        )


def _announce(store: Recording, epochs: int, said: dict[str, Tensor]) -> None:
    manifest, sizes, columns = store.manifest, [], _columns(store.manifest, said)
    layout = [column for column in manifest.columns if column.name in columns]
    for row in range(trial.TAUGHT_ITEMS):
        sizes.append(len(codec.encode(layout, {name: rows[row : row + 1] for name, rows in columns.items()}, "")))
    each = np.mean(sizes) + codec.record_bytes(manifest.columns) - codec.record_bytes(layout)
    total = epochs * manifest.items * float(each)
    outputs = ", ".join(f"{each.name} {list(each.shape)} as {each.store}" for each in manifest.outputs)
    console.say(
        f"{manifest.items:,} items × {counted(epochs, 'epoch')} of {outputs}. "
        f"Expect about {console.size_text(total)} on disk."
    )
    if isinstance(store.folder, Path) and (free := shutil.disk_usage(store.folder).free) < total - store.disk_bytes():
        console.warn(f"Only {console.size_text(free)} is free there. If the disk fills up, make room and record again.")


def _fill(store: Recording, batches: Batches, teacher: Teach, cells: list[Cell], config: RecordConfig) -> int:
    """Returns how many items the teacher saw. Only the shards that the batches under way belong to are in memory."""
    writers: dict[Cell, ShardWriter] = {}
    progress, count = console.Progress("recording", sum(cell.end - cell.start for cell in cells)), 0

    def wanted() -> Iterator[Key]:
        for cell in cells:
            writer = ShardWriter(store, cell, {"torch": str(torch.__version__)})
            if len(rows := writer.missing()):
                writers[cell] = writer
            else:
                writer.finish()
            progress.done += cell.end - cell.start - len(rows)
            yield from ((cell.epoch, cell.start + row) for row in rows.tolist())

    def close() -> None:
        for writer in writers.values():
            writer.close()

    keys = wanted()
    lists = iter(lambda: list(itertools.islice(keys, config.batch_size)), [])
    with progress, contextlib.ExitStack() as stack:
        stack.callback(close)
        for own, batch, prints in batches.load(lists, config.workers) if cells else ():
            columns = prints | _columns(store.manifest, trial.outputs_of(teacher, batch, len(own)))
            for cell, group in itertools.groupby(enumerate(own), lambda pair: store.cell(0, *pair[1])):
                places, rows = np.array([(place, index - cell.start) for place, (_, index) in group]).T
                writers[cell].add(rows, {name: values[places] for name, values in columns.items()})
                if not len(writers[cell].missing()):
                    writers.pop(cell).finish()
            count += len(own)
            progress.advance(len(own))
    return count


def _columns(manifest: RecordedManifest, said: dict[str, Tensor]) -> codec.Columns:
    shapes = {name: list(values.shape[1:]) for name, values in sorted(said.items())}
    if shapes != (first := {each.name: list(each.shape) for each in manifest.outputs}):
        raise ConfigError(
            f"The teacher gave {shapes} for an item, and {first} before. Resize or pad them to one shape."
        )
    return {name: rows for each in manifest.outputs for name, rows in formats.encode(each, said[each.name]).items()}
