"""Settings for where a command runs, and how its views get there. None of them changes a view."""

from typing import Annotated, Literal

from pydantic import Field

from logitcache.config.fields import Amount, Changeable, Count
from logitcache.config.settings import Settings


class RuntimeConfig(Settings):
    batch_size: Changeable[Count | None] = None
    """Views per step, over all ranks and accumulated parts. Default: suits the device and the amount of data."""
    workers: Changeable[Annotated[int, Field(ge=0, le=512)] | None] = None
    """Loader processes per rank; 0 renders in the main process. Default: suits the device and the cores."""
    device: Changeable[str] = "auto"
    """`cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes the first of CUDA, MPS and CPU."""
    precision: Changeable[Literal["auto", "fp32", "bf16", "fp16", "int8"]] = "auto"
    """`auto` is bf16 or fp16 on CUDA, and [chosen](defaults.md#arithmetic) on a CPU. `int8` is for frozen models."""
    threads: Changeable[Count | None] = None
    """Threads for torch on the CPU. Default: the cores that the workers leave."""
    start_method: Changeable[Literal["fork", "spawn", "forkserver"] | None] = None
    """How workers start. Default: Python's choice for the platform."""


class LoaderConfig(RuntimeConfig):
    views_per_decode: Changeable[Annotated[int, Field(ge=1, le=16)] | None] = None
    """Epochs served by one decode, up to `block_epochs`. Default: 1, but 4 in a `save` of over 4 GB of pixels."""
    decoded_mb: Changeable[Amount | None] = None
    """Decoded images are kept, once for all workers, if they fit in this many MB. Default: 40% of free memory."""
    render: Changeable[Literal["auto", "cpu", "device"]] = "auto"
    """Where views are augmented. `auto` takes a CUDA device if it gives the CPU's pixels; `device` insists on it."""
    resident_mb: Changeable[Amount | None] = None
    """Decoded images stay on the device if they fit in this many MB. Default: half its free memory, or `decoded_mb`."""
    graphs: Changeable[Literal["auto"] | bool] = "auto"
    """Replay the training step, or the teacher's pass in `save`, as a CUDA graph. `auto` does so where it is proved."""
    strict: Changeable[bool] = False
    """Stop at a file that cannot be decoded, instead of leaving it out."""
