"""`plan`: what a cache would cost and give, from a short pilot."""

import copy
import os
import shlex
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch

from logitcache.cache.local import Local
from logitcache.config.commands import PlanConfig, SaveConfig, TrainConfig
from logitcache.data import discovery
from logitcache.errors import ConfigError
from logitcache.models import arithmetic
from logitcache.models.model import Model
from logitcache.models.teachers.borrowing import leaves_untouched
from logitcache.models.teachers.cache_teachers import load_teachers
from logitcache.runtime.devices import Compute
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.stages.save import create_cache, pilot, sample_lists, views

_FLAGS = ("teacher", "data", "unlabelled", "cache", "epochs", "topk", "seed", "val_fraction", "classes", "class_map")


@dataclass(frozen=True)
class Choice:
    topk: int
    retained_mass: float | None
    kl: float | None
    """From the dense teacher to the rebuilt target, in nats. None for a headless teacher."""
    bytes: int
    """Of all records."""


@dataclass(frozen=True)
class PlanResult:
    images: int
    epochs: int
    choices: list[Choice]
    topk: int
    """The recommendation, which `--topk auto` takes."""
    embedding_size: int
    save_seconds: float
    student_epoch_seconds: float | None
    speedup: float | None
    """Of an epoch from the cache over one with a live teacher."""
    break_even_epochs: float | None
    """Student epochs, over all students, after which the cache has paid for itself."""
    command: str


@puts_back_settings
@leaves_untouched("teacher", "student")
def plan(config: PlanConfig) -> PlanResult:
    if not config.teacher:
        raise ConfigError("Give the teacher with --teacher.")
    if config.from_cache:
        raise ConfigError("`save --from` takes seconds and runs no teacher, so there is nothing to plan.")
    compute = Compute.set_up(config)
    listings = discovery.listings_of(config.data, config.unlabelled, config)
    teachers = load_teachers(config, config.cache, Local(), [config.img_size], config.topk)
    given, config = config, create_cache.resolve_embeddings(config, teachers, sum(len(each.keys) for each in listings))
    notes = teachers.models[0].notes
    listings = discovery.with_pixel_range(listings, sample_lists.inherited(config, notes, "pixel_range"))
    classes = create_cache.class_plan(config, listings, teachers)
    trial = pilot.run(config, listings, teachers, classes, compute)
    images = sample_lists.count_stored(listings, config, sample_lists.inherited(config, notes, "val_fraction"))
    epochs = config.epochs or views.default_epochs(trial.recipe)

    def with_loader(seconds: float) -> float:
        workers = compute.worker_options.workers
        return max(seconds, trial.render_seconds / workers) if workers else seconds + trial.render_seconds

    saving, epoch, speedup, break_even = with_loader(trial.teacher_seconds), None, None, None
    if config.student is not None:
        from logitcache.training import assemble  # which needs timm

        settings = TrainConfig(
            model=config.student, data=".", model_kwargs=config.model_kwargs, modality=config.modality, pretrained=False
        )
        first = teachers.models[0]
        size = None if first.hears else first.size
        student = assemble.new_student(config.student, classes.classes, settings, trial.data, size, first.clip)
        step = student_seconds(
            student, config.batch_size or pilot.BATCH, arithmetic.fastest([student], compute.for_training())
        )
        cached, live = with_loader(step), with_loader(step + trial.teacher_seconds)
        epoch, speedup = cached * images, live / cached
        break_even = epochs * saving / (live - cached) if live > cached else None
    return PlanResult(
        images=images,
        epochs=epochs,
        choices=[Choice(o.topk, o.retained_mass, o.kl, round(o.record_bytes * images * epochs)) for o in trial.options],
        topk=trial.topk,
        embedding_size=trial.embedding_size,
        save_seconds=saving * images * epochs,
        student_epoch_seconds=epoch,
        speedup=speedup,
        break_even_epochs=break_even,
        command=_command(given, epochs, trial.topk),
    )


def student_seconds(student: Model, batch_size: int, compute: Compute) -> float:
    """Per view of training."""
    from logitcache.training.step import cpu_forward

    module = compute.place(copy.deepcopy(student.module)).train()
    count = max(batch_size // student.frames, 2)
    images = torch.randn(student.front()(student.blank(count)).shape, device=compute.device)
    if images.ndim == 4:
        images = images.contiguous(memory_format=torch.channels_last)
    optimizer, times = torch.optim.AdamW(module.parameters(), 0, fused=compute.device.type != "mps"), []
    for _ in range(5):
        started = time.perf_counter()
        optimizer.zero_grad()
        with compute.autocast():
            loss = cpu_forward.of(module, student.architecture)(images).float().square().mean()
        loss.backward()
        optimizer.step()
        next(module.parameters()).sum().item()  # waits for the device
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:]) / count


def _command(config: PlanConfig, epochs: int, topk: int) -> str:
    given: dict[str, Any] = {
        key: getattr(config, key) for key in SaveConfig.model_fields if key in config.model_fields_set
    }
    words = ["logitcache", "save"]
    for key, value in (given | {"epochs": epochs, "topk": topk}).items():
        if key == "class_names" and isinstance(value, str | os.PathLike):
            words += ["--class-names", os.fspath(value)]
        elif key in _FLAGS:
            for each in value if isinstance(value, tuple) else [value] * (value is not None):
                words += [f"--{key.replace('_', '-')}", str(each)]
        else:
            words += [
                "--set",
                f"{key}={'null' if value is None else list(value) if isinstance(value, tuple) else value}",
            ]
    return shlex.join(words)
