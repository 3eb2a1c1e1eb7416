"""Moves batches to the device. On CUDA, the next one is copied while this one is computed."""

from collections.abc import Iterable, Iterator

import torch

from logitcache.replay.batch import Batch


def on_device(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    if device.type != "cuda":
        yield from (batch if device.type == "cpu" else batch.to(device) for batch in batches)
        return
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def claim(tensor: torch.Tensor) -> torch.Tensor:
        tensor.record_stream(computing)  # or its memory could be reused by the next copy too early
        return tensor

    ready = None
    for batch in batches:
        computing.wait_stream(copying)
        with torch.cuda.stream(copying):
            moved = batch.to(device, non_blocking=True)
        if ready is not None:
            yield ready.map(claim)
        ready = moved
    if ready is not None:
        computing.wait_stream(copying)
        yield ready.map(claim)
