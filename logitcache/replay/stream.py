"""A command's batches on its device, from whichever renderer can be trusted there."""

import collections
import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from logitcache import console
from logitcache.config.runtime import LoaderConfig
from logitcache.errors import ConfigError, LogitcacheError, first_line
from logitcache.replay import device as kernels
from logitcache.replay.batch import Batch
from logitcache.replay.plan import Window, view_bytes
from logitcache.replay.prefetch import on_device
from logitcache.replay.view_loader import ViewLoader
from logitcache.runtime import devices, memory
from logitcache.runtime.processes import WorkerOptions
from logitcache.runtime.transfers import DeviceClock, Pacer

if TYPE_CHECKING:
    from logitcache.replay.device.renderer import DeviceRenderer

RESIDENT_SHARE = 0.5  # of the device's free memory
# Small windows are rendered together, up to both of these, so that planning and launching cost little per view.
MERGED_BYTES = 1 << 27
MERGED_VIEWS = 8192
SAMPLE_VIEWS = 8  # compared with the reference after 1, 2, 4, ... windows, and then every SAMPLE_WINDOWS
SAMPLE_WINDOWS = 512


def wants_kernels(render: str, device: torch.device, modality: str = "image") -> bool:
    """Whether to try the device renderer. Raises if `render=device` cannot be had, so call it before any work."""
    if modality != "image":
        if render == "device":
            raise ConfigError("render=device is for images; clips are rendered on the CPU. Use render=auto or cpu.")
        return False
    if render == "device" and (reason := kernels.obstacle(device)):
        raise ConfigError(f"render=device cannot run: {reason}. Use render=auto or render=cpu.")
    return render == "device" or (render == "auto" and kernels.pays(device))


