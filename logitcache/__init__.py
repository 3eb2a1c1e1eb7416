"""Knowledge distillation for image classifiers that runs the teacher once.

The names in `__all__` are the public interface. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from logitcache import console  # sets up the logger, before a program adjusts it

__version__ = "0.3.0"

# Imported on first use, so that `logitcache --help` and loader workers do not pay for torch.
_HOMES = {
    "reader": ["Cache"],
    "recording.recorder": ["record"],
    "recording.dataset": ["Replay"],
    "cache.recorded": ["RecordResult"],
    "replay.batch": ["Batch"],
    "models.model": ["Teacher"],
    "models.loading": ["load_model"],
    "errors": ["LogitcacheError", "ConfigError", "CacheError"],
    "config.commands": [
        "SaveConfig",
        "CheckConfig",
        "DistillConfig",
        "TrainConfig",
        "EvalConfig",
        "PredictConfig",
        "PlanConfig",
        "InspectConfig",
        "CopyConfig",
    ],
    "config.build": ["BuildConfig"],
    "stages.build": ["build", "BuildResult"],
    "config.review": ["ReviewConfig"],
    "stages.review": ["review", "ReviewResult"],
    "config.shipping": ["ExportConfig", "CompareConfig"],
    "stages.save": ["save", "SaveResult"],
    "stages.check": ["check", "CheckResult"],
    "stages.distill": ["distill", "DistillResult"],
    "stages.train": ["train"],
    "stages.evaluate": ["evaluate", "EvalResult"],
    "stages.predict": ["predict", "PredictResult"],
    "stages.plan": ["plan", "PlanResult"],
    "stages.inspect": ["inspect", "InspectResult"],
    "stages.export": ["export", "ExportResult"],
    "stages.compare": ["compare", "CompareResult"],
    "stages.copy": ["copy", "CopyResult"],
    "training.outcome": ["TrainResult"],
}
__all__ = [name for names in _HOMES.values() for name in names]

if TYPE_CHECKING:
    from logitcache.cache.recorded import RecordResult
    from logitcache.config.build import BuildConfig
    from logitcache.config.commands import (
        CheckConfig,
        CopyConfig,
        DistillConfig,
        EvalConfig,
        InspectConfig,
        PlanConfig,
        PredictConfig,
        SaveConfig,
        TrainConfig,
    )
    from logitcache.config.review import ReviewConfig
    from logitcache.config.shipping import CompareConfig, ExportConfig
    from logitcache.errors import CacheError, ConfigError, LogitcacheError
    from logitcache.models.loading import load_model
    from logitcache.models.model import Teacher
    from logitcache.reader import Cache
    from logitcache.recording.dataset import Replay
    from logitcache.recording.recorder import record
    from logitcache.replay.batch import Batch
    from logitcache.stages.build import BuildResult, build
    from logitcache.stages.check import CheckResult, check
    from logitcache.stages.compare import CompareResult, compare
    from logitcache.stages.copy import CopyResult, copy
    from logitcache.stages.distill import DistillResult, distill
    from logitcache.stages.evaluate import EvalResult, evaluate
    from logitcache.stages.export import ExportResult, export
    from logitcache.stages.inspect import InspectResult, inspect
    from logitcache.stages.plan import PlanResult, plan
    from logitcache.stages.predict import PredictResult, predict
    from logitcache.stages.review import ReviewResult, review
    from logitcache.stages.save import SaveResult, save
    from logitcache.stages.train import train
    from logitcache.training.outcome import TrainResult


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
