"""Sets a model up for the data's modality: to hear a clip, or to see frames of it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from logitcache import console
from logitcache.config.clips import DEFAULT_FRAMES, DEFAULT_RATE, DEFAULT_SECONDS, ClipInput
from logitcache.config.data import DataConfig
from logitcache.config.recipe import DataFacts, Recipe
from logitcache.config.training import TrainerConfig
from logitcache.data.samples import Samples, milliseconds
from logitcache.data.source import modality_of
from logitcache.errors import ConfigError
from logitcache.models import fronts, resizing
from logitcache.models.formats import hugging_face_clips
from logitcache.models.model import Model
from logitcache.remote.url import is_location

_Config = TypeVar("_Config", bound=DataConfig)
LEAST_COVERED = 0.25  # of long files, by all the views of a cache or a run


def require_images(modality: str, **keys: object) -> None:
    """Refuses keys for clips that were given with images."""
    for key, value in keys.items():
        if value and modality == "image":
            raise ConfigError(f"{key} is for clips, and the data is images. Add -c audio or -c video, or leave it out.")


def seconds_for(models: Sequence[Model], modality: str, asked: float | None) -> float | None:
    """The length of the clips that all these models get. None for images."""
    if modality == "image":
        return asked
    own = (model.clip.seconds for model in models if model.clip and not model.any_length)
    return asked or next(own, DEFAULT_SECONDS[modality])


def fitted_seconds(modality: str, data: DataFacts) -> float:
    """A clip's length by default: long enough for nearly every file, but no longer than the usual clip."""
    return min(DEFAULT_SECONDS[modality], math.ceil(max(data.seconds, 0.5) * 4) / 4)


def trained_for(model: Model, modality: str, seconds: float | None, frames: int | None) -> Model:
    """A trained model for this data. A model of images sees a video's frames one by one."""
    clip = model.clip
    if modality == "image":
        require_images(modality, clip_seconds=seconds, frames=frames)
        if clip:
            raise ConfigError(f"{model.name} takes clips, not images. Add -c {'video' if clip.frames else 'audio'}.")
        return model
    seconds = seconds_for([model], modality, seconds)
    assert seconds
    if clip and clip.sample_rate:
        if frames:
            raise ConfigError(f"{model.name} takes sound, and so no frames. Leave that key out.")
        if clip.whole and not model.any_length and seconds != clip.seconds:
            raise ConfigError(f"{model.name} takes clips of {clip.seconds:g} s only. Leave clip_seconds out.")
        return _hearing_for(model, seconds)
    if modality == "audio":
        raise ConfigError(
            f"{model.name} takes pictures, not sound. Give an audio classifier of transformers, or a model from "
            "`logitcache train -c audio`."
        )
    whole = bool(clip and clip.whole)
    if clip and whole and frames not in (None, clip.frames):
        raise ConfigError(f"{model.name} takes {clip.frames} frames, not {frames}. Leave the key frames out.")
    frames = frames or (clip and clip.frames) or DEFAULT_FRAMES
    any_length = model.any_length or clip is None
    return replace(model, clip=ClipInput(seconds=seconds, frames=frames, whole=whole), any_length=any_length)


def _hearing_for(model: Model, seconds: float) -> Model:
    """A log-mel picture gets wider with the clip, so that its steps stay as long as they were in training."""
    assert model.clip
    width = max(1, round(model.size[1] * seconds / model.clip.seconds))
    model = replace(model, clip=model.clip.model_copy(update={"seconds": seconds}))
    assert model.clip
    if not model.clip.whole:
        return resizing.resized(model, (model.size[0], width))
    for layer in model.module.modules():
        if isinstance(layer, hugging_face_clips.Hearing) and not layer.hears_end_of(model.example()):
            raise ConfigError(f"{model.name} would cut off the end of a clip of {seconds:g} s. Lower clip_seconds.")
    return replace(model, size=fronts.mel_size(seconds))


def resized(model: Model, size: tuple[int, int] | None) -> Model:
    if size and size != model.size and model.clip and model.clip.whole and model.clip.sample_rate:
        raise ConfigError(f"{model.name} takes a waveform, which has no --img-size. Leave it out.")
    return resizing.resized(model, size)


