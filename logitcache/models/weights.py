"""Weight files: read without running their code, and loaded whole or not at all."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor, nn

from logitcache import console
from logitcache.errors import ConfigError, some

EXTENSIONS = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
_WRAPPERS = (
    "exported",
    "state_dict_ema",
    "model_ema",
    "ema_state_dict",
    "ema",
    "state_dict",
    "model_state_dict",
    "model",
    "module",
)
_PREFIXES = ("module.", "_orig_mod.", "model.", "ema_model.")


def read(path: Path) -> dict[str, Tensor]:
    if path.is_dir():
        found = (path / name for name in ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth"))
        path = next(filter(Path.is_file, found), path / "model.safetensors")
    if not path.is_file():
        raise ConfigError(f"There are no weights at {path}.")
    content: Any
    try:
        if path.suffix == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):  # timm's checkpoints hold their arguments
                content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # each kind of damage has its own exception
        raise ConfigError(
            f"Cannot read {path} as plain tensors ({type(error).__name__}). It is damaged, or holds pickled objects, "
            "which are never loaded because they can run code. Save the model's state_dict() as safetensors."
        ) from error
    while isinstance(content, Mapping):
        wrapper = next((key for key in _WRAPPERS if isinstance(content.get(key), Mapping) and content[key]), None)
        if wrapper is None:
            break
        if "ema" in wrapper:
            console.say(f"Using the moving average ('{wrapper}') in {path}.")
        content = content[wrapper]
    tensors = content.items() if isinstance(content, Mapping) else ()
    if not (state := {str(k): v for k, v in tensors if isinstance(v, Tensor) and k != "n_averaged"}):
        raise ConfigError(f"{path} holds no state_dict.")
    return state


def unwrapped(state: dict[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """Without the prefixes that DataParallel, torch.compile and trainers add to every key."""
    expected = module.state_dict().keys()
    while not expected & state.keys():
        prefix = next((p for p in _PREFIXES if all(key.startswith(p) for key in state)), None)
        if prefix is None:
            break
        state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state


def load_strictly(module: nn.Module, state: dict[str, Tensor], origin: str) -> None:
    own, state = module.state_dict(), unwrapped(state, module)
    faults = {
        "missing": [key for key in own if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in own],
        "of another shape": [key for key in own if key in state and own[key].shape != state[key].shape],
    }
    if any(faults.values()):
        listed = "; ".join(f"{what}: {some(keys, 3)}" for what, keys in faults.items() if keys)
        raise ConfigError(
            f"The weights in {origin} do not fit the architecture, so part of it would stay random ({listed}). "
            "Name the architecture they were trained with, and its arguments."
        )
    module.load_state_dict(own | state)


def fingerprint(module: nn.Module) -> str:
    """The same for the same values, whatever the file, device or memory layout."""
    state = xxhash.xxh3_64()
    for name, tensor in module.state_dict().items():
        if isinstance(tensor, Tensor) and not name.endswith("num_batches_tracked"):
            state.update(f"{name}{tuple(tensor.shape)}".encode())
            values = tensor.detach().cpu().to(torch.float32 if tensor.is_floating_point() else torch.int64)
            state.update(values.contiguous().reshape(-1).numpy().data)
    return state.hexdigest()