class ViewStream:
    def __init__(
        self,
        loader: ViewLoader,
        device: torch.device,
        config: LoaderConfig,
        *,
        repeats: bool,
        interpreted_too: bool = False,
    ) -> None:
        """`repeats` says whether images come more than once, so that keeping them decoded pays.

        With `interpreted_too`, `render=auto` tries the kernels wherever they can run, even in Triton's interpreter.
        """
        modality = loader.recipe.modality
        possible = interpreted_too and modality == "image" and not kernels.obstacle(device)
        self.loader = loader
        self.device = device
        self.render = "device" if wants_kernels(config.render, device, modality) or possible else "cpu"
        """Where the views are rendered now. With `render=auto` it may turn to "cpu"."""
        self._clock = DeviceClock(device)
        self._config = config
        self._repeats = repeats
        self._renderer: DeviceRenderer | None = None
        self._pacer = Pacer(device)
        self._pipeline = 0  # counts starts and shrinkings, each of which makes the windows on their way void
        self._windows = 0
        self._proved: set[object] = set()

    @property
    def waited(self) -> float:
        """Seconds that the device has spent on getting its batches."""
        return self._clock.seconds

    @property
    def can_shrink(self) -> bool:
        return self._renderer is not None and self._renderer.feed.can_shrink

    def shrink(self) -> None:
        assert self._renderer
        self._renderer.feed.shrink()
        self._pipeline += 1
        kept = console.size_text(self._renderer.feed.capacity)
        console.warn(f"The device ran out of memory, so it now keeps {kept} of images (resident_mb).", any_rank=True)

    def batches(
        self, windows: Iterable[Window], options: WorkerOptions, largest: Window | None = None
    ) -> Generator[Batch, None, None]:
        """No window may be larger than `largest`, which by default is the first."""
        with contextlib.closing(self._batches(iter(windows), options, largest)) as batches:
            while True:
                with self._clock.running():
                    batch = next(batches, None)
                if batch is None:
                    return
                yield batch

    def _batches(
        self, windows: Iterator[Window], options: WorkerOptions, largest: Window | None
    ) -> Generator[Batch, None, None]:
        backlog = _Backlog(windows, 0 if options.frugal else MERGED_VIEWS)
        while self.render == "device":
            try:
                if (yield from self._from_kernels(backlog, options)):
                    return
            except Exception as error:  # Triton, its compilers and the driver each have their own
                if backlog.broken or isinstance(error, LogitcacheError):  # it would be no different on the CPU
                    raise
                if isinstance(error, torch.OutOfMemoryError) and self.can_shrink:
                    self.shrink()
                else:
                    self._give_up(error)
            windows = backlog.unmerged()
        if self._repeats:
            self.loader.keep_decoded(self._config.decoded_mb)
        with contextlib.closing(self.loader.batches(windows, options, largest)) as rendered:
            yield from on_device(rendered, self.device)

    def _from_kernels(self, backlog: "_Backlog", options: WorkerOptions) -> Generator[Batch, None, bool]:
        """Returns False if it has to be started again."""
        renderer = self._renderer or self._start()
        if self._repeats and renderer.feed.capacity < self.loader.decoded_bytes():
            self.loader.keep_decoded(self._config.decoded_mb)
        self._pipeline += 1
        pipeline = self._pipeline
        with contextlib.closing(renderer.render(backlog.merged(), self.loader.worker_options(options))) as rendered:
            for batches in rendered:
                self._prove(renderer, backlog.pending[0][0], batches[0])
                backlog.pending.popleft()
                yield from batches
                if pipeline != self._pipeline:
                    return False
                self._pacer.step()
        return True

    def _start(self) -> "DeviceRenderer":
        if reason := kernels.obstacle(self.device):
            raise RuntimeError(reason)
        from logitcache.replay.device.renderer import DeviceRenderer  # which imports Triton

        config, needed = self._config, self.loader.decoded_bytes()
        budget = RESIDENT_SHARE * devices.free_memory(self.device)
        if config.resident_mb is not None:
            budget = config.resident_mb * 1e6
        elif config.decoded_mb is not None:
            budget = min(budget, config.decoded_mb * 1e6)
        fits = self._repeats and needed <= budget
        capacity = int(3 * self.loader.shapes(slice(None)).prod(1).sum()) if fits else 0
        self._renderer = DeviceRenderer(self.loader, self.device, capacity)
        return self._renderer

    def _prove(self, renderer: "DeviceRenderer", window: Window, batch: Batch) -> None:
        """The first batch at each size is compared whole, and a few views later on."""
        from logitcache.replay.device import proof

        if window.specs not in self._proved:
            for spec in window.specs:
                proof.prove_operations(renderer, spec.size, self.device)
            proof.prove_batch(self.loader, batch, window.specs)
            if not self._proved:
                console.say(f"Views are rendered on {self.device}, {self._feeding(renderer)}.")
            self._proved.add(window.specs)
        elif self._windows.bit_count() == 1 or self._windows % SAMPLE_WINDOWS == 0:
            proof.prove_batch(self.loader, batch.part(slice(SAMPLE_VIEWS)), window.specs)
        self._windows += 1

    def _feeding(self, renderer: "DeviceRenderer") -> str:
        if renderer.feed.capacity:
            return f"from {console.size_text(renderer.feed.capacity)} of decoded images resident there"
        if self.loader.keeps_decoded:
            return f"from {console.size_text(self.loader.decoded_bytes())} of decoded images in host memory"
        return "from images that are decoded as they are needed"

    def _give_up(self, error: Exception) -> None:
        if self._config.render == "device":
            if isinstance(error, torch.OutOfMemoryError):
                raise memory.out_of_memory("Lower -b or views_per_decode, or set render=cpu.") from error
            raise LogitcacheError(f"render=device failed: {first_line(error)}. Use render=auto or cpu.") from error
        console.warn(f"Rendering on the CPU instead of the device: {first_line(error)}.", any_rank=True)
        self.render = "cpu"
        self._renderer = None


class _Backlog:
    """Remembers the windows that a renderer has taken and not finished, so that another can start from them."""

    def __init__(self, windows: Iterator[Window], merged_views: int) -> None:
        self.pending = collections.deque[list[Window]]()
        self.broken = False  # whether the windows' own source has raised
        self._groups = _grouped(windows, merged_views)

    def merged(self) -> Iterator[Window]:
        yield from map(_merged, list(self.pending))
        try:
            for group in self._groups:
                self.pending.append(group)
                yield _merged(group)
        except Exception:
            self.broken = True
            raise

    def unmerged(self) -> Iterator[Window]:
        for group in itertools.chain(self.pending, self._groups):
            yield from group


def _grouped(windows: Iterator[Window], merged_views: int) -> Iterator[list[Window]]:
    """Runs of windows with the same specs. Rendering them together changes no view and no order."""
    for specs, alike in itertools.groupby(windows, lambda window: window.specs):
        most = min(merged_views, MERGED_BYTES // view_bytes(specs))
        group: list[Window] = []
        views = 0
        for window in alike:
            group.append(window)
            views += sum(map(len, window.batches))
            if views >= most:
                yield group
                group, views = [], 0
        if group:
            yield group


def _merged(windows: list[Window]) -> Window:
    return Window([batch for window in windows for batch in window.batches], windows[0].specs)
