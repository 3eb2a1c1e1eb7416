"""`predict`: ask a model what images show."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from logitcache.config.commands import PredictConfig
from logitcache.data.tags import cell_writer
from logitcache.errors import ConfigError
from logitcache.models.classes import imagenet
from logitcache.outputs import replacing, require_free
from logitcache.stages.predict import from_file
from logitcache.stages.predict.answers import Answers, find
from logitcache.text import write_rows

KEPT_BESIDE_A_FILE = 10_000  # predictions


@dataclass(frozen=True)
class Prediction:
    key: str
    """The image's path within the data."""
    classes: list[str]
    """The likeliest first."""
    probabilities: list[float]
    tags: list[str] | None = None
    """Of a multi-label model: all the classes that reach their thresholds, the likeliest first."""


@dataclass(frozen=True)
class PredictResult:
    predictions: list[Prediction]
    """Files come by name, and the images of an archive or a sequence in its order. With `output`, the first 10,000."""
    images: int
    skipped: list[str]
    """Keys of the files that cannot be decoded."""
    output: str | None
    descriptions: dict[str, str]
    """English names for the WordNet ids among the predicted classes."""


def predict(config: PredictConfig) -> PredictResult:
    """Holds one batch of images at a time, and writes `output` as it goes."""
    if config.output and config.output.suffix.lower() != ".csv":
        raise ConfigError(f"--output is a file that ends in .csv, unlike {config.output}. For JSON, add --json.")
    require_free(config, "output")
    images = None
    if file := from_file.opened(config):
        images = find(config, file.metadata.get("pixel_range"))
        if not images.samples.is_tagged:
            return _ranked(config, from_file.answers(config, file, images))
    from logitcache.stages.predict import from_network

    return from_network.answered(config, images, functools.partial(_ranked, config))


def _ranked(config: PredictConfig, answers: Answers) -> PredictResult:
    names, samples, thresholds = answers.names, answers.images.samples, answers.thresholds
    topk = min(config.topk, len(names))

    def stream() -> Iterator[Prediction]:
        rows = (row for batch in answers.probabilities for row in batch)
        for row, key in zip(rows, samples.keys):
            order = np.argsort(-row, kind="stable")  # which breaks ties as `eval` does
            tags = None if thresholds is None else [names[place] for place in order[(row >= thresholds)[order]]]
            yield Prediction(key, [names[place] for place in order[:topk]], row[order[:topk]].tolist(), tags)

    tag_names = [] if thresholds is None else names
    predictions = _write(config.output, stream(), topk, tag_names) if config.output else list(stream())
    predicted = {name for prediction in predictions for name in prediction.classes}
    return PredictResult(
        predictions=predictions,
        images=len(samples),
        skipped=answers.images.skipped,
        output=str(config.output) if config.output else None,
        descriptions={name: text for name in sorted(predicted) if (text := imagenet.description(name))},
    )


def _write(path: Path, predictions: Iterator[Prediction], topk: int, tag_names: list[str]) -> list[Prediction]:
    """Returns the first of them. `tag_names` are the classes of a multi-label model."""
    kept: list[Prediction] = []
    tag_cell = cell_writer(tag_names)

    def rows() -> Iterator[list[str | float]]:
        for prediction in predictions:
            if len(kept) < KEPT_BESIDE_A_FILE:
                kept.append(prediction)
            pairs = zip(prediction.classes, prediction.probabilities)
            tags = [] if prediction.tags is None else [tag_cell(prediction.tags)]
            yield [prediction.key, *tags, *(cell for pair in pairs for cell in pair)]

    suffixes = ["", *(f"_{rank}" for rank in range(2, topk + 1))]
    titles = [title + end for end in suffixes for title in ("prediction", "confidence")]
    with replacing(path) as scratch:
        write_rows(scratch, ["path", "tags", *titles] if tag_names else ["path", *titles], rows())
    return kept
