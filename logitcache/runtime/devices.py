"""Where and how a model runs: device, precision, threads and workers, each with an automatic value."""

import functools
import os
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from logitcache import files
from logitcache.config.runtime import RuntimeConfig
from logitcache.errors import ConfigError
from logitcache.runtime import processes
from logitcache.runtime.processes import WorkerOptions

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Compute:
    device: torch.device
    precision: str
    worker_options: WorkerOptions
    choices: tuple[str, ...] = ()  # what `precision=auto` may take on this CPU, until a model has settled it

    @classmethod
    def set_up(cls, runtime: RuntimeConfig) -> Self:
        """Also changes settings of the whole process. A stage has `puts_back_settings` for that."""
        processes.adopt_slurm()
        device = pick_device(runtime.device)
        precision = runtime.precision
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.backends.cudnn.benchmark = True
            if precision == "auto":
                precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        workers, threads = processes.split_cores(processes.cores(), device.type, runtime.workers)
        if "LOCAL_WORLD_SIZE" not in os.environ:  # torchrun's OMP_NUM_THREADS=1 is not the user's wish
            threads = min(threads, torch.get_num_threads())
        torch.set_num_threads(runtime.threads or threads)
        processes.keep_freed_memory()
        worker_options = WorkerOptions(workers, runtime.start_method, pinned=device.type == "cuda")
        has = {"bf16": cpu_has_bf16(), "int8": cpu_has_int8()} if device.type == "cpu" else {}
        if precision == "int8" and not has.get("int8"):
            raise ConfigError("precision=int8 needs an x86 processor with AVX2, and --device cpu. Use precision=auto.")
        choices = tuple(name for name, is_there in has.items() if is_there and precision == "auto")
        return cls(device, "fp32" if precision == "auto" else precision, worker_options, choices)

    @classmethod
    def for_scoring(cls, runtime: RuntimeConfig) -> Self:
        """A GPU is fast enough in fp32, so there `precision=auto` is exact."""
        compute = cls.set_up(runtime)
        return replace(compute, precision="fp32") if runtime.precision == "auto" else compute

    def preferring(self, precision: str) -> Self:
        """In that arithmetic, if the choice is still open and the processor has it."""
        return replace(self, precision=precision if precision in self.choices else self.precision, choices=())

    def for_training(self) -> Self:
        """`precision=int8` is about the teacher, and leaves the student's choice open."""
        if self.precision != "int8":
            return self
        return replace(self, precision="fp32", choices=("bf16",) * cpu_has_bf16())

    def place(self, module: nn.Module) -> nn.Module:
        """On the device, in channels-last memory. `Module.to` would stumble over a 3D convolution."""
        for tensor in module.to(self.device).parameters():
            if tensor.ndim == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)
        return without_thin_strides(module) if self.device.type == "cpu" else module

    def autocast(self) -> Any:
        return torch.autocast(self.device.type, _DTYPES.get(self.precision), enabled=self.precision in _DTYPES)


def cpu_has_bf16() -> bool:
    """In hardware. Emulated, it is slower than fp32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def cpu_has_int8() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx2")) and torch.backends.mkldnn.is_available()


def int8_sums_saturate() -> bool:
    """On x86 without VNNI, the fast kernels add pairs of products in 16 bits, which two large ones overflow."""
    has = torch.cpu.get_capabilities()
    return bool(has.get("sse2")) and not (has.get("avx_vnni") or has.get("avx512_vnni"))


def cpu_kernels() -> str:
    """Names all that decides how this process rounds a product of given shapes."""
    features = sorted(name for name, present in torch.cpu.get_capabilities().items() if present is True)
    return f"torch {torch.__version__}, {torch.get_num_threads()} threads, CPU {files.checksum(str(features).encode())}"


def without_thin_strides(module: nn.Module) -> nn.Module:
    """On the CPU, torch corrupts memory in the channels-last backward pass of a strided 1×1 convolution with fewer
    input channels than a vector register holds. Such a layer gets its input subsampled instead, which is the same.
    """
    for layer in module.modules():
        if not isinstance(layer, nn.Conv2d) or (layer.kernel_size, layer.padding) != ((1, 1), (0, 0)):
            continue
        if layer.stride != (1, 1) and layer.in_channels < 16 * layer.groups:
            layer.register_forward_pre_hook(functools.partial(_subsampled, layer.stride))
            layer.stride = (1, 1)
    return module


def restore_strides(module: nn.Module) -> None:
    """Undoes `without_thin_strides`."""
    for layer in module.modules():
        for key, hook in list(layer._forward_pre_hooks.items()):
            if isinstance(hook, functools.partial) and hook.func is _subsampled:
                (layer.stride,) = hook.args
                del layer._forward_pre_hooks[key]


def _subsampled(stride: tuple[int, ...], _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return processes.spare_memory()
    torch.cuda.empty_cache()  # or what an earlier run has freed would count as used
    return torch.cuda.mem_get_info(device)[0]


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def pick_device(name: str) -> torch.device:
    name = best_device() if name == "auto" else name
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise ConfigError(f"Unknown device '{name}'. Use cpu, cuda, cuda:N, mps or auto.")
    count = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}[device.type]
    if device.type == "cuda" and device.index is None:
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", current)) if count > 1 else 0)
    if (device.index or 0) >= count:
        raise ConfigError(f"There is no device '{device}' here (torch sees {count} of its kind). Try --device cpu.")
    return device
