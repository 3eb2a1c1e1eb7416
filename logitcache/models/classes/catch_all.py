"""The class for what is none of the others, and how readily a model gives it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from logitcache.data.class_names import canonical
from logitcache.errors import ConfigError, some
from logitcache.models.model import Model


def appended(classes: Sequence[str], other: str | None) -> list[str]:
    return [*(name for name in classes if canonical(name) != canonical(other)), other] if other else list(classes)


def marked(model: Model, classes: Sequence[str], other: str | None) -> Model:
    """With this one of its classes as its catch-all."""
    if not other:
        return model
    if other not in classes:
        raise ConfigError(
            f"{model.name} has no class '{other}' among {some(list(classes)) or 'its outputs'}. --other adds one to "
            "--class-names, or to a probe: `logitcache train -c probe --other NAME`."
        )
    return replace(model, notes=model.notes | {"other": other})


def threshold(logits: Tensor, expected: Tensor, other: int, loss: float) -> float:
    """What to add to the catch-all's logit, so that it takes `loss` percent of new images from their right class.

    The logits are those of held-out images. Too few to show such a share move it only part of the way up.
    """
    best, given = logits.index_fill(1, torch.tensor([other], device=logits.device), -torch.inf).max(1)
    margins = (best - logits[:, other])[given == expected].sort().values
    if not len(margins):
        return 0.0
    count = loss / 100 * (len(margins) + 1)
    margin = float(margins[max(int(count), 1) - 1])
    return min(margin, margin * min(count, 1))
