"""Renders windows of views ahead of their use, in worker processes that write straight into shared buffers."""

import collections
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from logitcache.replay.plan import ViewSpec, view_bytes
from logitcache.replay.render import Renderer, RenderTask
from logitcache.runtime import processes
from logitcache.runtime.shared_memory import SharedBytes

REQUESTED_VIEWS = 256  # beyond the job at hand, unless their files are larger than this:
REQUESTED_BYTES = 1 << 28

Note = TypeVar("Note")


class Job(NamedTuple, Generic[Note]):
    tasks: list[RenderTask]
    specs: tuple[ViewSpec, ...]
    views: int
    note: Note  # handed back with the pixels


def _outputs(memory: np.ndarray, specs: tuple[ViewSpec, ...], count: int) -> list[np.ndarray]:
    starts = np.cumsum([0] + [count * view_bytes((spec,)) for spec in specs])
    return [memory[a:b].view(spec.dtype).reshape(count, *spec.shape) for spec, a, b in zip(specs, starts, starts[1:])]


def render_here(renderer: Renderer, jobs: Iterable[Job[Note]]) -> Generator[tuple[Note, list[np.ndarray]], None, None]:
    for job, renderers in _requested_ahead(renderer, jobs):
        outputs = [spec.empty(job.views) for spec in job.specs]
        for task, own in zip(job.tasks, renderers):
            own.render(task, job.specs, outputs)
        yield job.note, outputs


def _requested_ahead(renderer: Renderer, jobs: Iterable[Job[Note]]) -> Iterator[tuple[Job[Note], list[Renderer]]]:
    """Each job with a renderer for each task. Images on a server are on their way while earlier jobs are used."""
    if not renderer.reader.is_distant:
        yield from ((job, [renderer] * len(job.tasks)) for job in jobs)
        return
    waiting = collections.deque[tuple[Job[Note], list[Renderer]]]()
    for job in jobs:
        waiting.append((job, [replace(renderer, reader=renderer.reader.requested(task.images)) for task in job.tasks]))
        while _are_enough([later for later, _ in waiting][1:]):
            yield waiting.popleft()
    yield from waiting


def _are_enough(jobs: list[Job[Note]]) -> bool:
    size = sum(int(task.images.rows["bytes"].sum(dtype=np.int64)) for job in jobs for task in job.tasks)
    return size >= REQUESTED_BYTES or sum(job.views for job in jobs) >= REQUESTED_VIEWS


def render_ahead(
    renderer: Renderer, jobs: Iterable[Job[Note]], workers: int, start_method: str | None, capacity: int, ahead: int
) -> Generator[tuple[Note, list[np.ndarray]], None, None]:
    """The arrays are valid until the next item is asked for. No job may need more than `capacity` bytes."""
    buffers = [SharedBytes(capacity) for _ in range(ahead + 1)]
    waiting = collections.deque[tuple[Job[Note], int, list[Future[None]]]]()

    def oldest() -> tuple[Note, list[np.ndarray]]:
        job, buffer, futures = waiting.popleft()
        for future in futures:
            future.result()
        return job.note, _outputs(buffers[buffer].array, job.specs, job.views)

    with processes.pool(workers, start_method, _set_up, (renderer, buffers)) as pool:
        for number, job in enumerate(jobs):
            buffer = number % len(buffers)
            waiting.append((job, buffer, [pool.submit(_work, t, job.specs, buffer, job.views) for t in job.tasks]))
            if len(waiting) > ahead:
                yield oldest()
        while waiting:
            yield oldest()


_renderer: Renderer
_buffers: list[SharedBytes]


def _set_up(renderer: Renderer, buffers: list[SharedBytes]) -> None:
    global _renderer, _buffers
    _renderer, _buffers = renderer, buffers


def _work(task: RenderTask, specs: tuple[ViewSpec, ...], buffer: int, count: int) -> None:
    _renderer.render(task, specs, _outputs(_buffers[buffer].array, specs, count))
