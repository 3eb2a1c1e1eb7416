"""Runs the teacher on the views that a cache lacks, and stores what it says."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitcache import console
from logitcache.cache import uploads
from logitcache.cache.local import Local
from logitcache.cache.manifest import Manifest
from logitcache.cache.shards import Cell
from logitcache.cache.writer import ShardWriter
from logitcache.config.commands import SaveConfig
from logitcache.config.runtime import LoaderConfig
from logitcache.late import timm
from logitcache.models.teachers.ensemble import Ensemble, not_finite, require_backend
from logitcache.replay import order, probes
from logitcache.replay.batch import Batch
from logitcache.replay.pairing import Views
from logitcache.replay.plan import Window
from logitcache.replay.stream import ViewStream, wants_kernels
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime import memory, transfers
from logitcache.runtime.devices import Compute
from logitcache.runtime.graphs import Graphed, Graphs, ImagesThenGraphs, Outputs
from logitcache.runtime.memory import Reclaimable
from logitcache.targets import Targets
from logitcache.targets.store import TargetStore

_WHAT = "The teacher's pass"


@dataclass
class Tally:
    """The teacher on the views of this run, against the label of the image that shows more."""

    sums: np.ndarray = field(default_factory=lambda: np.zeros(5))  # views, retained mass, labelled, top-1, top-5

    def add(self, columns: dict[str, np.ndarray]) -> None:
        """Takes the summarised columns, with those of `hits`."""
        self.sums[0] += len(columns["seed"])
        if "hits" in columns:
            self.sums[1] += columns["retained"].sum()
            self.sums[2:] += columns["hits"].sum(0)

    def figures(self) -> dict[str, float | None]:
        views, mass, labelled, top1, top5 = self.sums.tolist()
        return {
            "teacher_top1": 100 * top1 / labelled if labelled else None,
            "teacher_top5": 100 * top5 / labelled if labelled else None,
            "retained_mass": mass / views if mass else None,
        }


def work(store: TargetStore, local: Local, per_decode: int, part: tuple[int, int]) -> list[list[Cell]]:
    """This part's missing cells, in units that share decodes. The split does not depend on what is already done."""
    runs = order.passes(range(local.epochs), store.manifest.recipe.block_epochs, per_decode)
    units = [list(cells) for run in runs for cells in zip(*map(store.cells, run))]
    uploads.drop_broken(store, local, [cell for unit in units[part[0] :: part[1]] for cell in unit])
    mine = [[cell for cell in unit if cell not in store.shards] for unit in units[part[0] :: part[1]]]
    return [unit for unit in mine if unit]


def hits(labels: Tensor, logits: Tensor) -> Tensor:
    """bool [B, 3]: whether the view has a label, whether that is the teacher's top class, and in its top five.

    Of several-hot labels, any tag counts.
    """
    best = logits.topk(min(5, logits.shape[1])).indices
    if labels.ndim == 2:
        labelled, right = (labels > 0).any(1), (labels > 0).gather(1, best)
    else:
        labelled, right = labels >= 0, best == labels[:, None]
    return torch.stack([labelled, right[:, 0], right.any(1)], 1)


def require_settings(config: SaveConfig, compute: Compute) -> None:
    """Refuses what cannot be had on this device, before anything is written."""
    wants_kernels(config.render, compute.device, config.modality)
    Graphs(config.graphs, compute.device, _WHAT)
    require_backend(config.backend, compute)