def _student_input(config: TrainerConfig, default: ClipInput | None, data: DataFacts) -> ClipInput | None:
    """`default` settles the keys that were not given."""
    modality, sample_rate, frames = config.modality, config.sample_rate, config.frames
    require_images(modality, hears=config.hears, sample_rate=sample_rate, frames=frames)
    if modality == "image":
        return None
    seconds = config.clip_seconds or (default.seconds if default else fitted_seconds(modality, data))
    if config.hears or modality == "audio":
        if frames:
            raise ConfigError("A model that hears takes no frames. Leave that key out.")
        return ClipInput(seconds=seconds, sample_rate=sample_rate or (default and default.sample_rate) or DEFAULT_RATE)
    if sample_rate:
        raise ConfigError("sample_rate is for a model that hears. Add --set hears=true, or leave it out.")
    return ClipInput(seconds=seconds, frames=frames or (default and default.frames) or DEFAULT_FRAMES)


def as_student(model: Model, config: TrainerConfig, default: ClipInput | None, data: DataFacts) -> Model:
    """The model with the clips that it will be trained on. `default` is how the cache's teacher took them."""
    own = model.clip
    if own and own.whole:
        if config.sample_rate not in (None, own.sample_rate):
            raise ConfigError(f"{model.name} states its own input. Leave sample_rate out.")
        clip = trained_for(model, config.modality, config.clip_seconds, config.frames).clip
    else:
        clip = _student_input(config, own or default, data)
    hears = bool(clip and clip.sample_rate)
    if model.hears and config.modality == "image":
        raise ConfigError(f"{model.name} takes sound, not images. Add -c audio.")
    if (model.hears or (own and own.whole)) and model.hears != (config.hears or config.modality == "audio"):
        raise ConfigError(f"{model.name} takes {'sound' if model.hears else 'frames'}. Set hears={model.hears}.")
    if not hears or (clip and clip.whole):
        return replace(model, clip=clip)
    assert clip
    if model.hears:
        return replace(_hearing_for(model, clip.seconds), clip=clip)
    channels = model.arguments.get("in_chans", 1) if model.architecture else len(model.mean)
    arguments = {**model.arguments, "in_chans": channels} if model.architecture else model.arguments
    mean, std = (fronts.MEL_MEAN,) * channels, (fronts.MEL_STD,) * channels
    return replace(model, clip=clip, mean=mean, std=std, arguments=arguments)


def for_data(model: Model, config: _Config) -> tuple[Model, _Config]:
    """For a command that scores one model: the model for the data, and the settings with the data's modality."""
    (model,), config = all_for_data([model], config)
    return resized(model, getattr(config, "img_size", None)), config


def all_for_data(models: Sequence[Model], config: _Config) -> tuple[list[Model], _Config]:
    modality = config.modality if "modality" in config.model_fields_set else _modality_for(models, config)
    if getattr(config, "data", None) is not None:  # or else a cache says what its files are
        config = config.model_copy(update={"modality": modality})
    seconds, frames, count = (getattr(config, key, None) for key in ("clip_seconds", "frames", "clips"))
    require_images(modality, clips=count)
    models = [trained_for(model, modality, seconds, frames) for model in models]
    return [replace(model, scored_clips=count or model.scored_clips) for model in models], config


def _modality_for(models: Sequence[Model], config: DataConfig) -> str:
    """A single file tells by its name. Models that hear take videos as they take sound files."""
    data, all_hear = getattr(config, "data", None), all(model.hears for model in models)
    if is_location(data) and (own := modality_of(data.name)) and data.is_file():
        return "audio" if all_hear and own == "video" else own
    return "audio" if all_hear else "video" if any(model.clip for model in models) else "image"


def require_coverage(recipe: Recipe, samples: Samples, epochs: int) -> None:
    """For a number of epochs that the user has not chosen. Each shows one clip of each file, however long it is."""
    if not recipe.clip_seconds or samples.facts().is_large:
        return
    seconds = float(milliseconds(samples.rows).mean()) / 1000
    if (share := epochs * recipe.clip_seconds / seconds) < LEAST_COVERED:
        raise ConfigError(
            f"The files last {seconds:,.0f} s on average, and an epoch takes {recipe.clip_seconds:g} s of each, so "
            f"{epochs} epochs would leave {1 - share:.0%} of them unused. Give --epochs: about "
            f"{math.ceil(seconds / recipe.clip_seconds):,} cover them once. Or cut them into shorter files."
        )


def warn_of_padding(recipe: Recipe, data: DataFacts) -> None:
    """Warns if most of what the model would get is padding."""
    if recipe.clip_seconds and max(data.seconds, 0.5) < recipe.clip_seconds / 2:
        console.warn(
            f"Nearly all files last at most {data.seconds:.2g} s, and are padded to {recipe.clip_seconds:g} s. "
            f"To spare that work, set clip_seconds={fitted_seconds(recipe.modality, data):g}."
        )
