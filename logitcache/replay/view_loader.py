"""From (epoch, row) pairs to their images, labels and records, and to batches by the reference renderer."""

import contextlib
import itertools
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from logitcache.cache.store import Store
from logitcache.config.clips import DEFAULT_FRAMES, ClipInput
from logitcache.config.recipe import Recipe
from logitcache.data.listing import Root
from logitcache.data.media.decode import decoded_shape
from logitcache.data.samples import Samples, several_hot
from logitcache.errors import ConfigError
from logitcache.remote.url import Url
from logitcache.replay import choices, modalities, workers
from logitcache.replay.decoded import DecodedImages, ImageReader, ImageRefs, stop_opencv_threads
from logitcache.replay.order import require_shareable
from logitcache.replay.pairing import GROUP, Drawn, Pairing, Views
from logitcache.replay.plan import Mixed, Plan, ViewSpec, Window, view_bytes
from logitcache.replay.render import RenderTask
from logitcache.runtime import processes
from logitcache.runtime.processes import WorkerOptions
from logitcache.targets import Targets

if TYPE_CHECKING:
    from logitcache.replay.batch import Batch

TASK_BYTES = 1 << 22  # of output: enough to pay for a task's set-up, and little enough to stay in the CPU's cache
SMALL_DECODED_BYTES = 4 * 10**9
DISTANT_WORKERS = 2  # for each one asked for: one waits for the server while the other decodes


