"""Renders views on the device, with Triton kernels. The host only plans, and decodes where it must."""

import importlib.util
import os

import torch


def interpreted() -> bool:
    """Whether Triton runs kernels in Python. That is very slow, and meant for tests with no GPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def pays(device: torch.device) -> bool:
    """Whether `render=auto` tries the kernels."""
    return device.type == "cuda"


def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run here, if that is known without trying."""
    if device.type != "cuda" and not (device.type == "cpu" and interpreted()):
        return f"the kernels need a CUDA device, and this is {device.type}"
    if importlib.util.find_spec("triton") is None:
        return "the kernels need Triton, which is not installed (torch for CUDA on Linux brings it)"
    return None
