"""A weights file with all that it holds: tensors under their full names, and the settings beside them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from logitcache.errors import ConfigError
from logitcache.models.checkpoints import unpickling

EXTENSIONS = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
NAMES_IN_A_FOLDER = ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    # Every dictionary in the file, by the keys that lead to it, each followed by a dot: "" or "args." or "ema.module.".
    sections: dict[str, dict[Any, Any]]

    def tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """Yields each tensor's section, its full name and itself."""
        for section, entries in self.sections.items():
            for key, value in entries.items():
                if isinstance(value, Tensor):
                    yield section, f"{section}{key}", value

    def has(self, *keys: str) -> bool:
        """Tells whether the top level has all these keys."""
        return all(key in self.sections.get("", {}) for key in keys)


def read(path: Path) -> Checkpoint:
    if path.is_dir():
        path = next(filter(Path.is_file, (path / name for name in NAMES_IN_A_FOLDER)), path / NAMES_IN_A_FOLDER[0])
    if not path.is_file():
        raise ConfigError(f"There are no weights at {path}.")
    try:
        content = _read_safetensors(path) if path.suffix == ".safetensors" else unpickling.load(path)
    except Exception as error:  # each kind of damage has its own exception
        raise ConfigError(
            f"Cannot read {path} ({type(error).__name__}). It is damaged, or it is a program such as TorchScript, "
            "which is never loaded because it can run code. Save the model's state_dict() instead."
        ) from error
    checkpoint = Checkpoint(path, dict(_sections(content, "", set())))
    if not any(checkpoint.tensors()):
        raise ConfigError(
            f"{path} holds no weights. (Pickled objects are read as plain data, so that they cannot run code.) "
            "Save the model's state_dict()."
        )
    return checkpoint


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as file:
        return {"__metadata__": file.metadata() or {}, **safetensors.torch.load_file(path)}


def _sections(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, dict[Any, Any]]]:
    if not isinstance(value, dict | list) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, dict):
        yield name, value
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(each, dict | list):
            yield from _sections(each, f"{name}{key}.", seen)
