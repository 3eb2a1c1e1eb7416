"""Chooses the teacher's route and size, and gets its answers for the photos into a cache."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from logitcache import console, files, public
from logitcache.cache.manifest import Manifest
from logitcache.config.build import BuildConfig
from logitcache.config.prompts import Prompts, names_text, prompts_of
from logitcache.config.teacher import PromptConfig
from logitcache.data.class_names import canonical
from logitcache.errors import ConfigError, some
from logitcache.models import loading
from logitcache.replay import open_cache
from logitcache.runtime.devices import Compute, int8_sums_saturate
from logitcache.stages.build.commands import Command
from logitcache.stages.build.photos import Photos
from logitcache.stages.build.project import Project, key_of

BACKBONE = "hf-hub:google/siglip2-base-patch16-224"
SIZES = (224, 160)  # below the last it collapses on some photos
FLOPS_PER_PIXEL = 720_000
SHARE = 0.3  # of the time, for which the larger size may be had
MOST_SHARE = 0.6  # beyond which labelled photos do without a teacher
_SIZE = "teacher's size"  # its entry in the project's state


@dataclass(frozen=True)
class Route:
    kind: str  # "names", "probe", "teacher", or "labels" for none
    size: int | None
    seconds: float  # the estimate; 0 for a teacher of the user's own


@dataclass(frozen=True)
class Taught:
    cache: Path | None
    key: str
    teacher_key: str
    chain: dict[str, str]  # for the card
    embeddings: Path | None = None  # the cache that holds them
    names: Any = None  # their file


def require_classes(config: BuildConfig, photos: Photos) -> None:
    if config.other and photos.are_tagged:
        raise ConfigError("Tags need no catch-all class: a photo with none of them gets none. Leave out --other.")
    if not config.teacher and config.class_names is None and len(photos.classes) < 2:
        raise ConfigError(
            "Tell `build` what the classes are: with --class-names a,b,c, with labels (class folders, or --labels "
            "FILE), or with a --teacher."
        )


def choose(config: BuildConfig, photos: Photos, compute: Compute, project: Project) -> Route:
    """Stored embeddings are worth more than a route and a size that suit today's photos, minutes and machine."""
    by_labels = "probe" if len(photos.classes) > 1 else "names"
    if config.teacher:
        return Route("teacher" if config.class_names is None else by_labels, None, 0)
    rate = project.decided("flops", "", lambda: _flops(compute))
    seconds = {size: photos.count * FLOPS_PER_PIXEL * size**2 / rate for size in SIZES}
    size = next((size for size in SIZES if seconds[size] <= SHARE * config.seconds), SIZES[-1])
    is_too_slow = seconds[size] > MOST_SHARE * config.seconds and not project.last(_SIZE)
    needs_teacher = photos.labelled < photos.count or config.class_names is not None or config.other
    if (photos.are_tagged and photos.labelled) or (is_too_slow and not needs_teacher):
        return Route("labels", None, 0)
    size = project.decided(_SIZE, "", lambda: size)
    return Route(by_labels, size, seconds[size])


def _flops(compute: Compute) -> float:
    """What the teacher will reach, from a product of matrices in fp32."""
    if compute.device.type != "cpu":
        return 1e13
    square, times = torch.ones(1024, 1024), []
    for _ in range(8):
        started = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - started)
    gain = 1 if not compute.choices else 1.3 if int8_sums_saturate() else 2.5
    return gain * 2 * 1024**3 / sorted(times)[len(times) // 2]


def teach(config: BuildConfig, photos: Photos, route: Route, project: Project) -> Taught:
    """Only the photos that are new go through the teacher. Other names or labels just put another head on it."""
    if route.kind == "labels":
        return Taught(None, key_of(photos.files_key, photos.labels_key), "", {"teacher": "none"})
    teacher, keys = config.teacher or BACKBONE, photos.keys | config.runtime_keys
    classes = [photos.own_classes, config.other] * (route.kind == "teacher")  # later labels change none of its answers
    which = key_of(teacher, _state_of(teacher), route.size, classes)
    stored = project.folder / f"{'targets' if route.kind == 'teacher' else 'embeddings'}-{which}"
    again = True if (stored / "local.msgpack").exists() else None
    flags = {"teacher": [teacher], **photos.flags, "img_size": route.size, "cache": stored}
    flags |= {"append": again, "skip_changed": again}
    key, chain = key_of(which, photos.files_key), {"teacher": public.name(os.fspath(teacher))}
    if route.kind == "teacher":
        project.step("teacher", key, Command("save", flags | {"other": config.other}, keys), stored)
        _require_known(photos, stored, chain["teacher"])
        return Taught(stored, key_of(key, photos.labels_key), which, chain, stored)
    headless = Command("save", flags | {"topk": 0}, keys | {"augment": "plain"}, "embeddings")
    project.step("teacher", key, headless, stored)

    prompts = prompts_of(PromptConfig(class_names=config.class_names, other=config.other))
    named = {"class_names": prompts and _copy_of(prompts, project), "other": config.other}
    head: dict[str, Any] = {"teacher": [teacher], **named}
    if route.kind == "names" and set(photos.classes) - {*photos.own_classes, config.other}:
        console.say("The labels name only one class. The teacher learns from them once they name two.")
    head_key = key_of(which, prompts and prompts.model_dump(), photos.labels_key, config.other)
    if prompts:
        chain["prompts"] = "; ".join(" or ".join(own) for own in prompts.descriptions if own)
    if config.other:
        chain["catch-all"] = config.other
    if route.kind == "probe":
        probe = project.folder / f"probe-{key_of(head_key, photos.files_key)}"
        given = {"model": teacher, **named, "data": photos.data, "img_size": route.size}
        fit = Command("train", given | {"output": probe}, keys | {"cache": stored}, "probe")
        found = project.step("probe", probe.name, fit, probe)
        head = {"teacher": [str(probe)]}
        if found["cross_validated_top1"] is not None:
            chain["probe"] = f"cross-validated top-1 {found['cross_validated_top1']:.1f}"
    targets = project.folder / f"targets-{key_of(head_key, photos.files_key)}"
    answers = Command("save", {"from_cache": stored, **head, **photos.flags, "cache": targets}, keys)
    project.step("targets", targets.name, answers, targets)
    return Taught(targets, targets.name, which, chain, stored, named["class_names"])


def _require_known(photos: Photos, cache: Path, teacher: str) -> None:
    known = open_cache.label_index(Manifest.read(cache))
    if new := [name for name in photos.classes if name not in photos.own_classes and canonical(name) not in known]:
        raise ConfigError(
            f"The labels name {some(new)}, and {teacher} teaches this project no such class. Empty those labels; or "
            "leave out --teacher, and SigLIP2 gets a head for the labels' classes."
        )


def _copy_of(prompts: Prompts, project: Project) -> str:
    """In the project, so that the project and the photos are all that it takes."""
    text = names_text(dict(zip(prompts.names, prompts.descriptions)))
    files.write_atomic(path := project.folder / f"names-{key_of(text)}.json", text.encode(), overwrite=False)
    return str(path)


def _state_of(teacher: Any) -> Any:
    """Of a teacher on disk: what changes when it is trained again."""
    path = loading.split_path(os.fspath(teacher))[1]
    paths = sorted(path.iterdir()) if path and path.is_dir() else [path] if path and path.exists() else []
    return [(each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in paths if each.suffix != ".md"]
