"""Moves data between host and device without making the device wait."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64


class Uploader:
    """On CUDA it copies on a side stream. The host waits for the copy, while the device goes on with its queue."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def empty(self, size: int) -> Tensor:
        """Bytes on the device, to `copy` into."""
        with self._beside():
            tensor = torch.empty(max(size, 1), dtype=torch.uint8, device=self.device)
        if self._stream:  # or the next copy could reuse its memory while the device still reads it
            tensor.record_stream(torch.cuda.current_stream(self.device))
        return tensor

    def copy(self, data: np.ndarray, into: Tensor, offset: int = 0) -> None:
        with self._beside():
            into[offset : offset + len(data)].copy_(torch.from_numpy(data))

    def arrays(self, arrays: Mapping[Any, np.ndarray]) -> dict[Any, Tensor]:
        """All of them in one transfer."""
        pieces = []
        for array in arrays.values():
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            pieces += [data, np.zeros(-len(data) % _ALIGNMENT, np.uint8)]
        if len(arrays) == 1:  # it needs no padding, and so no copy
            pieces.pop()
        packed = np.concatenate(pieces) if len(arrays) > 1 else pieces[0]
        self.copy(packed, placed := self.empty(len(packed)))
        parts = placed.split([len(piece) for piece in pieces])[::2]
        tensors = {}
        for (name, array), part in zip(arrays.items(), parts):
            typed = part if array.dtype == np.uint8 else part.view(getattr(torch, array.dtype.name))
            tensors[name] = typed if array.ndim == 1 else typed.view(array.shape)
        return tensors

    def images(self, images: Tensor) -> Tensor:
        """uint8 [B, 3, H, W] in channels-last memory, on the device."""
        if not self._stream:
            return images.to(self.device)
        return self.arrays({"images": images.permute(0, 2, 3, 1).numpy()})["images"].permute(0, 3, 1, 2)

    def _beside(self) -> Any:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()


class Pacer:
    """Keeps the host a little ahead of the device. Any further, and the work that it has queued would fill memory."""

    def __init__(self, device: torch.device, ahead: int = 2) -> None:
        self._device = device
        self._ahead = ahead
        self._marks = collections.deque[Any]()

    def step(self) -> None:
        """Marks the end of a piece of work, and waits until fewer than `ahead` pieces are unfinished."""
        if self._device.type != "cuda":
            return
        self._marks.append(torch.cuda.current_stream(self._device).record_event())
        if len(self._marks) >= self._ahead:
            self._marks.popleft().synchronize()


class DeviceClock:
    """Adds up how long stretches of the host's code hold the device up. While CUDA has work queued, they do not."""

    def __init__(self, device: torch.device) -> None:
        self.seconds = 0.0
        self._device = device
        self._unread = collections.deque[tuple[Any, Any]]()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if self._device.type != "cuda":
            started = time.monotonic()
            yield
            self.seconds += time.monotonic() - started
            return
        first = self._mark()
        yield
        self._unread.append((first, self._mark()))
        while self._unread and self._unread[0][1].query():
            first, last = self._unread.popleft()
            self.seconds += first.elapsed_time(last) / 1000

    def _mark(self) -> Any:
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))


def download(tensors: Mapping[str, Tensor]) -> Callable[[], dict[str, np.ndarray]]:
    """Starts copying to the host. The function that it returns waits for these copies, not for later work."""
    cuda = [tensor.device for tensor in tensors.values() if tensor.is_cuda]
    copies = {name: tensor.to("cpu", non_blocking=bool(cuda), copy=True) for name, tensor in tensors.items()}
    done = torch.cuda.current_stream(cuda[0]).record_event() if cuda else None

    def arrays() -> dict[str, np.ndarray]:
        if done:
            done.synchronize()
        return {name: tensor.numpy() for name, tensor in copies.items()}

    return arrays
