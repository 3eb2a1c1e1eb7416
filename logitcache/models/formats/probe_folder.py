"""The folder of a probe on a transformers backbone: config.json, head.safetensors, and `backbone` as transformers'."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from logitcache.errors import ConfigError
from logitcache.models import hooks
from logitcache.models.checkpoints import weights_file
from logitcache.models.formats import hugging_face
from logitcache.models.heads import CosineHead, HeadedBackbone
from logitcache.models.model import Model

ARCHITECTURE = "logitcache_probe"
BACKBONE, HEAD = "backbone", "head.safetensors"


def write(model: Model, processor: Any, folder: Path) -> None:
    """config.json is laid out like timm's."""
    assert isinstance(model.module, HeadedBackbone) and model.classes
    wrapper = next(each for each in model.module.modules() if isinstance(each, hugging_face.Network))
    wrapper.network.to("cpu")
    for tensor in wrapper.parameters():  # safetensors takes no channels-last memory
        tensor.data = tensor.data.contiguous()
    wrapper.network.save_pretrained(folder / BACKBONE)
    processor.save_pretrained(folder / BACKBONE)
    (folder / HEAD).write_bytes(safetensors.torch.save(model.module.head.cpu().state_dict()))
    inputs = {key: getattr(model, key) for key in ("mean", "std", "interpolation", "crop_pct", "crop_mode")}
    config = {
        "architecture": ARCHITECTURE,
        "num_classes": len(model.classes),
        "label_names": model.classes,
        "pretrained_cfg": {"input_size": [len(model.mean), *model.size], **inputs},
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def read(folder: Path, name: str) -> nn.Module:
    state = weights_file.read(folder / HEAD).sections[""]
    if not {"linear.weight", "linear.bias"} <= state.keys():
        raise ConfigError(f"{folder / HEAD} holds no head. Run `logitcache train -c probe` again.")
    head = CosineHead(state["linear.weight"], state["linear.bias"], state.get("projection.weight"))
    backbone = hooks.features_alone(hugging_face.load(str(folder / BACKBONE), None, name))
    return HeadedBackbone(backbone.module, head).eval()
