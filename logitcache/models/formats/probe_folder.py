"""The folder of a probe on a transformers backbone: config.json and head.safetensors.

A published backbone is named in config.json, with its revision and checksum. Any other is copied into `backbone`.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from logitcache.errors import ConfigError
from logitcache.models import hooks, weights
from logitcache.models.checkpoints import weights_file
from logitcache.models.formats import hugging_face
from logitcache.models.heads import CosineHead, HeadedBackbone
from logitcache.models.model import Model

ARCHITECTURE = "logitcache_probe"
BACKBONE, HEAD = "backbone", "head.safetensors"
KNOWN = "known"  # what `save --from` needs in place of the backbone: checksums, and the built-in picture's embedding


def write(model: Model, folder: Path) -> None:
    """config.json is laid out like timm's."""
    assert isinstance(model.module, HeadedBackbone) and model.classes
    wrapper = next(each for each in model.module.modules() if isinstance(each, hugging_face.Network))
    folder.mkdir(parents=True)
    published: dict[str, Any] = {}
    if model.name.startswith("hf-hub:"):
        name = f"hf-hub:{hugging_face.source_of(model.name)[0]}@{hugging_face.commit_of(model.name)}"
        published[BACKBONE] = {"model": name, "weights": weights.fingerprint(wrapper)}
        published[KNOWN] = {
            "weights": weights.fingerprint(model.module),
            "head": weights.fingerprint(model.module.head),
            "embedding": replace(model, module=model.module.backbone).try_on(model.example())[0].tolist(),
        }
    else:
        wrapper.network.to("cpu")
        for tensor in wrapper.parameters():  # safetensors takes no channels-last memory
            tensor.data = tensor.data.contiguous()
        wrapper.network.save_pretrained(folder / BACKBONE)
        hugging_face.from_pretrained("AutoImageProcessor", model).save_pretrained(folder / BACKBONE)
    (folder / HEAD).write_bytes(safetensors.torch.save(model.module.head.cpu().state_dict()))
    inputs = {key: getattr(model, key) for key in ("mean", "std", "interpolation", "crop_pct", "crop_mode")}
    config = {
        "architecture": ARCHITECTURE,
        "num_classes": len(model.classes),
        "label_names": model.classes,
        "pretrained_cfg": {"input_size": [len(model.mean), *model.size], **inputs},
        **published,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def backbone_of(folder: Path) -> tuple[str, str | None]:
    """Its MODEL, and the checksum of its weights if it is a published one."""
    stated = json.loads((folder / "config.json").read_bytes()).get(BACKBONE)
    return (stated["model"], stated["weights"]) if stated else (str(folder / BACKBONE), None)


def read_head(folder: Path, classes: int) -> CosineHead:
    state = weights_file.read(folder / HEAD).sections[""]
    if not {"linear.weight", "linear.bias"} <= state.keys():
        raise ConfigError(f"{folder / HEAD} holds no head. Run `logitcache train -c probe` again.")
    return CosineHead(state["linear.weight"], state["linear.bias"], state.get("projection.weight"), classes)


def read(folder: Path, name: str, classes: int) -> nn.Module:
    head = read_head(folder, classes)
    spec, checksum = backbone_of(folder)
    backbone = hugging_face.load(*hugging_face.source_of(spec), spec if checksum else name)
    if checksum and weights.fingerprint(backbone.module) != checksum:
        raise ConfigError(f"{spec} has other weights than {name} was fitted on. Download it again, or fit a new probe.")
    return HeadedBackbone(hooks.features_alone(backbone).module, head).eval()
