"""`save`: pay for the teacher once."""

import contextlib
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from logitcache import console, files
from logitcache.cache import codec, finishing, identity, inventory
from logitcache.cache import manifest as manifests
from logitcache.cache.local import Local, RememberedPath
from logitcache.cache.manifest import Manifest
from logitcache.cache.store import HEAD
from logitcache.config.commands import SaveConfig
from logitcache.data import discovery
from logitcache.data.index import MEMO
from logitcache.data.locate import Located, locate
from logitcache.data.source import NOUNS
from logitcache.errors import ConfigError, LogitcacheError, RemoteError, counted, some
from logitcache.models.teachers.borrowing import leaves_untouched
from logitcache.models.teachers.cache_teachers import (
    Teachers,
    load_teachers,
    teacher_settings,
    teachers_of,
    teachers_to_remember,
    verify_teachers,
)
from logitcache.models.teachers.ensemble import Ensemble
from logitcache.remote.url import Location, Url, is_location
from logitcache.replay import cache_data, open_cache, probes
from logitcache.replay.order import require_shareable
from logitcache.report import tag_evidence
from logitcache.runtime import ranks
from logitcache.runtime.devices import Compute
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.stages.save import create_cache, from_embeddings, sample_lists, teacher_classes, views, write_targets
from logitcache.targets.store import TargetStore

WORTH_KEEPING_SECONDS = 60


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
    teacher_map: float | None = None
    """For a multi-label cache with labels: percent, on stored views that mostly show one image."""


@puts_back_settings
@leaves_untouched("teacher")
def save(config: SaveConfig) -> SaveResult:
    """Creates the cache or carries on with it, until it holds the epochs asked for."""
    if isinstance(config.cache, Url):
        config.cache.require_writable()
    if config.cache.exists() and not config.cache.is_dir():
        raise ConfigError(f"{config.cache} is a file. A cache is a folder: give another --cache.")
    if not any((config.cache / name).exists() for name in (manifests.NAME, "samples", "shards")):
        for path in filter(lambda path: path.exists(), (config.cache / HEAD, config.cache / inventory.NAME)):
            raise ConfigError(f"{path} exists and is not part of a cache. Give another --cache.")
    started, compute = time.monotonic(), Compute.set_up(config)
    write_targets.require_settings(config, compute)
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
            finishing.tidy(store, local, alone=config.part[1] == 1)
    return SaveResult(
        cache=str(config.cache),
        samples=sum(store.sizes),
        epochs=len(store.complete_epochs()),
        records=store.record_count(),
        new_records=int(tally.sums[0]),
        bytes=store.disk_bytes(),
        skipped=sorted({*skipped, *(key for segment in store.segments for key in segment.skipped)}),
        **tally.figures(),
        teacher_map=tag_evidence.mean_precision(store),
        seconds=time.monotonic() - started,
    )


