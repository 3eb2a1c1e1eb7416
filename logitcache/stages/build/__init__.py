"""`build`: from photos to a file that fits a budget, by the commands that a user could type."""

import json
import math
import os
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from logitcache import console, outputs
from logitcache.config.build import BuildConfig
from logitcache.config.prompts import prompts_of
from logitcache.config.teacher import PromptConfig
from logitcache.errors import ConfigError, LogitcacheError
from logitcache.exporting import formats
from logitcache.exporting.quantising import TooLossy
from logitcache.runtime.devices import Compute
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.runtime.ranks import World
from logitcache.stages.build import card, students, teaching
from logitcache.stages.build.commands import Command
from logitcache.stages.build.photos import Photos, names_of
from logitcache.stages.build.project import FOR_REVIEW, NAMES, OTHER, Project, Step, key_of
from logitcache.stages.build.students import Candidate
from logitcache.stages.build.teaching import Route, Taught
from logitcache.training.output import lock

TIMING_SECONDS, SHIPPING_SECONDS = 40.0, 35.0  # about what the first and the last steps take
# Shares of the first run's epochs, for a student that starts from the last one:
TO_ADD_PHOTOS, TO_RELEARN = 0.15, 0.5
OVER_BUDGET = 1.1


@dataclass(frozen=True)
class BuildResult:
    output: str
    bytes: int
    student: str
    img_size: int
    precision: str
    """`int8`; or `float` where int8 loses too much and float fits the budget too."""
    latency_ms: float
    top1: float | None
    """The file's, in percent, on labelled photos that it has not learnt from."""
    agreement: float | None
    """With too few labels: how often it gives the teacher's class, on photos that it has not learnt from."""
    false_accepts: float | None
    """Of those photos that belong to the catch-all class, the percent that the file gives another."""
    report: str | None
    """None if there are too few photos to hold any out."""
    steps: list[Step]
    seconds: float
    changes: dict[str, float]
    """By class: the points of recall, or with no labels of precision, gained over the last file."""


@puts_back_settings
def build(config: BuildConfig) -> BuildResult:
    """Does whatever has not been done for these photos, names, labels and budget."""
    started = time.monotonic()
    outputs.require_free(config, "output")
    formats.BY_SUFFIX[config.output.suffix.lower()].require()
    compute = Compute.set_up(config)
    if config.labels and not config.labels.is_file():
        raise ConfigError(f"There is no file {config.labels}, which --labels names.")
    photos = Photos.of(config)
    config = _as_reviewed(config, photos)
    teaching.require_classes(config, photos)
    with lock.claimed(config.folder, World()):
        project = Project(config.folder)
        if photos.joined:
            photos.write_joined()
        route = teaching.choose(config, photos, compute, project)
        _announce(config, photos, route, project)
        sizes = students.fitting(config, project)
        taught = teaching.teach(config, photos, route, project)
        for_review = _for_review(config, photos, taught)
        project.decided(FOR_REVIEW, key_of(for_review), lambda: for_review)
        job = _Job(config, photos, taught, project, deadline=started + config.seconds - SHIPPING_SECONDS)
        key = key_of(taught.key, sizes, config.minutes, config.seed)
        # Each state keeps its choice, so a change that is taken back finds its student again.
        choice = project.decided(f"choice {key}", key, lambda: job.choose(sizes, compute))
        run, start = _run_of(config, key), _run_of(config, choice["after"]) if choice["after"] else choice["student"]
        command = students.training(config, photos, taught, str(start), choice["size"], choice["epochs"], run)
        command = replace(command, keys=command.keys | {"must_beat_chance": config.must_beat_chance})
        trained = project.step("student", key, command, run / "model")
        file = job.ship(choice | {"key": key}, trained)
    return BuildResult(output=str(config.output), **file, steps=project.steps, seconds=time.monotonic() - started)


def _run_of(config: BuildConfig, key: str) -> Path:
    """The state holds no path, so a project may move."""
    return config.folder / f"student-{key}"


