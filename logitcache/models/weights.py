"""Loads weights into a network whole or not at all, and fingerprints them."""

import torch
import xxhash
from torch import Tensor, nn

from logitcache.errors import ConfigError, some

State = dict[str, Tensor]


def is_counter(key: str) -> bool:
    """Tells whether this is BatchNorm's count of batches, which does not affect a network's outputs."""
    return key.endswith("num_batches_tracked")


def load_strictly(module: nn.Module, state: State, origin: str) -> None:
    own = module.state_dict()
    faults = {
        "missing": [key for key in own if key not in state and not is_counter(key)],
        "unexpected": [key for key in state if key not in own],
        "of another shape": [key for key in own if key in state and own[key].shape != state[key].shape],
    }
    if any(faults.values()):
        listed = "; ".join(f"{what}: {some(keys, 3)}" for what, keys in faults.items() if keys)
        raise ConfigError(
            f"The weights in {origin} do not fit the architecture, so part of it would stay random ({listed}). "
            "Name the architecture they were trained with, and give its arguments in teacher_kwargs or model_kwargs. "
            "For a network of your own or of torchvision, write py:module:factory@FILE."
        )
    module.load_state_dict(own | state)


def fingerprint(module: nn.Module) -> str:
    """Returns a hash that is the same for the same values, whatever the file, device or memory layout."""
    return fingerprint_of(module.state_dict())


def fingerprint_of(state: State) -> str:
    digest = xxhash.xxh3_64()
    for name, tensor in state.items():
        if isinstance(tensor, Tensor) and not is_counter(name):
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            values = tensor.detach().cpu().to(torch.float32 if tensor.is_floating_point() else torch.int64)
            digest.update(values.contiguous().reshape(-1).numpy().data)
    return digest.hexdigest()