def _run_teacher(
    config: SaveConfig, compute: Compute, world: ranks.World, part: tuple[int, int]
) -> tuple[TargetStore, Local, write_targets.Tally, dict[str, str]]:
    store, teachers, located, local, skipped = _open(config, compute, part[0] / part[1])
    world.wait()
    loader = open_cache.view_loader(store, located, records=False)
    units = write_targets.work(store, local, loader.views_per_decode(config.views_per_decode), part)
    if world.size > 1 and 0 < (busy := int(world.sum([bool(units)])[0])) < world.size:
        console.warn(f"Only {busy} of the {world.size} ranks have work: they share out whole shards.")
    tally = write_targets.Tally()
    if units:
        batch_size = write_targets.batch_size_for(store.manifest, compute.device)
        if config.batch_size:
            batch_size = -(-config.batch_size // world.size)
        teacher = teachers.ensemble(store.manifest, config, compute)
        _announce(store, local.epochs, teacher)
        tally = write_targets.fill(store, loader, teacher, units, batch_size, config, located.lost)
    return store, local, tally, skipped


def _open(
    config: SaveConfig, compute: Compute, start: float
) -> tuple[TargetStore, Teachers, Located, Local, dict[str, str]]:
    folder = config.cache
    local = Local.read(folder)
    data, unlabelled = local.sources(folder, config.data, config.unlabelled, adding=config.append)
    listings, layout = sample_lists.list_data(config, local, data, unlabelled)
    teachers = None
    if not (folder / manifests.NAME).exists():
        teachers = load_teachers(config, folder, local, [config.img_size], config.topk)
        with _no_trace_if_refused(folder):
            teachers = create_cache.create(config, listings, teachers, compute, start)
    manifest = Manifest.read(folder)  # perhaps another writer's
    settings = cache_data.settings_for(folder, local, manifest, config)
    listings = discovery.with_pixel_range(listings, settings.pixel_range)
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

    located = locate(open_cache.stored_samples(store), listings)
    stored = max([local.epochs, *(epoch + 1 for epoch in store.started_epochs())])
    views.require_new_views(manifest.recipe, config.epochs)
    epochs = (stored or views.default_epochs(manifest.recipe)) if config.epochs is None else config.epochs
    if config.append and epochs:  # an epoch is whole only when it covers the appended images too
        epochs = max(epochs, stored)
    _require_images(config, store, located, epochs)
    require_shareable(config.views_per_decode, manifest.recipe.block_epochs)
    skipped: dict[str, str] = {}
    finished = local.finished
    if config.append:
        segments = len(store.segments)
        skipped = sample_lists.append(config, store, located, start)
        store = TargetStore(folder)
        located = locate(open_cache.stored_samples(store), listings)
        if len(store.segments) > segments:
            finished = 0
    open_cache.notices(store, located)
    local = Local(
        data=RememberedPath.of(data, folder) if is_location(data) else None,
        unlabelled=[RememberedPath.of(path, folder) for path in unlabelled if is_location(path)],
        roots=open_cache.settled_roots(store, located, [data] * (data is not None) + unlabelled),
        label_column=settings.label_column,
        task=settings.task,
        label_separator=settings.label_separator,
        image_root=RememberedPath.of(settings.image_root, folder) if settings.image_root else None,
        layout=layout,
        teachers=teachers_to_remember(config, folder, local),
        teacher_settings=teacher_settings(config, local),
        epochs=epochs,
        finished=finished,
    )
    local.write(folder)
    return store, teachers, located, local, skipped


@contextlib.contextmanager
def _no_trace_if_refused(folder: Location) -> Iterator[None]:
    """A first `save` that is refused takes its new folder away again, unless indexing has put real work into it."""
    started = time.monotonic()
    is_new = not folder.exists()
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()] if isinstance(folder, Path) else []
    try:
        yield
    except RemoteError:  # which is no refusal
        raise
    except LogitcacheError:
        if is_new and time.monotonic() - started < WORTH_KEEPING_SECONDS:
            files.remove_tree(folder / MEMO)
            with contextlib.suppress(OSError):  # it was never made, or another job is using it
                for path in new_folders:
                    path.rmdir()
        raise


def _require_images(config: SaveConfig, store: TargetStore, located: Located, epochs: int) -> None:
    """Lost images stop it, unless it is told to go on without them, or appends and needs none of them."""
    if not (problems := open_cache.image_problems(located)):
        return
    damaged = set((np.searchsorted(store.starts, located.lost, "right") - 1).tolist())
    needed = any(cell.segment in damaged for epoch in range(epochs) for cell in store.lacking(epoch))
    may_go_on = config.skip_changed or (config.append and not needed)
    if not may_go_on or len(located.lost) == len(located.samples):
        raise problems[0]
    names = some(located.changed + located.missing)
    console.warn(f"Going on without {len(located.lost):,} changed or missing image(s): {names}")


def _announce(store: TargetStore, epochs: int, teacher: Ensemble) -> None:
    manifest, count = store.manifest, sum(store.sizes)
    most = count * epochs * codec.record_bytes(manifest.columns) + epochs * len(store.cells(0)) * 16384
    console.say(
        f"{count:,} {NOUNS[manifest.recipe.modality]}s × {counted(epochs, 'epoch')}, {store.layout.describe()}, "
        f"{teacher.name} at {teacher.models[0].describe_input()} in {teacher.compute.precision}. "
        f"Expect at most {console.size_text(most)} of records."
    )
    if isinstance(store.folder, Path) and (free := shutil.disk_usage(store.folder).free) < most - store.disk_bytes():
        console.warn(
            f"Only {console.size_text(free)} is free there. If the disk fills up, make room and run this again."
        )
