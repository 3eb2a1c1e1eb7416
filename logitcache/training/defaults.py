"""The settings that the data and the student decide, and how a resumed run keeps them."""

import math
from typing import Any, TypeVar

from logitcache.config.recipe import DataFacts, Recipe
from logitcache.config.training import TrainerConfig

Config = TypeVar("Config", bound=TrainerConfig)

AUTOMATIC = {
    *Recipe.model_fields.keys() - {"modality"},
    *("pretrained", "img_size", "val_fraction", "label_weight", "extra_objectives", "relative_lr", "weight_decay"),
    "freeze_bn",
}
MAX_EPOCHS = 50
RELATIVE_LR = 0.01  # at a batch of 32


def chosen_keys(config: TrainerConfig, resumed: dict[str, Any] | None) -> list[str]:
    """The keys that the run's first start left to be chosen."""
    return resumed["chosen"] if resumed else sorted(AUTOMATIC - config.model_fields_set)


def as_begun(config: Config, resumed: dict[str, Any] | None) -> Config:
    """With the values that were chosen when the run began, whatever the defaults are now."""
    if not resumed:
        return config
    keys = (set(resumed["chosen"]) & resumed["identity"].keys()) - config.model_fields_set
    begun = TrainerConfig(**{key: resumed["identity"][key] for key in keys})
    return config.model_copy(update={key: getattr(begun, key) for key in keys})


def epochs(data: DataFacts, pretrained: bool) -> int:
    """The views of a run grow with the square root of the data, so less data gets more passes but less time."""
    if data.is_large:
        return 10 if pretrained else MAX_EPOCHS
    return min(MAX_EPOCHS, max(10, round((900 if pretrained else 2200) / math.sqrt(data.size))))


def relative_lr(config: TrainerConfig, pretrained: bool, batch_size: int) -> float | None:
    """Published weights differ a hundredfold in scale, between networks and within one, so no one rate suits them."""
    if "relative_lr" in config.model_fields_set:
        return config.relative_lr
    if not pretrained or config.lr or config.lr_base or config.opt.lower() != "adamw":
        return None
    return round(RELATIVE_LR * math.sqrt(min(batch_size, 128) / 32), 5)