def batch_size_for(manifest: Manifest, device: torch.device) -> int:
    """It is also the most work that a kill can lose on a CPU; on a GPU that is two batches."""
    pixels = max(math.prod(info.size) for info in manifest.teachers) * (manifest.frames or 1)
    photos, most = (256, 4096) if device.type == "cuda" else (32, 512)
    return min(max(1 << (photos * 224 * 224 // pixels).bit_length() >> 1, 8), most)


class _Awaited(NamedTuple):
    """Where the records of a batch on its way belong."""

    writer: ShardWriter
    rows: np.ndarray
    is_last: bool  # of its shard


def fill(
    store: TargetStore,
    loader: ViewLoader,
    teacher: Ensemble,
    units: list[list[Cell]],
    batch_size: int,
    config: LoaderConfig,
    lost: np.ndarray,
) -> Tally:
    """Views that show one of the `lost` samples become gaps."""
    compute, tally = teacher.compute, Tally()
    decodes = {unit[0].epoch // loader.views_per_decode(config.views_per_decode) for unit in units}
    stream = ViewStream(loader, compute.device, config, repeats=len(decodes) > 1)
    progress = console.Progress("saving", sum(cell.end - cell.start for unit in units for cell in unit))
    pixels = "rounding" if stream.render == "device" else probes.verify(store.manifest).word
    about = {"precision": compute.precision, "device": compute.device.type, "torch": str(torch.__version__)}
    about |= {"timm": timm.__version__, "pixels": pixels, **probes.versions(store.manifest.recipe.modality)}
    if teacher.kernels:
        about["kernels"] = teacher.kernels
    awaited = collections.deque[_Awaited]()
    opened: set[ShardWriter] = set()

    def windows() -> Iterator[Window]:
        for unit in units:
            queues = [_start_shard(store, loader, cell, about, lost) for cell in unit]
            opened.update(writer for writer, rows in queues if len(rows))
            progress.total -= sum(cell.end - cell.start - len(rows) for cell, (_, rows) in zip(unit, queues))
            for start in range(0, max(len(rows) for _, rows in queues), batch_size):
                batches = []
                for writer, rows in queues:
                    if len(chosen := rows[start : start + batch_size]):
                        awaited.append(_Awaited(writer, chosen, start + batch_size >= len(rows)))
                        batches.append(_views(store, writer.cell, chosen))
                yield Window(batches, teacher.specs)

    largest = Window([Views.of(0, np.zeros(batch_size, np.int64))] * max(map(len, units)), teacher.specs)
    with progress, contextlib.closing(stream.batches(windows(), compute.worker_options, largest)) as batches:
        try:
            for columns in _records(
                batches, teacher, store.layout, Graphs(config.graphs, compute.device, _WHAT), stream
            ):
                writer, rows, is_last = awaited.popleft()
                writer.add(rows, columns)
                if is_last:
                    writer.finish()
                    opened.remove(writer)
                tally.add(store.layout.summarised(columns))
                progress.note = describe(tally.figures())
                progress.advance(len(rows))
        finally:
            for writer in opened:
                writer.close()
    return tally


def _views(store: TargetStore, cell: Cell, rows: np.ndarray) -> Views:
    return Views.of(cell.epoch, rows + cell.start + store.starts[cell.segment])


def _start_shard(
    store: TargetStore, loader: ViewLoader, cell: Cell, about: dict[str, str], lost: np.ndarray
) -> tuple[ShardWriter, np.ndarray]:
    """Its writer, and the rows that the teacher has yet to see."""
    writer = ShardWriter(store, cell, about)
    rows = writer.missing()
    if any(store.folder.glob(f"shards/{cell}-*.mdb")):  # another job has done it meanwhile
        return writer, rows[:0]
    if len(lost) and len(rows):
        views, is_lost = _views(store, cell, rows), np.zeros(len(loader.samples), bool)
        is_lost[lost] = True
        if (gaps := loader.showing(views, is_lost)).any():
            writer.add_gaps(rows[gaps], loader.pairing.draw(views[gaps]).seeds)
            rows = rows[~gaps]
    if not len(rows):
        writer.finish()
    return writer, rows


def _records(
    batches: Iterator[Batch], teacher: Ensemble, targets: Targets, graphs: Graphs, images: Reclaimable
) -> Iterator[dict[str, np.ndarray]]:
    """Each batch's columns on the host. A GPU gets its next batch before the host waits for these."""

    def run_teacher(batch: Batch) -> Outputs:
        output = teacher([batch.images, *batch.other_images])
        said = [part for part in (output.logits, output.embeddings) if part is not None]
        columns = {**batch.records, **targets.encode(output)}
        columns["broken"] = torch.stack([part.isnan().any() for part in said]).any()
        if output.logits is not None:
            columns["hits"] = hits(batch.main_labels, output.logits)
        return columns

    def answer(batch: Batch) -> Outputs:
        return graphed(lambda given: run_teacher(batch.with_tensors(given)), batch.tensors())

    def arrived() -> dict[str, np.ndarray]:
        columns = on_the_way.popleft()()
        if columns["broken"]:
            raise not_finite(teacher.name, teacher.compute.precision)
        return columns

    reclaimable = ImagesThenGraphs(images)
    graphed = Graphed(graphs, reclaimable)
    on_the_way = collections.deque[Callable[[], dict[str, np.ndarray]]]()
    for batch in batches:
        columns = memory.with_room(functools.partial(answer, batch), reclaimable, "Lower -b or micro_batch.")
        on_the_way.append(transfers.download(columns))
        if len(on_the_way) > 1 or graphs.device.type != "cuda":
            yield arrived()
    while on_the_way:
        yield arrived()


def describe(figures: dict[str, float | None]) -> str:
    top1, top5, mass = figures["teacher_top1"], figures["teacher_top5"], figures["retained_mass"]
    accuracy = "" if top1 is None else f"teacher top-1 {top1:.1f}, top-5 {top5:.1f}, "
    return "" if mass is None else f"{accuracy}retained mass {mass:.1%}"
