"""The settings that the data and the student decide, and how a resumed run keeps them."""

import math
from typing import Any, TypeVar

from logitcache.config.recipe import DataFacts, Recipe
from logitcache.config.training import TrainerConfig
from logitcache.models import students
from logitcache.models.model import BatchNorm, Model

Config = TypeVar("Config", bound=TrainerConfig)

AUTOMATIC = {
    *Recipe.model_fields.keys() - {"modality"},
    *("pretrained", "img_size", "val_fraction", "label_weight", "extra_objectives", "relative_lr", "weight_decay"),
    *("clip_grad", "freeze_bn"),
}
MAX_EPOCHS = 50
RELATIVE_LR, CAREFUL_RELATIVE_LR = 0.01, 0.004  # at a batch of 32
FEW_PICTURES = 1000
FAMILIAR_SIZE = 128  # px. Smaller pictures are so unlike those of its first training that the higher rate wins.


def chosen_keys(config: TrainerConfig, resumed: dict[str, Any] | None) -> list[str]:
    """The keys that the run's first start left to be chosen."""
    return resumed["chosen"] if resumed else sorted(AUTOMATIC - config.model_fields_set)


def as_begun(config: Config, resumed: dict[str, Any] | None) -> Config:
    """With the values that were chosen when the run began, whatever the defaults are now."""
    if not resumed:
        return config
    keys = (set(resumed["chosen"]) & resumed["identity"].keys()) - config.model_fields_set
    keys -= {"val_fraction"} if config.val is not None else set()  # which would hide that the images are others
    begun = TrainerConfig(**{key: resumed["identity"][key] for key in keys})
    return config.model_copy(update={key: getattr(begun, key) for key in keys})


def epochs(data: DataFacts, pretrained: bool) -> int:
    """The views of a run grow with the square root of the data, so less data gets more passes but less time."""
    if data.is_large:
        return 10 if pretrained else MAX_EPOCHS
    return min(MAX_EPOCHS, max(10, round((900 if pretrained else 2200) / math.sqrt(data.size))))


def fine_tuning(config: TrainerConfig, model: Model, images: int, batch_size: int) -> dict[str, Any]:
    """The keys to set for a trained student. One that is given a rate of its own gets none of them."""
    if config.lr or config.lr_base or config.opt.lower() != "adamw" or not students.is_pretrained(model):
        return {}
    layers = list(model.module.modules())
    is_scarce = images < FEW_PICTURES and not model.hears  # what it knows of pictures is worth more than these can add
    attends = any("attention" in type(layer).__name__.lower() for layer in layers)
    has_batch_norm = any(isinstance(layer, BatchNorm) for layer in layers)
    has_little_to_relearn = not has_batch_norm and min(model.size) >= FAMILIAR_SIZE
    rate = CAREFUL_RELATIVE_LR if is_scarce or attends or has_little_to_relearn else RELATIVE_LR
    needs_statistics = config.transforms or config.recalibrate_bn or config.sync_bn
    chosen = {
        # Published weights differ a hundredfold in scale, between networks and within one, so no one rate suits them.
        "relative_lr": round(rate * math.sqrt(min(batch_size, 128) / 32), 5),
        "clip_grad": 1.0,  # Adam remembers a huge early gradient for a thousand steps
        "freeze_bn": is_scarce and not needs_statistics and has_batch_norm,
    }
    return {key: value for key, value in chosen.items() if key not in config.model_fields_set}
