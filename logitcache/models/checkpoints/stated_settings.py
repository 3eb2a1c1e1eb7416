"""What a checkpoint states beside its weights: the architecture, the preprocessing and the class names."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from logitcache import console
from logitcache.config.fields import MAX_VIEW_SIDE
from logitcache.errors import some
from logitcache.late import timm
from logitcache.models.checkpoints import unpickling
from logitcache.models.checkpoints.weights_file import Checkpoint

# "mean", "IMG_MEAN" or a buffer "normalize.mean", but neither "running_mean" nor "loss_mean".
_MEAN = re.compile(
    r"(.*\.)?_?((img|image|imagenet|pixel|rgb|input|data|dataset|channel|norm[a-z]*)_)?(means?|mu)", re.I
)
_SPREAD = re.compile(r"(.*[._])?(stds?|sds|sigma)", re.I)
_SETTINGS = re.compile(r"arg|cfg|conf|param|opt\b|setting|norm|preproc|transform|im(g|age)|pixel|input|data", re.I)
_SCORES = re.compile(r"metric|score|loss|acc(\b|_|ur)|history|result|optimi[sz]er", re.I)
_CLASS_KEYS = {"classes", "class_names", "classnames", "label_names", "labels", "names", "categories", "vocab"}
_CLASS_KEYS |= {"class_to_idx", "class2idx", "label_to_idx", "label2id", "idx_to_class", "idx2class", "id2label"}


class Normalization(NamedTuple):
    mean: tuple[float, ...]  # for pixels from 0 to 1, in the order of the model's input channels
    std: tuple[float, ...]
    bgr: bool = False


def normalizations(checkpoint: Checkpoint, channels: int, loaded: set[str]) -> dict[Normalization, str]:
    """Returns each distinct mean and std in the file, with where it is stated.

    `loaded` names the model's own tensors: a mean among those is applied by the model itself.
    """
    found: dict[Normalization, str] = {}
    for section, entries in checkpoint.sections.items():
        for key in entries:
            name = f"{section}{key}"
            if not _MEAN.fullmatch(str(key)) or name in loaded or _SCORES.search(name):
                continue
            stem = re.sub("(means?|mu)$", "", key, flags=re.I)
            spreads = [stem + word for word in ("std", "stds", "STD", "STDS", "sds", "sigma") if stem + word in entries]
            mean, std = _numbers(entries[key]), _numbers(entries[spreads[0]] if spreads else None)
            if len(mean) == 1 and (key.lower().endswith("mu") or (section and not _SETTINGS.search(name))):
                continue  # a lone number outside the settings may be the mean of anything
            if normalization := _normalization(mean, std, channels):
                found.setdefault(normalization, name)
    for normalization in _from_openmmlab_config(checkpoint, channels):
        found.setdefault(normalization, "meta")
    return found


def is_normalization(name: str) -> bool:
    return bool(_MEAN.fullmatch(name) or _SPREAD.fullmatch(name))


def _parsed(value: Any) -> Any:
    """Returns the value, decoded if it is JSON text, as all metadata in a safetensors file is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def _numbers(value: Any) -> list[float]:
    value = _parsed(value)
    if isinstance(value, Tensor):
        value = value.flatten()[:4].tolist()
    values = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, int | float) for each in values):
        return []
    return [float(each) for each in values]


def _normalization(mean: list[float], std: list[float], channels: int) -> Normalization | None:
    if not {len(mean), len(std)} <= {1, channels} or not min(std) > 0:
        return None
    scale = 255 if max(mean) > 1 or min(std) > 2 else 1
    # Seven digits make a float32 buffer agree with the setting that it was made from.
    mean, std = ([float(f"{x / scale:.7g}") for x in np.broadcast_to(values, channels)] for values in (mean, std))
    return Normalization(tuple(mean), tuple(std))


