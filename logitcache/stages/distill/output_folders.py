"""Gives each student of a command its own settings and folder."""

import itertools
from pathlib import Path

from logitcache import console
from logitcache.config.commands import DistillConfig
from logitcache.config.fields import several
from logitcache.errors import ConfigError
from logitcache.models import loading
from logitcache.training.output.run_folder import LOG, output_folder


def one_config_each(config: DistillConfig) -> dict[Path, DistillConfig]:
    """By the run's folder, in the order of the students. Adding a student at the end moves no other's folder."""
    students = list(several(config.student)) or [None]
    sizes = config.img_sizes or [config.img_size] * len(students)
    configs: dict[Path, DistillConfig] = {}
    for student, size in zip(students, sizes):
        own = config.model_copy(update={"student": student, "img_sizes": (), **({"img_size": size} if size else {})})
        if len(students) == 1:
            _notice_subfolder(own)
            return {output_folder("distill", student, own): own}
        _refuse_twice(own, configs)
        path = _free_folder(own, configs)
        configs[path] = own.model_copy(update={"output": path})
    if config.output and (config.output / LOG).exists():
        raise ConfigError(
            f"{config.output} holds the run of one student, and several need a subfolder each. Give another --output; "
            f"to go on with that run there, first move it to a subfolder named after its student, like "
            f"{next(iter(configs)).name}."
        )
    return configs


def _free_folder(config: DistillConfig, taken: dict[Path, DistillConfig]) -> Path:
    """Named after the student; and after its size or a number too, if an earlier one has that name."""
    name = loading.short_name(config.student)
    first = config.output / name if config.output else output_folder("distill", config.student, config)
    by_size = (
        [config.img_size[0]] if first in taken and config.img_size and config.img_size != taken[first].img_size else []
    )
    endings = itertools.chain([""], (f"-{height}px" for height in by_size), (f"-{n}" for n in itertools.count(2)))
    return next(path for ending in endings if (path := first.with_name(first.name + ending)) not in taken)


def _refuse_twice(config: DistillConfig, earlier: dict[Path, DistillConfig]) -> None:
    is_name = isinstance(config.student, str | Path)  # a module is trained in place, so it cannot serve twice at all
    for other in earlier.values():
        if other.student == config.student and (other.img_size == config.img_size or not is_name):
            way_out = "Give it once, or give an --img-size for each." if is_name else "Give a copy of it."
            raise ConfigError(f"The student {loading.short_name(config.student)} is given twice. {way_out}")


def _notice_subfolder(config: DistillConfig) -> None:
    if config.output and not (config.output / LOG).exists():
        subfolder = config.output / loading.short_name(config.student)
        if (subfolder / LOG).exists():
            console.warn(f"A new run starts in {config.output}. To go on with the other, give --output {subfolder}.")
