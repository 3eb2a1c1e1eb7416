"""Loads the teachers that a command was given or a cache remembers, and proves that they are the cache's."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from logitcache.cache.local import Local, RememberedModel, RememberedPath
from logitcache.cache.manifest import Manifest, TeacherInfo
from logitcache.config.prompts import prompts_of
from logitcache.config.teacher import TeacherConfig
from logitcache.errors import CacheError, ConfigError
from logitcache.models import arithmetic, clips, hooks, loading, output_kinds
from logitcache.models.classes import catch_all
from logitcache.models.classes.matching import Outputs
from logitcache.models.formats import timm_models
from logitcache.models.model import Model, WrongSize
from logitcache.models.teachers import ensemble, zero_shot
from logitcache.remote.url import Location
from logitcache.runtime.devices import Compute, pick_device

_SETTINGS = ("teacher_kwargs", "teacher_mean", "teacher_std")


@dataclass(frozen=True)
class Teachers:
    models: list[Model]
    outputs: list[Outputs]
    infos: list[TeacherInfo]

    @classmethod
    def of(cls, models: list[Model]) -> Self:
        outputs, infos = [], []
        for model in models:
            own, info = ensemble.examine(model)
            if isinstance(model.module, zero_shot.ZeroShot):
                info = info.model_copy(update=model.module.identity())
            outputs.append(own)
            infos.append(info)
        return cls(models, outputs, infos)

    def with_heads_of(self, manifest: Manifest) -> Self:
        """Zero-shot heads become the cache's own, which another job may have made from the same prompts."""
        changed = False
        for model, info, saved in zip(self.models, self.infos, manifest.teachers):
            module = model.module
            if isinstance(module, zero_shot.ZeroShot) and module.is_that_of(saved) and info.head != saved.head:
                module.restore_head(saved)
                changed = True
        return self.of(self.models) if changed else self

    @property
    def other(self) -> str | None:
        """Their catch-all class."""
        return next((model.notes["other"] for model in self.models if "other" in model.notes), None)

    @functools.cached_property
    def work(self) -> arithmetic.Work:
        return arithmetic.work_of(self.models)

    def head(self, projections: list[list[int] | None], classes: int) -> np.ndarray | None:
        return ensemble.linear_head(self.models[0], projections[0], classes) if len(self.models) == 1 else None

    def candidates(self, config: TeacherConfig, compute: Compute) -> list[Compute]:
        if config.backend == "onnx":
            return [compute.preferring("fp32")]
        options = arithmetic.candidates(self.work, compute)
        return [each for each in options if each.precision != "int8" or config.backend == "eager" or each is compute]

    def ensemble(
        self, manifest: Manifest, config: TeacherConfig, compute: Compute, embeds: bool = False
    ) -> ensemble.Ensemble:
        projections, embeds = [info.projection for info in manifest.teachers], embeds or bool(manifest.embeddings)
        compute = compute.preferring("fp32" if config.backend == "onnx" else manifest.precision)
        kind = output_kinds.of_labels(manifest.multi_label)
        return ensemble.Ensemble(self.models, projections, len(manifest.classes), embeds, config, compute, kind)


def teacher_settings(config: TeacherConfig, local: Local) -> dict[str, Any]:
    given = {key: getattr(config, key) for key in _SETTINGS if key in config.model_fields_set}
    return {key: value for key, value in (local.teacher_settings | given).items() if key in _SETTINGS}


def load_teachers(
    config: TeacherConfig,
    folder: Location,
    local: Local,
    sizes: list[tuple[int, int] | None],
    topk: int | str,
    saved: Sequence[TeacherInfo] = (),
    cache: Manifest | None = None,
) -> Teachers:
    """`sizes` has an entry for each teacher, or one for all. With a `topk` of 0 the teachers lose their heads.

    `saved` are a cache's teachers, whose prompts stand in for those that the settings leave out. The teachers take
    clips as those of `cache` did, or else as the settings of `save` say.
    """
    specs, chosen = list(config.teacher) or remembered(folder, local), TeacherConfig(**teacher_settings(config, local))
    arguments = chosen.teacher_kwargs or {}
    if refused := [key for key in arguments if timm_models.changes_weights(key)]:
        raise ConfigError(f"Leave {refused[0]} out of teacher_kwargs: the teacher's weights and head must be its own.")

    fingerprints = {n: info.weights for n, info in enumerate(saved)}
    loaded = [loading.load(spec, arguments, fingerprint=fingerprints.get(n)) for n, spec in enumerate(specs)]
    loaded = _for_data(loaded, config, cache)
    models = []
    for own, size in zip(loaded, sizes if len(sizes) == len(specs) else sizes[:1] * len(specs)):
        model = clips.resized(own, size)
        given = {"teacher_mean": chosen.teacher_mean, "teacher_std": chosen.teacher_std, "img_size": size}
        if not (cache or saved) and (keys := [key for key in own.open_inputs if not given.get(key)]):
            whys = dict.fromkeys(own.open_inputs[key] for key in keys)
            raise ConfigError(f"{' '.join(whys)} Set {' and '.join(keys)}.")
        model = model if topk else hooks.features_alone(model)
        models.append(replace(model, mean=chosen.teacher_mean or model.mean, std=chosen.teacher_std or model.std))
    teachers = Teachers.of(_with_zero_shot_heads(models, config, saved))
    for model, outputs in zip(teachers.models, teachers.outputs):
        model.notes = catch_all.marked(model, outputs.named(), config.other).notes
    for model, own, resized in zip(teachers.models, loaded, models):
        if not cache and not model.headless and model.size != own.size and "img_size" not in own.open_inputs:
            module = model.module if resized.module is own.module else own.module
            model.unresized = replace(model, module=module, size=own.size, whole_image=own.whole_image)
    return teachers