def _from_openmmlab_config(checkpoint: Checkpoint, channels: int) -> Iterator[Normalization]:
    """mmpretrain and mmcls store their config as Python text. It is parsed here, not run."""
    meta = checkpoint.sections.get("meta.", {})
    text = meta.get("cfg") or meta.get("config")
    try:
        nodes = list(ast.walk(ast.parse(text))) if isinstance(text, str) else []
    except (SyntaxError, ValueError):
        return
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        settings = {}
        for keyword in call.keywords:
            if keyword.arg in ("mean", "std", "to_rgb", "bgr_to_rgb"):
                with contextlib.suppress(ValueError):
                    settings[keyword.arg] = ast.literal_eval(keyword.value)
        if found := _normalization(_numbers(settings.get("mean")), _numbers(settings.get("std")), channels):
            # Their loader of image files gives BGR, while data sets such as CIFAR give RGB.
            swapped = bool(settings.get("to_rgb") or settings.get("bgr_to_rgb"))
            yield found._replace(bgr=channels == 3 and ("LoadImageFromFile" in str(text)) != swapped)


def class_names(checkpoint: Checkpoint, count: int) -> list[str] | None:
    """Returns the names of a model's `count` outputs, if the file states them in one way only."""
    found: dict[tuple[str, ...], str] = {}
    for section, entries in checkpoint.sections.items():
        for key, value in entries.items():
            if str(key).lower() in _CLASS_KEYS and len(names := _names(_parsed(value))) == count > 0:
                found.setdefault(names, f"{section}{key}")
    if len(found) > 1:
        console.warn(f"{checkpoint.path} states different class names in {some(list(found.values()))}. Using none.")
    return list(next(iter(found))) if len(found) == 1 else None


def _names(value: Any) -> tuple[str, ...]:
    """Takes a list of names, or a mapping between names and output numbers in either direction."""
    if isinstance(value, dict):
        if all(isinstance(number, int) for number in value.values()):
            value = {number: name for name, number in value.items()}
        by_number = {str(number): name for number, name in value.items()}
        value = [by_number.get(str(number)) for number in range(len(by_number))]
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return tuple(value)
    return ()


def architectures(checkpoint: Checkpoint) -> list[str]:
    """Returns the timm models that the file's settings name."""
    keys = ("model", "model_name", "arch", "architecture", "backbone")
    values = [entries.get(key) for entries in checkpoint.sections.values() for key in keys]
    return list(dict.fromkeys(value for value in values if isinstance(value, str) and timm.is_model(value)))


def resizing(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns how the training scripts of timm and torchvision were told to resize images for validation."""
    settings = checkpoint.sections.get("args.", {})
    found = {}
    if settings.get("interpolation") in ("nearest", "bilinear", "bicubic"):
        found["interpolation"] = settings["interpolation"]
    share = _numbers(settings.get("crop_pct"))
    sides = _numbers([settings.get("val_crop_size"), settings.get("val_resize_size")])
    if sides and min(sides) > 0:
        share = [sides[0] / sides[1]]
    if share and share[0] > 0:
        found["crop_pct"] = share[0]
    return found


def ends_in_sigmoid(checkpoint: Checkpoint, sources: set[str]) -> bool:
    """Tells whether the pickled module with the tensors `sources` has a sigmoid after the last of them."""
    for section, entries in checkpoint.sections.items():
        own = [n for n, key in enumerate(entries) if f"{section}{key}" in sources]
        if own and unpickling.SIGMOID in list(entries.values())[own[-1] :]:
            return True
    return False


def input_sizes(checkpoint: Checkpoint) -> list[tuple[int, int]]:
    """Returns each height and width that the file states for the images that the model was validated on."""
    for keys in (["val_crop_size"], ["img_size", "image_size", "input_size", "imgsz", "image_shape", "input_shape"]):
        stated = (_numbers(entries.get(key)) for entries in checkpoint.sections.values() for key in keys)
        sides = ([int(side) for side in numbers if 4 < side <= MAX_VIEW_SIDE] for numbers in stated)  # and no channels
        if sizes := {(each[0], each[-1]) for each in sides if 0 < len(each) <= 2}:
            return sorted(sizes)
    return []
