"""Makes an int8 file that is nearly as accurate as the float model, keeping some layers in float if it must."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from logitcache import console
from logitcache.config.shipping import ExportConfig
from logitcache.data.learnt import OnlyLearntImages
from logitcache.errors import ConfigError, LogitcacheError, counted, some
from logitcache.exporting.formats import Format
from logitcache.exporting.judging import Answers, Judge, Verdict, by_turns, two_or_more
from logitcache.exporting.portable import Portable
from logitcache.models.int8_layers import Ranges
from logitcache.models.model import Model
from logitcache.replay import open_cache
from logitcache.runtime.devices import Compute
from logitcache.scoring.image_finder import ImageFinder, Images

BATCH = 32
PROOF_IMAGES = 8  # on which the file is compared with torch
SENSING = 16  # images by which the layers are ranked
SIMULATED = 8  # images at a time
HOPELESS = 2


class TooLossy(LogitcacheError):
    """No int8 file is within `max_loss`."""


@dataclass(frozen=True)
class Int8File:
    file: Model
    error: float
    float_layers: list[str]
    verdict: Verdict | None  # None for a model from `-c qat` when there are no images


def quantise(portable: Portable, kind: Format, finder: ImageFinder, config: ExportConfig, compute: Compute) -> Int8File:
    model, training = portable.model, finder.training()
    if training is None:
        if not portable.learnt_ranges:
            raise ConfigError("--int8 needs images to calibrate on; they need no labels. Give --cache or --data.")
        if not config.allow_unjudged:
            raise ConfigError("int8 is judged on images. Give --cache or --data; or --set allow_unjudged=true")
        return Int8File(*portable.convert(kind, portable.learnt_ranges), [], None)

    held_out = None
    with contextlib.suppress(OnlyLearntImages):  # their labels would flatter, but the float model's answers serve
        held_out = finder.held_out()
    if held_out and finder.store and config.cache is not None and not config.class_map:
        is_labelled = held_out.samples.labelled(open_cache.label_index(finder.store.manifest)).all()
        held_out = held_out if is_labelled else held_out.without_labels()  # as a pile's subfolders are no classes
    answers = Answers(model, [training, *_beyond(training, held_out)], compute)
    judge = Judge(model, answers, held_out, config, compute)
    if not config.allow_unjudged:
        judge.require_enough()
    batches = _calibration(model, answers, config.calibration_images)
    if ranges := portable.learnt_ranges:
        console.say(f"{model.name} has learnt its int8 ranges in training, and needs no calibration.")
    else:
        console.say(f"Calibrating on {sum(map(len, batches)):,} {training.description}, with the classes taking turns.")
        ranges = portable.graph.calibrate(batches)

    inputs = torch.cat(batches)
    expected = _outputs(portable.network, inputs)
    tried: list[Verdict] = []
    most = len(ranges) // 2
    for float_layers in _ever_more(portable, ranges, batches[0], most):
        rest = {name: each for name, each in ranges.items() if name not in float_layers}
        names = [name.removeprefix("model.") for name in float_layers]
        which = f"With {counted(len(names), 'layer')} in float ({some(names, 3)})" if names else "In int8"
        if len(names) < most and (guess := _hopeless(portable, rest, inputs, expected, config.max_loss)):
            console.say(f"{which} it would lose about {guess:.0f} points, and max_loss is {config.max_loss:g}.")
            continue
        file, error = portable.convert(kind, rest, inputs[:PROOF_IMAGES])
        if not (verdict := judge(file)).faults:
            return Int8File(file, error, names, verdict)
        console.say(f"{which} {verdict}, and max_loss is {config.max_loss:g}.")
        tried.append(verdict)
    remedy = "Train it longer with `-c qat`" if portable.learnt_ranges else "Train it for int8 with `distill -c qat`"
    least = min(tried, key=lambda each: each.excess)
    raise TooLossy(
        f"{model.name} loses more than max_loss={config.max_loss:g} points in int8, even with up to half of its layers "
        f"in float: at best {least}. No file was written. {remedy}, or accept the loss with --set max_loss=POINTS."
    )


def _hopeless(portable: Portable, ranges: Ranges, inputs: Tensor, expected: Tensor, max_loss: float) -> float | None:
    """The loss in torch's simulation, if it is far too large. Converting would take much longer."""
    simulation = portable.graph.simulation(ranges)
    for count, caution in ((BATCH, 2), (len(inputs), 1)):
        guess = portable.model.output.estimated_loss(_outputs(simulation, inputs[:count]), expected[:count])
        if guess > caution * HOPELESS * (max_loss + 0.5):
            return guess
    return None


def _beyond(training: Images, held_out: Images | None) -> list[Images]:
    if held_out is None:
        return []
    others = held_out.samples.take(~np.isin(held_out.samples.rows["hash"], training.samples.rows["hash"]))
    return [replace(held_out, samples=others)] if len(others) else []


def _calibration(model: Model, answers: Answers, count: int) -> list[Tensor]:
    """Each batch has all the classes that it can hold, so that a rare one's extremes are not averaged away.

    Only a class with no training image takes held-out ones.
    """
    training = len(answers.parts[0])
    by_class = [own[own < training] if own[0] < training else own for own in answers.by_class()]
    distinct, places = np.unique(by_turns(by_class, min(count, training), repeat=True), return_inverse=True)
    inputs = torch.cat([batch for part in answers.take(distinct) for batch in part.batches(model, BATCH)])
    return list(inputs[places].split(BATCH))


@torch.no_grad()
def _outputs(network: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    return two_or_more(torch.cat([network(part) for part in inputs.split(SIMULATED)]))


def _ever_more(portable: Portable, ranges: Ranges, inputs: Tensor, most: int) -> Iterator[list[str]]:
    """No layer; and then the most sensitive 1, 2, 4 and so on, up to `most`."""
    yield []
    order = _by_sensitivity(portable, ranges, inputs[:SENSING])
    yield from (
        order[:count] for count in sorted({min(2**power, most) for power in range(most.bit_length() + 1)} - {0})
    )


@torch.no_grad()
def _by_sensitivity(portable: Portable, ranges: Ranges, inputs: Tensor) -> list[str]:
    """Returns the layers by how far the outputs move when that one alone is int8, the furthest first."""
    expected, moved = portable.network(inputs), {}
    with console.Progress("trying each layer", len(ranges) * len(inputs)) as progress:
        for name in ranges:
            moved[name] = float((portable.graph.simulation({name: ranges[name]})(inputs) - expected).square().mean())
            progress.advance(len(inputs))
    return sorted(moved, key=moved.__getitem__, reverse=True)
