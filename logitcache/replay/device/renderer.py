"""From windows of views to batches on the device: plan on the host, ship the images, launch the kernels."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from logitcache.replay import fetching, operations
from logitcache.replay.batch import Batch
from logitcache.replay.choices import Choices
from logitcache.replay.decoded import ImageReader
from logitcache.replay.device import launch
from logitcache.replay.device.feed import FETCH_BYTES, Feed, Shipment
from logitcache.replay.device.program import Program
from logitcache.replay.pairing import Views
from logitcache.replay.plan import Mixed, Plan, Window
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime.processes import WorkerOptions
from logitcache.runtime.transfers import Uploader

MAX_SLOTS = 128


@dataclass(frozen=True)
class _Planned:
    window: Window
    views: Views
    mixed: Mixed
    shipment: Shipment
    programs: list[Program]  # one for each view spec


class DeviceRenderer:
    def __init__(self, loader: ViewLoader, device: torch.device, resident_bytes: int) -> None:
        self._loader = loader
        self._uploader = Uploader(device)
        self._noise: dict[tuple[int, int], Tensor] = {}
        self.feed = Feed(loader, self._uploader, resident_bytes)

    def render(self, windows: Iterable[Window], options: WorkerOptions) -> Generator[list[Batch], None, None]:
        """The batches of each window. Starting this again, or shrinking the feed, makes an earlier one void."""
        self.feed.forget_promises()
        reader = self._loader.reader()
        planned = (self._plan(window, reader, options.workers) for window in windows)
        if (first := next(planned, None)) is None:
            return
        ahead, behind = itertools.tee(itertools.chain([first], planned))
        fetches = (fetch for each in ahead for fetch in (None, *each.shipment.fetches))
        # The host collects a window's images all at once, so the workers need room for the whole of the next one.
        slots = min(2 * max(len(first.shipment.fetches), options.workers) + 2, MAX_SLOTS)
        with contextlib.closing(fetching.fetched(reader, fetches, options, slots, self._slot_bytes())) as fetched:
            for each, _ in zip(behind, fetched):
                yield self._batches(each, fetched)

    def _slot_bytes(self) -> int:
        """A fetch ends with the image that takes it past FETCH_BYTES."""
        sizes = 3 * self._loader.shapes(slice(None)).prod(1)
        return int(min(FETCH_BYTES + sizes.max(), sizes.sum()))

    def _plan(self, window: Window, reader: ImageReader, workers: int) -> _Planned:
        loader = self._loader
        views = Views.join(window.batches)
        mixed = loader.mixed(views)
        plan = Plan.of(mixed)
        shapes = loader.shapes(plan.positions)
        chosen = plan.choose(loader.recipe, loader.aspect, shapes, window.specs)
        shipment = self.feed.order(plan.positions, shapes, _needed(plan, chosen, shapes), reader, workers)
        programs = [Program(plan, each, shipment.layout, spec.size) for each, spec in zip(chosen, window.specs)]
        return _Planned(window, views, mixed, shipment, programs)

    def _batches(self, planned: _Planned, fetched: Iterator[np.ndarray]) -> list[Batch]:
        buffers = self.feed.receive(planned.shipment, fetched)
        images = [self.run(program, buffers) for program in planned.programs]
        facts = self._uploader.arrays(self._loader.facts(planned.views, planned.mixed))
        return Batch.of(images, facts, planned.views, self._loader.targets).split(map(len, planned.window.batches))

    def run(self, program: Program, images: dict[str, Tensor]) -> Tensor:
        """`images` holds the buffers that the program's layout refers to."""
        if program.size not in self._noise:
            self._noise |= self._uploader.arrays({program.size: operations.noise(*program.size)})
        tables = self._uploader.arrays({"table": program.table, "curves": program.curves.reshape(-1)})
        return launch.render(program, {**images, **tables, "noise": self._noise[program.size]})


def _needed(plan: Plan, chosen: list[Choices], shapes: np.ndarray) -> np.ndarray:
    """For each image, the box around all its crops; or the whole image, if one reaches outside and is mirrored."""
    firsts = np.flatnonzero(np.diff(plan.image, prepend=-1))
    starts = np.minimum.reduce([each.crops[:, :2] for each in chosen])
    ends = np.maximum.reduce([each.crops[:, :2] + each.crops[:, 2:] for each in chosen])
    starts, ends = np.minimum.reduceat(starts, firsts), np.maximum.reduceat(ends, firsts)
    outside = (starts < 0) | (ends > shapes)
    starts, ends = np.where(outside, 0, starts), np.where(outside, shapes, ends)
    return np.column_stack([starts, ends - starts])
