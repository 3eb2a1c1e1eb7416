"""The commands that turn the labels into a better student, and the files that they read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from logitcache.config.prompts import TEMPLATES
from logitcache.data.tables.label_file import UNUSABLE, Mark, resolved, write_list
from logitcache.stages.build import students
from logitcache.stages.build.commands import Command
from logitcache.stages.build.project import LABELS, key_of
from logitcache.stages.review.head import Classes
from logitcache.stages.review.subject import Subject

_BUILD_FLAGS = ("data", "output", "teacher", "negatives", "budget_ms", "minutes", "class_names", "other", "labels")


def commands(subject: Subject, classes: Classes, marks: Mapping[int, Mark], keeps_head: bool) -> list[str]:
    names = subject.names if classes.prompts else None
    if subject.project:
        return [str(_build(subject, {"class_names": names, "other": classes.other}))]
    labels = {file: mark.label for photo, mark in sorted(marks.items()) for file in subject.files[photo] if mark.label}
    if len(set(labels.values())) < (1 if classes.prompts or keeps_head else 2):
        return []
    data = subject.labels
    if subject.own_labels:  # which the list does not repeat
        write_list(data := data.with_suffix(".all.csv"), {file: [label] for file, label in labels.items()})
    manifest, stem = subject.store.manifest, f"{subject.cache}-{key_of(labels, classes)[:4]}"
    flags = {"model": subject.teacher, "img_size": "x".join(map(str, manifest.size)), "class_names": names}
    flags |= {"other": classes.other, "data": data, "output": f"{stem}-probe"}
    templates = classes.prompts.templates if classes.prompts and tuple(classes.prompts.templates) != TEMPLATES else None
    keys = {"cache": subject.cache if manifest.recipe.is_plain else None, "templates": templates}
    lists = {resolved(str(each)) for each in (subject.labels, data)}
    photos = [each for each in (subject.sources[0], *subject.sources[1]) if each and resolved(str(each)) not in lists]
    leave_out = subject.labels if any(mark.note == UNUSABLE for mark in marks.values()) else None
    saving = {
        "from_cache": subject.cache,
        "teacher": f"{stem}-probe",
        "data": data,
        "unlabelled": photos,
        "cache": stem,
    }
    training = {"cache": stem, "student": students.STUDENTS[-1], "output": f"{stem}-student"}
    steps = [
        Command("train", flags, keys | {"keep_head": keeps_head or None}, "probe"),
        Command("save", saving),
        Command("distill", training, {"leave_out": leave_out}),
    ]
    return list(map(str, steps))


def _build(subject: Subject, changes: dict[str, Any]) -> Command:
    assert subject.project
    settings = subject.settings | changes
    if subject.labels != subject.project / LABELS:
        settings["labels"] = subject.labels
    flags = {key: _shortest(settings.pop(key, None)) for key in _BUILD_FLAGS}
    settings.pop("project", None)
    return Command("build", flags | {"project": subject.project}, settings)


def _shortest(value: Any) -> Any:
    is_below = isinstance(value, str) and Path(value).is_relative_to(Path.cwd())
    return Path(value).relative_to(Path.cwd()) if is_below else value
