"""`predict`: ask a model what images show."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from logitcache import console
from logitcache.config.commands import PredictConfig
from logitcache.config.prompts import prompts_of
from logitcache.data import discovery
from logitcache.data.holdout import HeldOut
from logitcache.data.index import index
from logitcache.data.listing import Listing
from logitcache.data.samples import Samples
from logitcache.data.source import NOUNS, is_of
from logitcache.data.tags import cell_writer
from logitcache.errors import ConfigError, LogitcacheError
from logitcache.models import clips, hooks, loading, output_kinds, sigmoids
from logitcache.models.checkpoints.from_checkpoint import with_known_inputs
from logitcache.models.classes import catch_all, imagenet
from logitcache.models.model import Model
from logitcache.models.output_kinds import ClassScores
from logitcache.models.teachers import ensemble, zero_shot
from logitcache.models.teachers.borrowing import leaves_untouched
from logitcache.outputs import replacing, require_free
from logitcache.remote.url import is_location
from logitcache.runtime.devices import Compute
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.scoring import audible, class_shares, forward, voters
from logitcache.scoring.top1 import image_hashes
from logitcache.text import write_rows

KEPT_BESIDE_A_FILE = 10_000  # predictions

# From the model's outputs for some images, and those images' content hashes, to probabilities.
Classify = Callable[[Tensor, Tensor], Tensor]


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


@puts_back_settings
@leaves_untouched("model")
def predict(config: PredictConfig) -> PredictResult:
    """Holds one batch of images at a time, and writes `output` as it goes."""
    if config.output and config.output.suffix.lower() != ".csv":
        raise ConfigError(f"--output is a file that ends in .csv, unlike {config.output}. For JSON, add --json.")
    require_free(config, "output")
    compute = Compute.for_scoring(config)
    model, config = clips.for_data(with_known_inputs(loading.load(config.model)), config)
    listings, is_split = _listings(config)
    model = zero_shot.classifier(model, prompts_of(config), compute.device)
    listings = discovery.with_pixel_range(listings, config.pixel_range or model.notes.get("pixel_range"))
    found, roots = index(listings, config, hears=model.hears), discovery.roots_of(listings)
    if not len(found.samples):
        raise LogitcacheError(f"No {NOUNS[config.modality]} in {discovery.name_of(config.data)} can be decoded.")
    audible.require(model, found.samples, roots, config)
    if model.headless or config.neighbours or config.reference is not None:
        model = hooks.features_alone(model)
        images = voters.other_images(config, model, is_split) or (found.samples, roots)
        model = replace(model, notes={})  # its thresholds are its own head's
        kind = output_kinds.of_labels(images[0].is_tagged or config.lists_tags)
        names, classify = _by_neighbours(model, images, kind, config, compute)
    else:
        names = ensemble.examine(model)[0].named()
        model = catch_all.marked(model, names, config.other)
        kind = sigmoids.decide(config.task, [model], found.samples.is_tagged)
        zero_shot.require_thresholds(model, kind)
        classify = _by_head(kind)
        model = model.read_as(kind)
        class_shares.fit(model, found.samples, roots, config, compute)
    samples, topk = _in_order(found.samples), min(config.topk, len(names))
    hashes, compute = image_hashes(samples), forward.fastest(model, found.samples, roots, compute)
    thresholds = _thresholds(model, names) if kind.multi_label else None

    def stream() -> Iterator[Prediction]:
        for part, outputs in forward.batches_of_outputs(model, samples, roots, config, compute, "predicting"):
            probabilities = classify(outputs, hashes[part.start : part.stop])
            # A stable sort breaks ties as `eval` does.
            ranked, order = probabilities.sort(descending=True, stable=True)
            for row, (own, places) in enumerate(zip(ranked[:, :topk].tolist(), order[:, :topk].tolist())):
                tags = None
                if thresholds is not None:
                    tags = [names[place] for place in order[row][ranked[row] >= thresholds[order[row]]].tolist()]
                yield Prediction(samples.keys[part[row]], [names[place] for place in places], own, tags)

    tag_names = names if kind.multi_label else []
    predictions = _write(config.output, stream(), topk, tag_names) if config.output else list(stream())
    predicted = {name for prediction in predictions for name in prediction.classes}
    return PredictResult(
        predictions=predictions,
        images=len(samples),
        skipped=list(found.skipped),
        output=str(config.output) if config.output else None,
        descriptions={name: text for name in sorted(predicted) if (text := imagenet.description(name))},
    )


def _listings(config: PredictConfig) -> tuple[list[Listing], bool]:
    """The images, and whether they are the validation part of split data."""
    data = config.data
    if is_location(data) and is_of(config.modality, data.name) and data.is_file():
        return [discovery.one_image(data, config)], False
    found = discovery.find_to_predict(data, config)
    discovery.require_images(found.listings, data)
    discovery.warn_of_unused(config, found.listings, [data, config.reference])
    if found.has_validation:
        console.say(
            f"{discovery.name_of(data)} is split, so this is about its validation part. Name another to get that."
        )
    return found.listings, found.has_validation


def _in_order(samples: Samples) -> Samples:
    places = list(zip(samples.rows["origin"].tolist(), samples.rows["offset"].clip(min=-1).tolist(), samples.keys))
    return samples.take(np.array(sorted(range(len(places)), key=places.__getitem__)))


def _by_head(kind: ClassScores) -> Classify:
    return lambda logits, _: kind.probabilities(logits)


def _thresholds(model: Model, names: list[str]) -> Tensor:
    stated = sigmoids.thresholds(model, names)
    level = "50%" if stated is None else "the threshold that its validation chose"
    console.say(f"Each class is judged on its own, and is one of the tags from {level}.")
    return torch.full((len(names),), 0.5) if stated is None else stated


def _by_neighbours(
    model: Model, images: HeldOut, kind: ClassScores, config: PredictConfig, compute: Compute
) -> tuple[list[str], Classify]:
    """The labelled ones among `images` vote."""
    samples, roots = voters.labelled(images[0]), images[1]
    if len(samples) < 2:
        if zero_shot.reads_text(model):
            raise ConfigError(zero_shot.ask_for_names(model))
        raise ConfigError(
            f"Without a classifier, {model.name} needs labelled images that vote: --set reference=DATA. "
            "Or give it a head with `logitcache train -c probe`."
        )
    if zero_shot.reads_text(model):
        console.say(zero_shot.ask_for_names(model))
    count = min(config.neighbours or voters.NEIGHBOURS, len(samples))
    console.say(f"Predicting by a vote of the {count} nearest among {len(samples):,} labelled images.")
    features = forward.outputs_on(model, samples, roots, config, compute, "embedding")
    vote, own = (voters.TagVote if kind.multi_label else voters.Vote)(samples, features, count), image_hashes(samples)
    return samples.classes, lambda outputs, hashes: vote.probabilities(outputs, hashes[:, None] == own)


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
