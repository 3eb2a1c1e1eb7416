"""`save`: pay for the teacher once."""

import contextlib
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from logitcache import console, files
from logitcache.cache import codec, writer
from logitcache.cache import manifest as manifests
from logitcache.cache.local import Local, Place
from logitcache.cache.manifest import Manifest
from logitcache.cache.shards import Cell
from logitcache.config.commands import SaveConfig
from logitcache.data import sources
from logitcache.data.index import MEMO
from logitcache.data.locate import Located, locate
from logitcache.errors import CacheError, ConfigError, counted, some
from logitcache.models.borrowing import leaves_untouched
from logitcache.models.teachers import (
    Teachers,
    load_teachers,
    teacher_settings,
    teachers_of,
    teachers_to_remember,
    verify_teachers,
)
from logitcache.replay import cache_data, open_cache, probes
from logitcache.runtime import ranks
from logitcache.runtime.devices import Compute
from logitcache.stages.save import create_cache, from_embeddings, identity, sample_lists, teacher_classes, write_targets
from logitcache.targets.store import TargetStore

DEFAULT_EPOCHS = 20


@dataclass(frozen=True)
class SaveResult:
    cache: str
    samples: int
    epochs: int
    """Complete ones."""
    records: int
    """In the whole cache."""
    new_records: int
    """Views that the teacher saw in this run."""
    bytes: int
    skipped: list[str]
    """Keys of the files that cannot be decoded."""
    teacher_top1: float | None
    """Percent, on this run's augmented and mixed views."""
    teacher_top5: float | None
    retained_mass: float | None
    """The mean share of the probability that the top k hold."""
    seconds: float


@leaves_untouched("teacher")
def save(config: SaveConfig) -> SaveResult:
    """Creates the cache or carries on with it, until it holds the epochs asked for."""
    if config.cache.exists() and not config.cache.is_dir():
        raise ConfigError(f"{config.cache} is a file. A cache is a folder: give another --cache.")
    started, compute = time.monotonic(), Compute.set_up(config)
    with ranks.joined(compute.device) as world:
        part = (config.part[0] * world.size + world.rank, config.part[1] * world.size)
        skipped: dict[str, str] = {}
        if config.from_cache:
            store, local, tally = from_embeddings.convert(config, compute, part)
        else:
            store, local, tally, skipped = _run_teacher(config, compute, world, part)
        tally.sums = world.sum(tally.sums)
        store.refresh()
        if world.leads:
            _tidy(store, local, alone=config.part[1] == 1)
    return SaveResult(
        cache=str(config.cache),
        samples=sum(store.sizes),
        epochs=len(store.complete_epochs()),
        records=store.record_count(),
        new_records=int(tally.sums[0]),
        bytes=store.disk_bytes(),
        skipped=sorted({*skipped, *(key for segment in store.segments for key in segment.skipped)}),
        **tally.figures(),
        seconds=time.monotonic() - started,
    )