def _as_reviewed(config: BuildConfig, photos: Photos) -> BuildConfig:
    """With the names that `review` has left in the project, and the catch-all that it has given photos to."""
    reviewed = config.folder / NAMES
    if (names := names_of(config)) is not config.class_names:
        config = config.model_copy(update={"class_names": names})
    prompts = prompts_of(PromptConfig(class_names=config.class_names, other=config.other))
    if reviewed.is_file() and prompts != prompts_of(PromptConfig(class_names=reviewed, other=config.other)):
        console.warn(f"`review` has left other names in {reviewed}. Leave out --class-names to take those.")
    if not config.other and prompts and OTHER in photos.classes and OTHER not in prompts.names:
        return config.model_copy(update={"other": OTHER})
    return config


def _for_review(config: BuildConfig, photos: Photos, taught: Taught) -> dict[str, Any]:
    """The project's own files by name, and this command's settings as they hold from any folder."""
    given = {key: getattr(config, key) for key in BuildConfig.model_fields if key in config.model_fields_set}
    settings = {key: os.path.abspath(value) if isinstance(value, Path) else value for key, value in given.items()}
    own = {"cache": taught.embeddings, "names": taught.names, "list": photos.data if photos.joined else None}
    return {
        "settings": json.loads(json.dumps(settings, default=str)),
        "has_labels": bool(photos.labelled),
        **{key: path and Path(path).name for key, path in own.items()},
    }


def _announce(config: BuildConfig, photos: Photos, route: Route, project: Project) -> None:
    if project.last("shipped"):
        console.say(f"Doing only what has changed since {config.folder} was last built.")
        return
    how = {
        "names": "answers from the class names",
        "probe": f"gets a head from the {photos.labelled:,} labels",
        "teacher": "answers",
    }
    teacher = f"{config.teacher or teaching.BACKBONE}{f' at {route.size} px' if route.size else ''}"
    rest = max(config.seconds - TIMING_SECONDS - route.seconds - SHIPPING_SECONDS, 0)
    lines = [(TIMING_SECONDS, f"time the students in int8, for {config.budget_ms:g} ms on one thread of this machine")]
    lines += [(route.seconds, f"{teacher} {how[route.kind]}")] if route.kind in how else []
    lines += [(rest, "choose a student and train it"), (SHIPPING_SECONDS, f"write {config.output}, and judge it")]
    steps = "".join(f"\n  {console.time_text(seconds) if seconds else '?':>8}  {what}" for seconds, what in lines)
    console.say(
        f"The plan for {photos.count:,} photos in {config.minutes:g} minutes, with details in {config.folder}:{steps}"
    )
    if not rest:
        console.warn("That leaves no time for the student, so it will take longer, and the student will be poor.")


