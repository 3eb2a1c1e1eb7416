"""Writes a trained model as a folder in timm's format. Plain timm loads it, unless it is pruned."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from timm.models._hub import save_config_for_hf
from torch import Tensor

from logitcache.models.formats import card
from logitcache.models.model import Model
from logitcache.models.narrowing import pruned
from logitcache.models.notes import ModelNotes
from logitcache.outputs import RunFiles


def write(model: Model, state: dict[str, Tensor], folder: Path, notes: ModelNotes, run: RunFiles) -> None:
    assert model.classes is not None
    module: Any = copy.deepcopy(model.module).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    module.load_state_dict(state)
    own = getattr(module, "pretrained_cfg", {}) if model.architecture else {}
    module.pretrained_cfg = {
        **{key: own[key] for key in ("first_conv", "classifier", "fixed_input_size") if key in own},
        "architecture": model.architecture or type(module).__name__,
        "num_classes": len(model.classes),
        "input_size": (len(model.mean), *model.size),
        "mean": model.mean,
        "std": model.std,
        "interpolation": model.interpolation,
        "crop_pct": model.crop_pct,
        "crop_mode": model.crop_mode,
    }
    module.num_classes, module.num_features = len(model.classes), getattr(module, "num_features", 0)
    arguments = {key: value for key, value in model.arguments.items() if key not in ("drop_path_rate", pruned.KEY)}
    with tempfile.TemporaryDirectory(prefix="logitcache-") as scratch:
        config = {"label_names": model.classes, **pruned.stated(model.arguments)}
        if model.clip:
            config["clip"] = model.clip.model_dump()
        save_config_for_hf(module, Path(scratch, "config.json"), config, model_args=arguments)
        run.write(folder / "config.json", Path(scratch, "config.json").read_bytes())
    run.write(folder / "model.safetensors", safetensors.torch.save(module.state_dict()))
    if model.output.multi_label:
        notes = notes | {"task": model.output.task, "thresholds": (notes["scores"] or {}).get("thresholds")}
    card.write_with_notes(model, notes, folder, run)