def _for_data(models: list[Model], config: Any, cache: Manifest | None) -> list[Model]:
    recipe = cache.recipe if cache else config
    seconds = clips.seconds_for(models, recipe.modality, getattr(recipe, "clip_seconds", None))
    if cache:
        frames = [info.clip.frames if info.clip else None for info in cache.teachers] + [None] * len(models)
    else:  # in an ensemble, the key is for the members that see
        asked = getattr(config, "frames", None)
        all_hear = all(model.hears for model in models)
        frames = [asked if all_hear or not model.hears else None for model in models]
    return [clips.trained_for(model, recipe.modality, seconds, count) for model, count in zip(models, frames)]


def _with_zero_shot_heads(models: list[Model], config: TeacherConfig, saved: Sequence[TeacherInfo]) -> list[Model]:
    """In an ensemble, the class names are for the members that read text."""
    prompts = prompts_of(config, next((info.prompts for info in saved if info.prompts), None))
    if prompts is None:
        return models
    readers = [zero_shot.reads_text(model) for model in models]
    if config.class_names is not None and not any(readers):
        raise zero_shot.takes_no_names(models[0].name)
    device = pick_device(getattr(config, "device", "auto"))
    return [
        zero_shot.classifier(model, prompts, device, saved[n] if n < len(saved) else None) if readers[n] else model
        for n, model in enumerate(models)
    ]


def remembered(folder: Location, local: Local) -> list[str]:
    specs = [teacher.find(folder) for teacher in local.teachers]
    if not specs:
        raise ConfigError(f"Give the teacher with --teacher: {folder} does not remember one.")
    for spec, teacher in zip(specs, local.teachers):
        if spec.startswith("py:"):
            raise ConfigError(
                f"The cache's teacher is code, which only you may name. If you trust it: --teacher {spec}"
            )
        if teacher.place and not teacher.place.find(folder).exists():
            raise ConfigError(
                f"The teacher is no longer at {teacher.place.absolute}. Give its new path with --teacher."
            )
    return specs


def teachers_to_remember(config: TeacherConfig, folder: Location, local: Local) -> list[RememberedModel]:
    """The teachers that were given, or else the remembered ones at their present paths."""
    named = config.teacher and all(isinstance(spec, str | os.PathLike) for spec in config.teacher)
    specs = map(os.fspath, config.teacher) if named else [teacher.find(folder) for teacher in local.teachers]
    parts = [loading.split_path(spec) for spec in specs]
    return [
        RememberedModel(prefix=prefix, place=RememberedPath.of(path, folder) if path else None)
        for prefix, path in parts
    ]


def teachers_of(manifest: Manifest, config: TeacherConfig, folder: Location, local: Local) -> Teachers:
    try:
        sizes: list[tuple[int, int] | None] = [info.size for info in manifest.teachers]
        teachers = load_teachers(config, folder, local, sizes, manifest.topk, manifest.teachers, manifest)
    except WrongSize as error:
        raise _different(manifest, f"this one cannot take its views ({error})") from error
    verify_teachers(manifest, teachers)
    return teachers


def verify_teachers(manifest: Manifest, teachers: Teachers) -> None:
    if len(teachers.infos) != len(manifest.teachers):
        raise _different(manifest, f"it has {len(manifest.teachers)} teacher(s), and {len(teachers.infos)} were given")
    if teachers.models[0].headless == bool(manifest.topk):
        raise _different(manifest, "one of the two is headless")
    for saved, now in zip(manifest.teachers, teachers.infos):
        if saved.prompts != now.prompts:
            both = saved.prompts and now.prompts and saved.prompts.difference(now.prompts)
            raise _different(manifest, both or "only one of the two was made from class names")
        for key in ("weights", "size", "mean", "std", "clip"):
            if getattr(saved, key) != getattr(now, key):
                raise _different(manifest, f"{key} {getattr(saved, key)} then, {getattr(now, key)} for {now.name}")
        expected, got = np.array(saved.response), np.array(now.response)
        if expected.shape != got.shape or np.abs(expected - got).max() > 0.1 * expected.std() + 1e-3:
            raise _different(manifest, f"{now.name} has the same weights but computes something else")


def _different(manifest: Manifest, reason: str) -> CacheError:
    names = " + ".join(info.name for info in manifest.teachers)
    return CacheError(
        f"The cache was saved with a different teacher, {names}: {reason}. Use that one, or another --cache.",
        "different_teacher",
    )