@dataclass(frozen=True)
class _Job:
    """The steps after the teacher's."""

    config: BuildConfig
    photos: Photos
    taught: Taught
    project: Project
    deadline: float  # of the training

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def choose(self, sizes: dict[str, list[int]], compute: Compute) -> dict[str, Any]:
        """The student, its size, the run that it comes after, and its epochs."""
        config, photos, taught, project = self.config, self.photos, self.taught, self.project
        asked = key_of(sizes, config.minutes, config.seed)
        meaning = key_of(taught.teacher_key, taught.chain.get("prompts"), photos.classes, config.other)
        task: dict[str, Any] = {"asked": asked, "meaning": meaning, "labelled": photos.labelled}
        last = project.last("shipped")
        if last and last["asked"] == asked and (_run_of(config, last["key"]) / "model").exists():
            is_same_task = last["meaning"] == meaning and task["labelled"] <= 1.2 * last["labelled"]
            epochs = max(2, math.ceil((TO_ADD_PHOTOS if is_same_task else TO_RELEARN) * last["first_epochs"]))
            kept = {key: last[key] for key in ("student", "size", "first_epochs")}
            return task | kept | {"after": last["key"], "epochs": epochs}

        def worth_trying() -> list[dict[str, Any]]:
            found = students.candidates(sizes, photos, self.seconds_left, compute)
            return [asdict(each) for each in students.worth_trying(found, self.seconds_left)]

        found = [Candidate(**each) for each in project.decided("candidates", key_of(asked, taught.key), worth_trying)]
        scores = [0.0]
        if len(found) > 1:
            scores = []
            for number, each in enumerate(found, 1):
                run = config.folder / f"trial-{key_of(taught.key, each.student, each.size, config.seed)}"
                trial = students.training(config, photos, taught, each.student, each.size, students.TRIAL_EPOCHS, run)
                scores.append(students.score_of(project.step(f"trial {number}", run.name, trial)) or 0)
        best = found[scores.index(max(scores))]
        epochs = students.epochs_for(best, photos, self.seconds_left)
        return task | {
            "student": best.student,
            "after": None,
            "size": best.size,
            "epochs": epochs,
            "first_epochs": epochs,
        }

    def ship(self, choice: dict[str, Any], trained: dict[str, Any]) -> dict[str, Any]:
        """Exports the student, judges the file, and only then puts it in the last one's place."""
        config, photos, taught, project = self.config, self.photos, self.taught, self.project
        run, last = _run_of(config, choice["key"]), project.last("shipped")
        key = key_of(choice["key"], config.output.suffix.lower(), config.max_loss, photos.validation_key)
        file = run / f"student{config.output.suffix.lower()}"
        has_labels = trained["top1"] is not None or taught.cache is None
        images = {"data": photos.data if has_labels else config.data, "cache": taught.cache}
        keys = photos.keys | {"max_loss": config.max_loss, "allow_unjudged": True}
        try:
            exported = project.step(
                "export", key, Command("export", {"model": run, "output": file, "int8": True, **images}, keys), file
            )
        except TooLossy:
            console.say("int8 loses too much of this student, so the file is float.")
            exported = project.step("export", key, Command("export", {"model": run, "output": file}), file)
        timing = Command("compare", {"model": [file]}, {"only_time": True})
        latency = project.step("latency", key, timing)["models"][0]["latency_ms"]
        if latency > OVER_BUDGET * config.budget_ms:
            raise LogitcacheError(
                f"{file} takes {latency:.3g} ms in {exported['precision']}, which is over the budget, so "
                f"{config.output} is not written. Take that file, or give a lower --budget-ms for a smaller student."
            )
        chain = card.chain(config.output, choice, exported, latency) | taught.chain | card.about(photos)
        report, scores, changes = None, {}, {}
        if trained["validation_images"]:
            scored = {"data": photos.data} if has_labels else images
            report = run / "report.html"
            judging = Command("eval", {"model": file, **scored, "html": report}, photos.keys)
            scores = project.step("report", key, judging, report, lambda given: card.report(given, chain))
            if last and last["key"] != choice["key"] and (old := _run_of(config, last["key"]) / last["file"]).exists():
                before = project.step("last file", key, Command("eval", {"model": old, **scored}, photos.keys))
                changes = _changes(before, scores, config, file, comparable=last["asked"] == choice["asked"])
        if not config.output.exists() or config.output.read_bytes() != file.read_bytes():
            outputs.write(config.output, file.read_bytes())
        project.keep("shipped", key, choice | {"file": file.name})
        card.write(project, chain)
        return {
            **{"bytes": exported["bytes"], "student": choice["student"], "img_size": choice["size"]},
            **{"precision": exported["precision"], "latency_ms": latency, "report": report and str(report)},
            **{"top1": scores.get("top1"), "agreement": scores.get("agreement"), "changes": changes},
            "false_accepts": scores.get("false_accepts"),
        }


def _changes(
    before: dict[str, Any], now: dict[str, Any], config: BuildConfig, file: Path, comparable: bool
) -> dict[str, float]:
    """Raises if the new file is plainly worse at the same job."""
    old, new = students.score_of(before) or 0, students.score_of(now) or 0
    error = math.sqrt(sum(score * (100 - score) / each["images"] for score, each in ((old, before), (new, now))))
    then, by_class = (each["recall"] or each["precision"] or {} for each in (before, now))
    if comparable and then.keys() == by_class.keys() and old - new > max(2 * error, 1):
        raise LogitcacheError(
            f"The new file scores {new:.1f} and the last one {old:.1f}, so {config.output} stays as it is. The new one "
            f"is {file}. Look at its report, or give more --minutes to train it afresh."
        )
    return {name: value - then[name] for name, value in by_class.items() if name in then}