def _run_teacher(
    config: SaveConfig, compute: Compute, world: ranks.World, part: tuple[int, int]
) -> tuple[TargetStore, Local, write_targets.Tally, dict[str, str]]:
    store, teachers, located, local, skipped = _open(config, compute, part[0] / part[1])
    world.wait()
    loader = open_cache.view_loader(store, located, records=False)
    units = write_targets.work(store, local.epochs, loader.views_per_decode(config.views_per_decode), part)
    _require_images(store, located, units)
    if world.size > 1 and 0 < (busy := int(world.sum([bool(units)])[0])) < world.size:
        console.warn(f"Only {busy} of the {world.size} ranks have work: they share out whole shards.")
    tally = write_targets.Tally()
    if units:
        _announce(store, local.epochs, teachers)
        if len({cell.epoch // loader.views_per_decode(config.views_per_decode) for unit in units for cell in unit}) > 1:
            loader.keep_decoded(config.decoded_mb)
        batch_size = -(-config.batch_size // world.size) if config.batch_size else _batch_size(store, compute)
        tally = write_targets.fill(store, loader, teachers.ensemble(store.manifest, config, compute), units, batch_size)
    return store, local, tally, skipped


def _open(
    config: SaveConfig, compute: Compute, start: float
) -> tuple[TargetStore, Teachers, Located, Local, dict[str, str]]:
    folder = config.cache
    local = Local.read(folder)
    data, unlabelled = local.sources(folder, config.data, config.unlabelled)
    listings = sample_lists.list_data(config, local, data, unlabelled)
    teachers = None
    if not (folder / manifests.NAME).exists():
        teachers = load_teachers(config, folder, local, [config.img_size], config.topk)
        create_cache.create(config, listings, teachers, compute, start)
    manifest = Manifest.read(folder)  # perhaps another writer's
    settings = cache_data.settings_for(folder, local, manifest, config)
    listings = sources.with_pixel_range(listings, settings.pixel_range)
    if not (folder / "samples" / f"000-{manifest.samples}.bin").exists():
        sample_lists.restore_samples(config, manifest, listings)
    store = TargetStore(folder)
    identity.hold_to_identity(config, store)
    probes.verify(manifest)
    if teachers:
        teachers = teachers.with_heads_of(manifest)
        verify_teachers(manifest, teachers)
    teachers = teachers or teachers_of(manifest, config, folder, local)
    teacher_classes.hold_to_class_map(config, store, teachers)
    create_cache.restore_head(store, teachers)

    located, skipped, finished = locate(open_cache.stored_samples(store), listings), {}, local.finished
    problems = open_cache.image_problems(located)
    if problems and (not config.append or len(located.lost) == len(located.samples)):
        raise _lost(problems[0])
    teacher_classes.refuse_old_order(manifest, teachers, located, compute.device)
    if config.append:
        skipped, before = sample_lists.append(config, store, located, start), len(store.segments)
        store = TargetStore(folder)
        located, finished = (
            locate(open_cache.stored_samples(store), listings),
            finished * (len(store.segments) == before),
        )
    open_cache.notices(store, located)
    cache_data.warn_of_held_out(manifest, located, [data, *unlabelled], settings)
    stored = max([local.epochs, *(epoch + 1 for epoch in store.started_epochs())])
    asked = (stored or DEFAULT_EPOCHS) if config.epochs is None else config.epochs
    local = Local(
        data=Place.of(data, folder) if isinstance(data, Path) else None,
        unlabelled=[Place.of(path, folder) for path in unlabelled if isinstance(path, Path)],
        roots=open_cache.settled_roots(store, located, [data] * (data is not None) + unlabelled),
        label_column=settings.label_column,
        image_root=Place.of(settings.image_root, folder) if settings.image_root else None,
        teachers=teachers_to_remember(config, folder, local),
        teacher_settings=teacher_settings(config, local),
        # An epoch is whole only when it covers the appended images too.
        epochs=max(asked, stored) if config.append and asked else asked,
        finished=finished,
    )
    local.write(folder)
    return store, teachers, located, local, skipped


def _lost(problem: CacheError) -> CacheError:
    note = "`save` needs them all to fill an epoch; without them it can only --append, or start another --cache."
    return CacheError(f"{problem} {note}", problem.kind)


def _require_images(store: TargetStore, located: Located, units: list[list[Cell]]) -> None:
    touched = np.searchsorted(store.starts, located.lost, "right") - 1
    if {cell.segment for unit in units for cell in unit} & set(touched.tolist()):
        raise _lost(open_cache.image_problems(located)[0])
    for problem in open_cache.image_problems(located):
        console.warn(str(problem))


def _batch_size(store: TargetStore, compute: Compute) -> int:
    """Also the most work that a kill can lose."""
    pixels = max(np.prod(info.size) for info in store.manifest.teachers)
    return int(np.clip((256 if compute.device.type == "cuda" else 32) * 224 * 224 // pixels // 8 * 8, 8, 512))


def _announce(store: TargetStore, epochs: int, teachers: Teachers) -> None:
    manifest, count = store.manifest, sum(store.sizes)
    most = count * epochs * codec.record_bytes(manifest.columns) + epochs * len(store.cells(0)) * 16384
    console.say(
        f"{count:,} images × {counted(epochs, 'epoch')}, {store.layout.describe()}, "
        f"{' + '.join(model.name for model in teachers.models)} at {'x'.join(map(str, manifest.size))}. "
        f"Expect at most {console.size_text(most)} of records."
    )
    if (free := shutil.disk_usage(store.folder).free) < most - store.disk_bytes():
        console.warn(
            f"Only {console.size_text(free)} is free there. If the disk fills up, make room and run this again."
        )


def _tidy(store: TargetStore, local: Local, alone: bool) -> None:
    for cell in writer.journalled(store):
        if cell in store.shards:
            writer.drop_journals(store, cell)
    files.sweep_partials(store.folder, time.time() - 600)
    lacking = [epoch for epoch in range(local.epochs) if store.lacking(epoch)]
    if alone or (local.epochs and not lacking):  # other jobs may still be reading the slices
        shutil.rmtree(store.folder / MEMO, ignore_errors=True)
    if lacking:
        console.say(f"This part is done. Epochs {some(lacking)} wait for the other parts.")
    elif local.epochs > local.finished:
        with contextlib.suppress(OSError):
            local.model_copy(update={"finished": local.epochs}).write(store.folder)
