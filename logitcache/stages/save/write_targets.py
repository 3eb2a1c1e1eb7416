"""Runs the teacher on the views that a cache lacks, and stores what it says."""

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import timm
import torch

from logitcache import console
from logitcache.cache.shards import Cell
from logitcache.cache.writer import ShardWriter
from logitcache.models.ensemble import Ensemble
from logitcache.replay import order, probes
from logitcache.replay.batch import Batch
from logitcache.replay.pairing import Views
from logitcache.replay.plan import Window
from logitcache.replay.prefetch import on_device
from logitcache.replay.view_loader import ViewLoader
from logitcache.targets.store import TargetStore


@dataclass
class Tally:
    """The teacher on the views of this run, against the label of the image that shows more."""

    sums: np.ndarray = field(default_factory=lambda: np.zeros(5))  # views, retained mass, labelled, top-1, top-5

    def add(self, batch: Batch, log_probs: torch.Tensor | None, columns: dict[str, torch.Tensor]) -> None:
        self.sums[0] += len(batch)
        if log_probs is None:
            return
        labels = batch.main_labels
        hits = log_probs.topk(min(5, log_probs.shape[1])).indices == labels[:, None]
        sums = [(1 - columns["log_tail"].float().exp()).sum(), (labels >= 0).sum(), hits[:, 0].sum(), hits.sum()]
        self.sums[1:] += torch.stack(sums).tolist()

    def figures(self) -> dict[str, float | None]:
        views, mass, labelled, top1, top5 = self.sums.tolist()
        return {
            "teacher_top1": 100 * top1 / labelled if labelled else None,
            "teacher_top5": 100 * top5 / labelled if labelled else None,
            "retained_mass": mass / views if mass else None,
        }


def work(store: TargetStore, epochs: int, per_decode: int, part: tuple[int, int]) -> list[list[Cell]]:
    """This part's missing cells, in units that share decodes. The split does not depend on what is already done."""
    runs = order.passes(range(epochs), store.manifest.recipe.block_epochs, per_decode)
    units = [list(cells) for run in runs for cells in zip(*map(store.cells, run))]
    mine = [[cell for cell in unit if cell not in store.shards] for unit in units[part[0] :: part[1]]]
    return [unit for unit in mine if unit]


def fill(store: TargetStore, loader: ViewLoader, teacher: Ensemble, units: list[list[Cell]], batch_size: int) -> Tally:
    compute, tally = teacher.compute, Tally()
    about = {"precision": compute.precision, "device": compute.device.type, "torch": str(torch.__version__)}
    about |= {"timm": timm.__version__, "pixels": probes.verify(store.manifest).word, **probes.versions()}
    progress = console.Progress("saving", sum(cell.end - cell.start for unit in units for cell in unit))
    awaited = collections.deque[tuple[ShardWriter, np.ndarray, bool]]()  # one entry per batch on its way

    def windows() -> Iterator[Window]:
        for unit in units:
            queues = []
            for cell in unit:
                writer = ShardWriter(store, cell, about)
                done_elsewhere = any(store.folder.glob(f"shards/{cell}-*.mdb"))
                rows = writer.missing()[: 0 if done_elsewhere else None]
                progress.total -= cell.end - cell.start - len(rows)
                if not len(rows) and not done_elsewhere:
                    writer.finish()
                queues.append((writer, rows))
            for start in range(0, max(len(rows) for _, rows in queues), batch_size):
                batches = []
                for writer, rows in queues:
                    if len(chosen := rows[start : start + batch_size]):
                        awaited.append((writer, chosen, start + batch_size >= len(rows)))
                        cell = writer.cell
                        batches.append(Views.of(cell.epoch, chosen + cell.start + store.starts[cell.segment]))
                yield Window(batches, teacher.specs)

    def close_journals() -> None:
        for writer in opened:
            writer.close()

    opened: set[ShardWriter] = set()
    largest = Window([Views.of(0, np.zeros(batch_size, np.int64))] * max(map(len, units)), teacher.specs)
    with progress, contextlib.ExitStack() as cleanup:
        batches = cleanup.enter_context(contextlib.closing(loader.batches(windows(), compute.worker_options, largest)))
        cleanup.callback(close_journals)
        for batch in on_device(batches, compute.device):
            writer, rows, last = awaited.popleft()
            answer = teacher.finite([batch.images, *batch.other_images])
            columns = batch.records | store.layout.encode(answer)
            opened.add(writer)
            writer.add(rows, {name: values.cpu().numpy() for name, values in columns.items()})
            if last:
                writer.finish()
                opened.remove(writer)
            tally.add(batch, answer.log_probs, columns)
            progress.note = describe(tally.figures())
            progress.advance(len(batch))
    return tally


def describe(figures: dict[str, float | None]) -> str:
    top1, top5, mass = figures["teacher_top1"], figures["teacher_top5"], figures["retained_mass"]
    accuracy = "" if top1 is None else f"teacher top-1 {top1:.1f}, top-5 {top5:.1f}, "
    return "" if mass is None else f"{accuracy}retained mass {mass:.1%}"
