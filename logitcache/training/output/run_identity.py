"""What must stay the same while a run is resumed, so that no command ever gets another one's result."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from logitcache import console
from logitcache.errors import ConfigError
from logitcache.models import weights
from logitcache.models.model import Model
from logitcache.training.methods.parts import reshaping
from logitcache.training.methods.parts.contract import Transform

_WAY_OUT = "Give the same ones to resume it, or another --output for a new run."


def of_student(model: Model, spec: Any) -> dict[str, Any]:
    """`model` is as built from `spec`. A module of the user's own may start from new random weights each time."""
    from_file = isinstance(spec, str) and "@" in spec
    identity: dict[str, Any] = {"architecture": model.architecture or type(model.module).__name__}
    identity["starting weights"] = weights.fingerprint(model.module) if model.trained and model.architecture else None
    if not model.architecture:
        identity["weights file"] = weights.fingerprint(model.module) if from_file else None
        identity["preprocessing"] = [list(model.mean), list(model.std)]
    return identity


def require_same(folder: Path, saved: dict[str, Any], now: dict[str, Any]) -> None:
    """Keys that an earlier release did not note are taken on trust."""
    saved = {"command": "distill" if "cache id" in saved else "train", **saved}
    if changes := [
        f"\n  {key}: was {saved[key]}, now {value}" for key, value in now.items() if saved.get(key, value) != value
    ]:
        raise ConfigError(f"{folder} holds a run with other settings or data:{''.join(changes)}\n{_WAY_OUT}")


def response(model: Model) -> Tensor | None:
    """A module of the user's own has no name that fixes its code. Its outputs for a built-in picture stand for that."""
    return None if model.architecture else model.try_on(model.example())


def require_same_module(
    folder: Path, model: Model, given: str | None, checkpoint: dict[str, Any], transforms: Sequence[Transform]
) -> None:
    """Tries the checkpoint's weights in a copy, so that a module which is refused stays as it is.

    `given` is the fingerprint of the module as the user gave it.
    """
    if model.architecture:
        return
    trial, then = replace(model, module=copy.deepcopy(model.module)), checkpoint.get("response")
    untrained = weights.fingerprint(trial.module)
    try:
        reshaping.load_weights(transforms, trial.module, checkpoint["model"])
    except (RuntimeError, KeyError) as error:
        raise ConfigError(f"{folder} holds a run of a student with other layers. Give another --output.") from error
    now = trial.try_on(trial.example())
    # Another device or precision moves the outputs a little.
    if then is not None and (now.shape != then.shape or (now - then).abs().max() > 0.02 * then.abs().max() + 1e-5):
        raise ConfigError(
            f"{folder} holds a run of another student: with its weights, this {model.name} computes something else. "
            "Give another --output."
        )
    if {given, untrained}.isdisjoint({checkpoint.get("first_weights", given), weights.fingerprint(trial.module)}):
        console.warn(
            f"This {model.name} has other weights than the run in {folder} started from, and gets that run's. "
            "If it is another student, give it another --output."
        )
