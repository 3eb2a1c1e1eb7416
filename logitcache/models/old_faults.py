"""Recognises a cache that version 0.1.0 saved while it handled the teacher wrongly."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from logitcache.cache.manifest import Manifest, TeacherInfo
from logitcache.errors import CacheError
from logitcache.models.model import Model, OldFault, WrongSize
from logitcache.models.teachers import ensemble


def is_old(manifest: Manifest) -> bool:
    return manifest.versions.get("logitcache") == "0.1.0"


def error(description: str) -> CacheError:
    return CacheError(
        f"logitcache 0.1.0 saved this cache with a fault: {description}. So the stored targets are not the teacher's. "
        "`distill` can still use them, but `save` will not add to them. Save a new cache, with another --cache.",
        "faulty_teacher",
    )


def through(model: Model, step: Callable[[Model], Model]) -> Model:
    """Applies a step to the model, and likewise to each faulty version of it."""

    def carried(fault: OldFault) -> OldFault:
        return replace(fault, as_handled=lambda _: [step(each) for each in fault.as_handled(model)])

    return replace(step(model), old_faults=tuple(map(carried, model.old_faults)))


def refuse(manifest: Manifest, models: list[Model], infos: list[TeacherInfo]) -> None:
    """Raises an error if a faulty version of a teacher explains the cache better than the teacher itself."""
    if not is_old(manifest):
        return
    for saved, model, info in zip(manifest.teachers, models, infos):
        if model.multi_label and manifest.topk and saved.weights == info.weights:
            raise error("it applied a softmax to a multi-label teacher")
        distance = _distance(saved, info)
        for fault in model.old_faults if distance > 1e-5 else ():
            try:
                versions = [ensemble.identify(each, each.try_on(each.example())[0]) for each in fault.as_handled(model)]
            except WrongSize:
                continue
            if any(_distance(saved, version) < min(distance / 2, 0.1) for version in versions):
                raise error(fault.description)


def _distance(saved: TeacherInfo, now: TeacherInfo) -> float:
    """Returns how far apart two teachers' responses are, relative to their spread. It is infinite for other weights."""
    same = all(getattr(saved, key) == getattr(now, key) for key in ("weights", "size", "mean", "std"))
    if not same or len(saved.response) != len(now.response):
        return np.inf
    return float(np.abs(np.subtract(saved.response, now.response)).max() / (np.std(saved.response) + 1e-9))
