"""Settles a run's batches: how many, how large, at which sizes and in which order."""

from dataclasses import replace
from typing import Any

import torch

from logitcache import console
from logitcache.config.recipe import LARGE_DATA, SMALL_IMAGE_SIDE
from logitcache.config.training import SamplerConfig, StepConfig
from logitcache.errors import ConfigError
from logitcache.models import students
from logitcache.models.model import BatchNorm, Model
from logitcache.replay import order
from logitcache.replay.plan import ViewSpec
from logitcache.replay.train_data import TrainData
from logitcache.runtime.ranks import World
from logitcache.training.batches.sampler import BatchSampler
from logitcache.training.output.run_folder import RunFolder


def sampler_for(
    data: TrainData,
    model: Model,
    default_epochs: int,
    other_specs: tuple[ViewSpec, ...],
    twins: bool,
    config: SamplerConfig,
    step_config: StepConfig,
    folder: RunFolder,
    device: torch.device,
    world: World,
) -> BatchSampler:
    """A resumed run keeps its plan, whatever has become of the defaults or the device since."""
    if model.hears:
        _require_audible(model, data, config.start_size)
    resumed: dict[str, Any] = folder.resumed or {}
    epochs = config.epochs or resumed.get("epochs", default_epochs)
    if data.loader.store is None:
        data = replace(data, epochs=range(epochs))
    elif resumed and epochs == resumed["epochs"] and set(resumed["view_epochs"]) <= set(data.epochs):
        data = replace(data, epochs=resumed["view_epochs"])
    parts = world.size * step_config.grad_accum_steps
    batch_size = config.batch_size or resumed.get("batch_size") or _batch_size(data.count, model, device, parts)
    if batch_size < parts:
        raise ConfigError(
            f"A batch of {batch_size} cannot be split over {world.size} rank(s) and "
            f"{step_config.grad_accum_steps} part(s)."
        )
    per_decode = _views_per_decode(data, config.views_per_decode, folder)
    per_decode, window = world.broadcast((per_decode, resumed.get("window_steps", order.WINDOW_STEPS * per_decode)))
    sampler = BatchSampler(
        data,
        config.seed,
        epochs,
        batch_size,
        per_decode,
        window,
        model.size,
        config.start_size,
        other_specs,
        twins,
        model.clip,
    )
    for size in sampler.sizes():
        data.loader.spec(size, model.clip)
        _try_training(replace(model, size=size), min(batch_size // parts, 2), step_config.freeze_bn)
    return sampler


def _require_audible(model: Model, data: TrainData, start_size: int | None) -> None:
    if start_size:
        raise ConfigError("start_size is for pictures that are rendered, and this model hears. Leave it out.")
    rate, decoded = model.spec.rate, data.loader.recipe.decode_rate or 0
    if rate > decoded:
        raise ConfigError(
            f"The views hold sound of {decoded:,} Hz, so a model of {rate:,} Hz would be scored on higher tones than "
            f"it has ever heard. Set sample_rate={decoded}, or make the views with decode_rate={rate}."
        )


def _batch_size(images: int, model: Model, device: torch.device, parts: int) -> int:
    usual = 64 if max(model.size) <= 2 * SMALL_IMAGE_SIDE else 32
    if device.type == "cuda":
        usual = 256
    fewest_steps = 16  # in an epoch; little data gets small batches
    if images < LARGE_DATA and students.is_pretrained(model):
        usual, fewest_steps = 32, 4
    usual = max(usual // model.frames, 8)
    return max(min(usual, 1 << max((images // fewest_steps).bit_length() - 1, 3)), 2 * parts)


def _views_per_decode(data: TrainData, asked: int | None, folder: RunFolder) -> int:
    """It is part of the order. Changing it in the middle of a run would show some views twice and others never."""
    wanted = data.loader.views_per_decode(asked or 1)  # more than 1 costs some accuracy
    if not folder.resumed:
        return wanted
    # Checkpoints of release 0.1 do not hold it.
    own = folder.resumed.get("views_per_decode") or folder.last_settings().get("views_per_decode") or wanted
    if asked and asked != own:
        console.warn(f"The run keeps views_per_decode={own}, which fixes its order. {asked} needs another --output.")
    return own


def _try_training(model: Model, count: int, frozen: bool) -> None:
    """Fails now, with the reason, if the model cannot take this size or so small a batch."""
    spatial: list[int] = []
    layers = [layer for layer in model.module.modules() if isinstance(layer, BatchNorm)]
    handles = [layer.register_forward_pre_hook(lambda _, x: spatial.append(x[0][0, 0].numel())) for layer in layers]
    try:
        model.output_count()
    finally:
        for handle in handles:
            handle.remove()
    if not frozen and count * min(spatial, default=2) < 2:
        raise ConfigError(
            f"{model.name}'s BatchNorm cannot train on one view at a time. Raise -b, or set freeze_bn=true."
        )
