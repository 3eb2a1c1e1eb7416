"""What an exported file states about its model, and such a file as a model again."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from logitcache import files
from logitcache.config.fields import parse_size
from logitcache.errors import ConfigError
from logitcache.models import sigmoids
from logitcache.models.classes import catch_all
from logitcache.models.classes.matching import Outputs
from logitcache.models.formats import runtimes, timm_models
from logitcache.models.model import Model
from logitcache.models.output_kinds import FEATURES, REGRESSION, SIGMOIDS, SOFTMAX, TRAINED_SOFTMAX

REQUIRED = ("classes", "size", "interpolation", "crop_pct", "crop_mode", "aliases")  # version 0.1.0 wrote only these
_TRAITS = {"regression": REGRESSION, "multi_label": SIGMOIDS, "single_label": TRAINED_SOFTMAX}


def metadata_of(model: Model, outputs: Outputs) -> dict[str, Any]:
    """Returns what `as_model` reads, as values that JSON can hold."""
    traits = {"unnamed": outputs.names is None and not model.headless, "multi_label": model.output.multi_label}
    traits |= {"regression": model.output == REGRESSION, "single_label": sigmoids.learnt_a_softmax(model)}
    return {
        "classes": outputs.named(),
        "size": model.size,
        "interpolation": model.interpolation,
        "crop_pct": model.crop_pct,
        "crop_mode": model.crop_mode,
        "aliases": model.notes.get("aliases", {}),
        "pixel_range": model.notes.get("pixel_range"),
        "thresholds": model.notes.get("thresholds"),
        "other": model.notes.get("other"),
        "traits": [trait for trait, holds in traits.items() if holds],
        "val_fraction": model.notes.get("val_fraction"),
        "learnt": {key: value for key, value in model.notes.get("learnt", {}).items() if key in ("hashes", "bound")},
    } | ({"clip": model.clip.model_dump() | {"whole": True}} if model.clip else {})


class Network(nn.Module):
    """An exported file as a module. It takes pixels from 0 to 255, or waveforms."""

    def __init__(self, data: bytes, runtime: runtimes.Runtime) -> None:
        super().__init__()
        self.data = data
        self.runtime = runtime
        self.register_buffer("checksum", torch.tensor(list(files.checksum(data).encode())))  # stands for its weights

    def forward(self, pixels: Tensor) -> Tensor:
        inputs = pixels if pixels.ndim == 2 else pixels.round().to(torch.uint8)
        return torch.from_numpy(self.runtime(inputs.cpu().contiguous().numpy())).to(pixels.device)


def runtime_of(file: Model) -> runtimes.Runtime:
    assert isinstance(file.module, Network)
    return file.module.runtime


def bytes_of(file: Model) -> bytes:
    assert isinstance(file.module, Network)
    return file.module.data


def is_exported(path: Path) -> bool:
    return path.suffix.lower() in runtimes.BY_SUFFIX


def read(path: Path) -> Model:
    return as_model(Network(*runtimes.read(path, torch.get_num_threads())), str(path))


def as_model(network: Network, name: str) -> Model:
    said = network.runtime.metadata
    if not set(REQUIRED) <= set(said):
        raise ConfigError(f"{name} does not state its classes and resizing. Make it with `logitcache export`.")
    traits = said.get("traits", [])
    stated = next((kind for trait, kind in _TRAITS.items() if trait in traits), SOFTMAX)
    model = Model(
        network,
        name,
        parse_size(said["size"]),
        mean=(0.0,) * 3,
        std=(1 / 255,) * 3,
        classes=None if "unnamed" in traits else said["classes"],
        interpolation=said["interpolation"],
        crop_pct=said["crop_pct"],
        crop_mode=said["crop_mode"],
        notes={
            "aliases": said["aliases"],
            "pixel_range": said.get("pixel_range"),
            "thresholds": said.get("thresholds"),
            "learnt": said.get("learnt", {}),
        },
        output=stated if said["classes"] else FEATURES,
        clip=timm_models.clip_in(said, name),
    )
    return catch_all.marked(model, said["classes"], said.get("other"))
