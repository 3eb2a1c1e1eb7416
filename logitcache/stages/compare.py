"""`compare`: accuracy against latency, size and MACs, for picking a model that fits a device."""

import functools
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from logitcache import console, outputs
from logitcache.config.shipping import CompareConfig
from logitcache.errors import ConfigError
from logitcache.exporting import formats, latency, quantising
from logitcache.exporting.portable import Portable
from logitcache.exporting.ranking import Candidate, CompareResult, ranked
from logitcache.models import clips, loading
from logitcache.models.checkpoints.from_checkpoint import with_known_inputs
from logitcache.models.formats import exported
from logitcache.models.model import Model
from logitcache.models.teachers.borrowing import leaves_untouched
from logitcache.report import comparison
from logitcache.runtime.devices import Compute
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.scoring import metrics
from logitcache.scoring.image_finder import ImageFinder

TRAINING_IMAGES = 1024  # on which agreement is measured when no image is held out
CALIBRATION_IMAGES = 256


@puts_back_settings
@leaves_untouched("model", "teacher")
def compare(config: CompareConfig) -> CompareResult:
    outputs.require_free(config, "html")
    compute = Compute.for_scoring(config)
    specs = [each for spec in config.model for each in _runs_in(spec)]
    models, config = clips.all_for_data([with_known_inputs(loading.load(spec)) for spec in specs], config)
    models = [m if isinstance(m.module, exported.Network) else clips.resized(m, config.img_size) for m in models]
    finder = ImageFinder(config, specs, models)
    images = None if config.only_time else finder.held_out()
    lacks_images = images is None and not config.only_time and not any(model.headless for model in models)
    if lacks_images and (training := finder.training()):
        if not config.score_learnt:
            raise ConfigError(
                "No image is held out, and agreement on training images would flatter the models. Give --data with "
                "other images, which need no labels. For the training score: --set score_learnt=true"
            )
        images = training.first(TRAINING_IMAGES).without_labels()
    answers = metrics.ask_teacher(images, finder, config, compute) if images and not images.has_labels else None
    _warn_of_unused(config, models, answers is not None)

    shipped = [_as_shipped(model, config, finder) for model in models]
    scores: list[dict[str, Any]] = []
    for model, file in zip(models, shipped):
        # A float file is proved to compute what torch does, and torch can use the GPU.
        scored = file if exported.runtime_of(file).metadata.get("precision") == "int8" else model
        if answers:
            scores.append(answers.agreement(scored, compute, config.batch_size))
        elif images:
            scores.append(asdict(metrics.accuracy(scored, images, config, compute, config.batch_size)))
        else:
            scores.append({})
    if len({each.get("map") is None for each in scores}) > 1:
        raise ConfigError(
            "Only some of these models are multi-label. Score all alike with --set task=single or multilabel."
        )
    if len({each.get("images") for each in scores}) > 1:
        counts = ", ".join(f"{model.name} {each['images']:,}" for model, each in zip(models, scores))
        raise ConfigError(
            f"These models know different classes, so they would be ranked on different images: {counts}. "
            "Give --data with only the classes that all of them have."
        )

    threads = config.threads or 1
    calls = [_one_call(file, threads) for file in shipped]
    times, clock = latency.on_this_machine(calls, config.timing_seconds, threads)
    candidates = [_candidate(*each) for each in zip(specs, shipped, times, scores)]
    scored_on: str | None
    if answers:
        count, scored_on = len(answers.answers), answers.images.description
    else:
        count, scored_on = (scores[0]["images"], images.description) if images else (0, None)
    result = replace(ranked(candidates, config.budget_ms, count, scored_on, threads, latency.processor()), clock=clock)
    if config.html:
        outputs.write(config.html, comparison.page(result))
    return result


def _runs_in(spec: Any) -> list[Any]:
    """The folder of several students stands for each of its runs."""
    if not isinstance(spec, str | os.PathLike) or loading.split_path(os.fspath(spec))[1] is not None:
        return [spec]
    return [str(path.parents[1]) for path in sorted(Path(os.path.expanduser(spec)).glob("*/model/config.json"))] or [
        spec
    ]


def _warn_of_unused(config: CompareConfig, models: Sequence[Model], by_agreement: bool) -> None:
    if config.teacher and not by_agreement:
        console.warn("--teacher has no effect: it is for images with no labels. To score it, give it as a --model.")
    if config.cache is not None and config.data is not None and not by_agreement:
        console.warn("--cache has no effect, since --data has labels.")
    if "format" in config.model_fields_set and all(isinstance(model.module, exported.Network) for model in models):
        console.warn("--format has no effect: each exported file runs in its own runtime.")


def _as_shipped(model: Model, config: CompareConfig, finder: ImageFinder) -> Model:
    """Returns the file that `export` would write: in int8 if that is asked for or trained for."""
    if isinstance(model.module, exported.Network):
        return model
    kind = formats.BY_SUFFIX[f".{config.format}"]
    kind.require()
    console.say(f"Converting {model.name} for {kind.runtime.title}.")
    portable = Portable(model)
    ranges = portable.learnt_ranges
    if config.int8 and not ranges:
        images = None if config.only_time else finder.training()  # for timing, any ranges serve
        batches = images.first(CALIBRATION_IMAGES).batches(model, quantising.BATCH) if images else [portable.examples]
        ranges = portable.graph.calibrate(batches)
    return portable.convert(kind, ranges)[0]


def _one_call(file: Model, threads: int) -> Any:
    runtime = type(exported.runtime_of(file))(exported.bytes_of(file), threads)
    return functools.partial(runtime.one, file.example().contiguous().numpy())


def _candidate(spec: Any, file: Model, time: latency.Latency, scores: dict[str, Any]) -> Candidate:
    runtime = exported.runtime_of(file)
    return Candidate(
        model=os.fspath(spec) if isinstance(spec, str | os.PathLike) else file.name,
        top1=scores.get("top1"),
        map=scores.get("map"),
        agreement=scores.get("agreement"),
        false_accepts=scores.get("false_accepts"),
        latency_ms=time.median,
        quartiles_ms=time.quartiles,
        calls=time.calls,
        bytes=len(exported.bytes_of(file)),
        macs=runtime.metadata.get("macs"),
        runtime=runtime.title,
        precision=runtime.metadata.get("precision", "float"),
        img_size=file.size,
    )
