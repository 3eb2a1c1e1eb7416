"""The same weights for another input size."""

import copy
from dataclasses import replace
from typing import Any

from logitcache.models.model import Model


def resized(model: Model, size: tuple[int, int] | None, *, in_place: bool = False) -> Model:
    """Resamples position embeddings, where there are any, in a copy of the module. A Swin keeps its windows."""
    if size is None or size == model.size:
        return model
    original: Any = model.module
    model = replace(model, size=size, whole_image=None)
    if not getattr(original, "pretrained_cfg", {}).get("fixed_input_size") or not hasattr(original, "set_input_size"):
        return model
    module = original if in_place else copy.deepcopy(original)
    windows = _swin_windows(module)
    options = {"window_size": windows} if windows else {}
    module.set_input_size(img_size=size, **options)
    return replace(model, module=module, arguments={**model.arguments, "img_size": list(size), **options})


def _swin_windows(module: Any) -> list[list[int]]:
    """Returns the window of each stage of a Swin, and nothing for another network."""
    if not any(kind.__name__.startswith("SwinTransformer") for kind in type(module).__mro__):
        return []
    stages = module.layers if hasattr(module, "layers") else module.stages
    return [list(stage.blocks[0].window_size) for stage in stages]
