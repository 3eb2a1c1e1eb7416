"""The replay path: from (epoch, row) pairs to batches. Every stage and the public loader come through here."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from logitcache.cache.store import Store
from logitcache.config.recipe import Recipe
from logitcache.data.decode import decoded_shape
from logitcache.data.listing import Root
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError
from logitcache.replay import choices, workers
from logitcache.replay.batch import Batch
from logitcache.replay.choices import Mixes
from logitcache.replay.decoded import DecodedImages
from logitcache.replay.pairing import GROUP, Drawn, Pairing, Views
from logitcache.replay.render import Renderer, Task, ViewSpec
from logitcache.runtime import processes
from logitcache.runtime.processes import WorkerOptions
from logitcache.targets import Targets

TASK_BYTES = 1 << 22  # of output: enough to pay for a task's set-up, and little enough to stay in the CPU's cache
SMALL_DECODED_BYTES = 4 * 10**9


class Window(NamedTuple):
    """Batches that are rendered together, and so share decodes."""

    batches: list[Views]
    specs: tuple[ViewSpec, ...]


class Mixed(NamedTuple):
    own: Drawn
    other: Drawn  # the same as `own` for an unmixed view
    mixes: Mixes


@dataclass
class ViewLoader:
    samples: Samples
    roots: tuple[Root, ...]
    recipe: Recipe
    pairing: Pairing
    size: tuple[int, int]  # the size that fixes the views' aspect ratio
    label_index: dict[str, int]  # canonical class name: label
    store: Store | None = None  # where batches get their records
    targets: Targets | None = None  # what decodes them
    _decoded: DecodedImages | None = field(default=None, init=False)
    _offsets: np.ndarray | None = field(default=None, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_decoded": None, "_offsets": None}

    def spec(self, size: tuple[int, int] | None = None) -> ViewSpec:
        (height, width), (own_height, own_width) = size or self.size, self.size
        if abs(width * own_height - height * own_width) >= max(self.size):
            raise ConfigError(
                f"The size {height}x{width} has another aspect ratio than the cache's {own_height}x{own_width}, so it "
                f"would not show what the teacher saw. Use {height}x{round(height * own_width / own_height)}, "
                "or save a cache of that shape."
            )
        return ViewSpec((height, width))

    def decoded_bytes(self) -> float:
        rows = self.samples.rows[:: max(1, len(self.samples) // 50_000)]
        return (
            3
            * np.multiply(*decoded_shape(rows["height"], rows["width"], self.recipe.decode_size)).mean()
            * len(self.samples)
        )

    def views_per_decode(self, asked: int | None) -> int:
        """The default, for `save`, depends on the data alone, so that all parts split the work alike."""
        if asked and asked > self.recipe.block_epochs:
            raise ConfigError(
                f"views_per_decode={asked} is above the recipe's block_epochs={self.recipe.block_epochs}."
            )
        return asked or (1 if self.decoded_bytes() <= SMALL_DECODED_BYTES else self.recipe.block_epochs)

    @property
    def keeps_decoded(self) -> bool:
        return self._decoded is not None

    def keep_decoded(self, megabytes: float | None) -> None:
        """From now on, decodes each image once only, if all of them fit."""
        budget = 0.4 * processes.spare_memory() if megabytes is None else megabytes * 1e6
        if self._decoded is None and self.decoded_bytes() <= budget:
            rows = self.samples.rows
            sizes = 3 * np.multiply(*decoded_shape(rows["height"], rows["width"], self.recipe.decode_size))
            self._offsets = sizes.cumsum() - sizes
            self._decoded = DecodedImages(len(rows), int(sizes.sum()))

    def mixed(self, views: Views) -> Mixed:
        both = self.pairing.draw(Views.join([views, self.pairing.partners(views)]))
        (own, other), (seeds, other_seeds) = np.split(both.positions, 2), np.split(both.seeds, 2)
        mixes = choices.mixes(self.recipe, seeds, own != other)
        alone = mixes.ratio == 1
        return Mixed(Drawn(own, seeds), Drawn(np.where(alone, own, other), np.where(alone, seeds, other_seeds)), mixes)

    def batches(
        self, windows: Iterable[Window], worker_options: WorkerOptions, largest: Window | None = None
    ) -> Generator[Batch, None, None]:
        """No window may be larger than `largest`, which by default is the first."""
        windows = iter(windows)
        if (first := next(windows, None)) is None:
            return
        renderer = Renderer(self.recipe, self.size[1] / self.size[0], self.roots, self._decoded)
        jobs = (
            self._job(window, worker_options.workers, renderer.decoded) for window in itertools.chain([first], windows)
        )
        rendered: Iterator[tuple[Any, list[np.ndarray]]]
        if worker_options.workers:
            capacity = sum(map(len, (largest or first).batches)) * workers.view_bytes((largest or first).specs)
            ahead = max(1, -(-2 * worker_options.workers // max(1, capacity // TASK_BYTES)))
            rendered = workers.render_ahead(
                renderer, jobs, worker_options.workers, worker_options.start_method, capacity, min(ahead, 8)
            )
        else:
            rendered = workers.render_here(renderer, jobs)
        with contextlib.closing(rendered):  # type: ignore[type-var]
            for (window, views, mixed), pixels in rendered:
                whole = self._batch(views, mixed, pixels)
                ends = np.cumsum([len(batch) for batch in window.batches]).tolist()
                for start, end in zip([0, *ends], ends):
                    batch = whole.part(slice(start, end))
                    yield (
                        _copied(batch, worker_options.pinned)
                        if worker_options.workers or worker_options.pinned
                        else batch
                    )

    def _job(
        self, window: Window, worker_count: int, decoded: DecodedImages | None
    ) -> workers.Job[tuple[Window, Views, Mixed]]:
        views = Views.join(window.batches)
        mixed, groups = self.mixed(views), self.pairing.groups(views)
        order = np.argsort(groups, kind="stable")
        target = min(TASK_BYTES // workers.view_bytes(window.specs), -(-len(views) // max(worker_count, 1)))
        firsts = np.flatnonzero(np.diff(groups[order])) + 1  # tasks end where a group ends
        cuts = firsts[np.diff(firsts // max(target, GROUP), prepend=0) > 0]
        tasks = [self._task(mixed, slots, decoded) for slots in np.split(order, cuts)]
        return workers.Job(tasks, window.specs, len(views), (window, views, mixed))

    def _task(self, mixed: Mixed, slots: np.ndarray, decoded: DecodedImages | None) -> Task:
        wanted = [
            drawn.positions[slots] << 32 | drawn.seeds[slots].view(np.uint32) for drawn in (mixed.own, mixed.other)
        ]
        augmented, uses = np.unique(np.concatenate(wanted), return_inverse=True)
        positions, image = np.unique(augmented >> 32, return_inverse=True)
        unread = positions if decoded is None else positions[decoded.ready.array[positions] == 0]
        return Task(
            images=self.samples.rows[positions],
            positions=positions,
            keys={position: self.samples.keys[position] for position in unread.tolist()},
            offsets=None if self._offsets is None else self._offsets[positions],
            image=image,
            seeds=augmented.astype(np.uint32),
            own=uses[: len(slots)],
            other=uses[len(slots) :],
            mixes=Mixes(*(values[slots] for values in mixed.mixes)),
            slots=slots,
        )

    def _batch(self, views: Views, mixed: Mixed, pixels: list[np.ndarray]) -> Batch:
        own, other = mixed.own.positions, mixed.other.positions
        images, *other_images = (torch.from_numpy(spec).permute(0, 3, 1, 2) for spec in pixels)
        seeds = mixed.own.seeds
        records = self.store.read(views.epochs, views.rows, seeds) if self.store else {"seed": seeds[:, None]}
        return Batch(
            images=images,
            samples=torch.from_numpy(own),
            labels=torch.from_numpy(self._labels(own)),
            partners=torch.from_numpy(other),
            partner_labels=torch.from_numpy(self._labels(other)),
            mix_ratio=torch.from_numpy(mixed.mixes.ratio.astype(np.float32)),
            other_images=other_images,
            records={name: torch.from_numpy(values) for name, values in records.items()},
            views=views,
            targets=self.targets,
        )

    def _labels(self, positions: np.ndarray) -> np.ndarray:
        return self._label_table[self.samples.rows["label"][positions]]

    def __post_init__(self) -> None:
        self._label_table = self.samples.label_table(self.label_index)


def _copied(batch: Batch, pinned: bool) -> Batch:
    """The batch in memory of its own, since the workers' buffer is about to be used again."""
    if pinned:
        return batch.map(lambda tensor: torch.empty_like(tensor, pin_memory=True).copy_(tensor))
    # numpy copies on this thread; torch would wake its pool, which then spins on the workers' cores.
    return batch.map(lambda tensor: torch.from_numpy(tensor.numpy().copy("K")))
