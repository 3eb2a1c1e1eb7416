"""Moves a zero-shot teacher's biases until it predicts each class as often as the user knows it to occur."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from logitcache.config.runtime import RuntimeConfig
from logitcache.data.listing import Root
from logitcache.data.samples import Samples
from logitcache.errors import ConfigError
from logitcache.models.model import Model
from logitcache.models.output_kinds import OutputKind
from logitcache.models.teachers.zero_shot import ZeroShot
from logitcache.runtime.devices import Compute
from logitcache.scoring.forward import outputs_on

FEWEST_PER_CLASS = 3  # images; with fewer, the shares of a sample say nothing about the model
ROUNDS, SETTLED = 2000, 1e-4


def wanted(model: Model) -> list[float] | None:
    return model.module.prompts.shares if isinstance(model.module, ZeroShot) else None


def sample_size(classes: int) -> int:
    return max(512, 20 * classes)


def fit(model: Model, samples: Samples, roots: Sequence[Root], config: RuntimeConfig, compute: Compute) -> None:
    """Does nothing for a model with no shares. The samples are in order of their hashes, so the first are random."""
    if shares := wanted(model):
        refuse_for_tags(model, model.output)
        chosen = samples.take(np.arange(min(len(samples), sample_size(len(shares)))))
        _require_enough(len(chosen), shares)
        fit_to_logits(model, outputs_on(model, chosen, roots, config, compute, "fitting the shares"))


def refuse_for_tags(model: Model, kind: OutputKind) -> None:
    if kind.multi_label and wanted(model):
        raise ConfigError("class_shares divides the images among the classes, which tags do not. Leave it out.")


def fit_to_logits(model: Model, logits: Tensor) -> None:
    shares = wanted(model)
    assert shares and isinstance(model.module, ZeroShot)
    _require_enough(len(logits), shares)
    logits, target = logits.double(), torch.tensor(shares, dtype=torch.float64).log()
    shift = torch.zeros_like(target)
    for _ in range(ROUNDS):
        step = target - (logits + shift).log_softmax(1).logsumexp(0) + np.log(len(logits))
        shift += step
        if step.abs().max() < SETTLED:
            break
    bias = model.module.head.linear.bias.data
    bias += model.module.head.by_row(shift - shift.mean()).to(bias)


def _require_enough(images: int, shares: list[float]) -> None:
    if images < FEWEST_PER_CLASS * len(shares):
        raise ConfigError(
            f"class_shares is fitted to the images that it is given, and {images:,} are too few for "
            f"{len(shares):,} classes. Give at least {FEWEST_PER_CLASS * len(shares):,}, or leave class_shares out."
        )