class Rendered(NamedTuple):
    window: Window
    views: Views
    pixels: list[np.ndarray]  # for each of the window's specs
    facts: dict[str, np.ndarray]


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
    frames: int = DEFAULT_FRAMES  # of a video, where no model states another number
    tag_classes: int = 0  # the width of several-hot labels; 0 for one label per image
    _decoded: DecodedImages | None = field(default=None, init=False)
    _offsets: np.ndarray | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._modality = modalities.of(self.recipe)
        table = self.samples.tag_table if self.tag_classes else self.samples.label_table
        self._label_table = table(self.label_index)
        stop_opencv_threads()  # before any worker is forked

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_decoded": None, "_offsets": None}

    def with_recipe(self, recipe: Recipe) -> "ViewLoader":
        """Other views of the same images, with no records. It shares the images that are kept decoded."""
        other = replace(self, recipe=recipe, store=None, targets=None)
        if recipe.decode_size == self.recipe.decode_size:
            other._decoded, other._offsets = self._decoded, self._offsets
        return other

    def spec(self, size: tuple[int, int] | None = None, clip: ClipInput | None = None) -> ViewSpec:
        """For a model with this size and these clips; by default, for the first teacher's kind of view."""
        if size is None and self.recipe.modality != "image":
            return self.all_specs()[0]
        if clip and clip.sample_rate:
            return ViewSpec.of(self.size, clip)
        (height, width), (own_height, own_width) = size or self.size, self.size
        if abs(width * own_height - height * own_width) >= max(self.size):
            raise ConfigError(
                f"The size {height}x{width} has another aspect ratio than the cache's {own_height}x{own_width}, so it "
                f"would not show what the teacher saw. Use {height}x{round(height * own_width / own_height)}, "
                "or save a cache of that shape."
            )
        return ViewSpec.of((height, width), clip)

    def all_specs(self, size: tuple[int, int] | None = None) -> tuple[ViewSpec, ...]:
        """All that a view has to show: its picture, its sound, or its frames and its sound."""
        recipe = self.recipe
        if not recipe.clip_seconds:
            return (self.spec(size),)
        heard = ViewSpec.of(self.size, ClipInput(seconds=recipe.clip_seconds, sample_rate=recipe.decode_rate))
        if recipe.modality == "video":
            return self.spec(size or self.size, ClipInput(seconds=recipe.clip_seconds, frames=self.frames)), heard
        if size:
            raise ConfigError("Views of sound are waveforms, which have no img_size. Leave it out.")
        return (heard,)

    @property
    def aspect(self) -> float:
        return self.size[1] / self.size[0]

    def shapes(self, chosen: np.ndarray | slice) -> np.ndarray:
        """[n, 2]: the height and width of these samples once they are decoded."""
        rows = self.samples.rows
        return np.stack(decoded_shape(rows["height"][chosen], rows["width"][chosen], self.recipe.decode_size), 1)

    def decoded_bytes(self) -> float:
        """Of all samples. Above 100,000 it is estimated. It is infinite for a modality that is never kept."""
        if self._modality.kept_bytes is None:
            return np.inf
        some = self.samples.rows[:: max(1, len(self.samples) // 50_000)]
        return self._modality.kept_bytes(self.recipe, some).mean() * len(self.samples)

    def views_per_decode(self, asked: int | None) -> int:
        """The default, for `save`, depends on the data alone, so that all parts split the work alike."""
        require_shareable(asked, self.recipe.block_epochs)
        return asked or (1 if self.decoded_bytes() <= SMALL_DECODED_BYTES else self.recipe.block_epochs)

    @property
    def keeps_decoded(self) -> bool:
        return self._decoded is not None

    def keep_decoded(self, megabytes: float | None) -> None:
        """From now on, decodes each image once only, if all of them fit."""
        budget = 0.4 * processes.spare_memory() if megabytes is None else megabytes * 1e6
        if self._decoded is None and self._modality.kept_bytes and 0 < self.decoded_bytes() <= budget:
            sizes = self._modality.kept_bytes(self.recipe, self.samples.rows)
            self._offsets = sizes.cumsum() - sizes
            self._decoded = DecodedImages(len(sizes), int(sizes.sum()))

    def mixed(self, views: Views) -> Mixed:
        both = self.pairing.draw(Views.join([views, self.pairing.partners(views)]))
        (own, other), (seeds, other_seeds) = np.split(both.positions, 2), np.split(both.seeds, 2)
        mixes = choices.mixes(self.recipe, seeds, own != other)
        alone = mixes.ratio == 1
        return Mixed(Drawn(own, seeds), Drawn(np.where(alone, own, other), np.where(alone, seeds, other_seeds)), mixes)

    @property
    def has_gaps(self) -> bool:
        return self.store is not None and self.store.has_gaps

    def stored(self, views: Views) -> np.ndarray:
        """Which views have a target. Those that `save --skip-changed` has left out do not."""
        if self.store is None or not self.has_gaps:
            return np.ones(len(views), bool)
        return self.store.stored(views.epochs, views.rows, self.pairing.draw(views).seeds)

    def showing(self, views: Views, samples: np.ndarray) -> np.ndarray:
        """Which views show one of the samples under this mask."""
        mixed = self.mixed(views)
        return samples[mixed.own.positions] | samples[mixed.other.positions]

    def reader(self) -> ImageReader:
        return ImageReader(self.roots, self._decoded)

    @property
    def uses_urls(self) -> bool:
        """Whether a server can make it fail at any step."""
        return any(root.is_at_url for root in self.roots) or bool(self.store and isinstance(self.store.folder, Url))

    def worker_options(self, asked: WorkerOptions) -> WorkerOptions:
        return replace(asked, workers=DISTANT_WORKERS * asked.workers) if self.reader().is_distant else asked

    def refs(self, positions: np.ndarray, reader: ImageReader) -> ImageRefs:
        """What `reader`, or a worker's copy of it, needs to get these images."""
        unread = positions if reader.kept is None else positions[reader.kept.ready.array[positions] == 0]
        return ImageRefs(
            positions=positions,
            rows=self.samples.rows[positions],
            shapes=self.shapes(positions),
            keys={position: self.samples.keys[position] for position in unread.tolist()},
            offsets=None if self._offsets is None else self._offsets[positions],
        )

    def facts(self, views: Views, mixed: Mixed) -> dict[str, np.ndarray]:
        """All that a batch holds beside its pixels: the fields of `Batch`, and the columns of the records."""
        own, other, seeds = mixed.own.positions, mixed.other.positions, mixed.own.seeds
        return {
            "samples": own,
            "labels": self._labels(own),
            "partners": other,
            "partner_labels": self._labels(other),
            "mix_ratio": mixed.mixes.ratio.astype(np.float32),
            **(self.store.read(views.epochs, views.rows, seeds) if self.store else {"seed": seeds[:, None]}),
        }

    def _labels(self, positions: np.ndarray) -> np.ndarray:
        labels = self._label_table[self.samples.rows["label"][positions]]
        return several_hot(labels, self.tag_classes) if self.tag_classes else labels

    def batches(
        self, windows: Iterable[Window], options: WorkerOptions, largest: Window | None = None
    ) -> Generator["Batch", None, None]:
        """Rendered on the CPU. No window may be larger than `largest`, which by default is the first."""
        from logitcache.replay.batch import copied, from_arrays

        with contextlib.closing(self.arrays(windows, options, largest)) as rendered:
            for window, views, pixels, facts in rendered:
                for batch in from_arrays(pixels, facts, views, self.targets).split(map(len, window.batches)):
                    yield copied(batch, options.pinned) if options.workers or options.pinned else batch

    def arrays(
        self, windows: Iterable[Window], options: WorkerOptions, largest: Window | None = None
    ) -> Generator[Rendered, None, None]:
        """The same by window, and without torch. The pixels are valid until the next one is asked for."""
        windows = iter(windows)
        if (first := next(windows, None)) is None:
            return
        options = self.worker_options(options)
        renderer = self._modality.renderer(self.recipe, self.aspect, self.reader())
        jobs = (self._job(window, options.workers, renderer.reader) for window in itertools.chain([first], windows))
        if options.workers:
            capacity = sum(map(len, (largest or first).batches)) * view_bytes((largest or first).specs)
            ahead = max(1, -(-2 * options.workers // max(1, capacity // TASK_BYTES)))
            rendered = workers.render_ahead(
                renderer, jobs, options.workers, options.start_method, capacity, 1 if options.frugal else min(ahead, 8)
            )
        else:
            rendered = workers.render_here(renderer, jobs)
        with contextlib.closing(rendered):
            for (window, views, mixed), pixels in rendered:
                yield Rendered(window, views, pixels, self.facts(views, mixed))

    def _job(self, window: Window, worker_count: int, reader: ImageReader) -> workers.Job[tuple[Window, Views, Mixed]]:
        views = Views.join(window.batches)
        mixed, groups = self.mixed(views), self.pairing.groups(views)
        order = np.argsort(groups, kind="stable")
        target = min(TASK_BYTES // view_bytes(window.specs), -(-len(views) // max(worker_count, 1)))
        firsts = np.flatnonzero(np.diff(groups[order])) + 1  # tasks end where a group ends
        cuts = firsts[np.diff(firsts // max(target, GROUP), prepend=0) > 0]
        tasks = []
        for slots in np.split(order, cuts):
            plan = Plan.of(mixed, slots)
            tasks.append(RenderTask(plan, self.refs(plan.positions, reader), slots))
        return workers.Job(tasks, window.specs, len(views), (window, views, mixed))
