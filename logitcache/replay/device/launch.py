"""Runs a program's launches on the device."""

from typing import Any

import torch
import triton
from torch import Tensor

from logitcache.replay.device import interpreted, kernels
from logitcache.replay.device.program import CURVE_BYTES, Launch, Program

PIXELS = 512  # per program on a GPU: four for each thread
MEASURED_PIXELS = 2048  # per turn of the histogram's loop
INTERPRETED_PIXELS = 1 << 18  # the interpreter pays for each program, and little for its size


def render(program: Program, buffers: dict[str, Tensor]) -> Tensor:
    """uint8 [views, 3, H, W] in channels-last memory.

    `buffers` holds the program's `table` and `curves`, the `noise` picture, and the `resident` or `staged` images.
    """

    def room(size: int) -> Tensor:
        # In steps of a sixteenth, so that the allocator finds the block of the window before.
        step = 1 << max(size.bit_length() - 4, 0)
        return torch.empty(size // step * step + step, dtype=torch.uint8, device=device)

    device = buffers["table"].device
    shape = (program.views, 3, *program.size)
    out = torch.empty(shape, dtype=torch.uint8, device=device, memory_format=torch.channels_last)
    scratch = {"work": room(program.work_bytes), "measured_curves": room(program.measured_curves * CURVE_BYTES)}
    buffers = {**buffers, **scratch, "out": out}
    with torch.cuda.device(device if device.type == "cuda" else -1):  # Triton launches on the current one
        for launch in program.launches:
            grid, fixed = geometry(launch, program.size)
            arguments = [buffers[name] for name in (*launch.buffers, "table")]
            getattr(kernels, launch.kernel)[grid](*arguments, launch.first, launch.jobs, **fixed)
    return out


def geometry(launch: Launch, size: tuple[int, int]) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The grid, and the kernel's constants. On a GPU those depend on the size alone, so it compiles once for each."""
    fixed = {} if launch.kernel == "resize" else {"H": size[0], "W": size[1]}
    pixels, jobs = MEASURED_PIXELS if launch.kernel == "measure" else PIXELS, 1
    if interpreted():
        pixels = min(triton.next_power_of_2(launch.pixels), INTERPRETED_PIXELS)
        jobs = min(triton.next_power_of_2(launch.jobs), INTERPRETED_PIXELS // pixels)
    if launch.kernel == "measure":
        return (launch.jobs,), {**fixed, "PIXELS": pixels}
    return (-(-launch.jobs // jobs), -(-launch.pixels // pixels)), {**fixed, "JOBS": jobs, "PIXELS": pixels}
