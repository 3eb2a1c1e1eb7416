"""Makes an int8 file that is nearly as accurate as the float model, keeping some layers in float if it must."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from logitcache import console
from logitcache.config.shipping import ExportConfig
from logitcache.errors import ConfigError, LogitcacheError, counted, some
from logitcache.exporting.formats import Format
from logitcache.exporting.portable import Portable
from logitcache.models.int8_layers import Ranges
from logitcache.models.model import Model
from logitcache.models.output_kinds import Softmax
from logitcache.runtime.devices import Compute
from logitcache.scoring import metrics
from logitcache.scoring.forward import frozen
from logitcache.scoring.image_finder import ImageFinder, Images

BATCH = 32
PROOF_IMAGES = 8  # on which the file is compared with torch
UNLABELLED_IMAGES = 1024  # on which the loss is estimated where there are no labels


@dataclass(frozen=True)
class Comparison:
    """A file beside its float model, in percent and points."""

    images: int
    loss: float
    top1: float | None = None
    float_top1: float | None = None
    agreement: float | None = None
    map: float | None = None
    float_map: float | None = None

    def is_within(self, limit: float) -> bool:
        """One image is never held against a file, however few there are: that says nothing."""
        one_image = 100 / self.images if self.top1 is not None else 0
        return self.loss <= max(limit, one_image) + 1e-9

    def __str__(self) -> str:
        if self.map is not None:
            return f"mAP falls from {self.float_map:.2f} to {self.map:.2f} on {self.images:,} images"
        if self.top1 is not None:
            return f"top-1 falls from {self.float_top1:.2f} to {self.top1:.2f} on {self.images:,} images"
        return f"the estimated loss is {self.loss:.2f} points on {self.images:,} images with no labels"


class FloatBaseline:
    """Holds files against one float model, which runs only once."""

    def __init__(self, model: Model, images: Images, config: ExportConfig, compute: Compute) -> None:
        self._images = images if images.has_labels else images.first(UNLABELLED_IMAGES)
        self._labelled = images.has_labels
        self._config = config
        self._compute = compute
        if self._labelled:
            self._float = self._accuracy(model)
        else:
            self._float_outputs = self._outputs(model)

    def compare(self, file: Model) -> Comparison:
        if self._labelled:
            found = self._accuracy(file)
            loss = self._float.percent - found.percent
            return Comparison(found.images, loss, found.top1, self._float.top1, None, found.map, self._float.map)
        outputs, expected = self._outputs(file), self._float_outputs
        agreement = 100 * float((outputs.argmax(1) == expected.argmax(1)).float().mean())
        loss = file.output.estimated_loss(outputs, expected)
        return Comparison(len(outputs), loss, agreement=agreement if isinstance(file.output, Softmax) else None)

    def _accuracy(self, model: Model) -> metrics.Accuracy:
        return metrics.accuracy(model, self._images, self._config, self._compute, None)

    def _outputs(self, model: Model) -> Tensor:
        outputs = torch.cat(list(map(frozen(model, self._compute), self._images.batches(model, BATCH))))
        return nn.functional.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs  # one logit means two classes


@dataclass(frozen=True)
class Int8File:
    file: Model
    error: float
    float_layers: list[str]
    comparison: Comparison | None  # None for a model from `-c qat` when there are no images


def quantise(portable: Portable, kind: Format, finder: ImageFinder, config: ExportConfig, compute: Compute) -> Int8File:
    model, training = portable.model, finder.training()
    if training is None:
        if not portable.learnt_ranges:
            raise ConfigError("--int8 needs images to calibrate on; they need no labels. Give --cache or --data.")
        console.say("With no --cache or --data, the file's accuracy is not measured.")
        return Int8File(*portable.convert(kind, portable.learnt_ranges), [], None)

    calibration = training.first(config.calibration_images)
    batches = list(calibration.batches(model, BATCH))
    if ranges := portable.learnt_ranges:
        console.say(f"{model.name} has learnt its int8 ranges in training, and needs no calibration.")
    else:
        console.say(f"Calibrating on {len(calibration):,} {calibration.description}.")
        ranges = portable.graph.calibrate(batches)
    images = finder.held_out()
    if images is None:  # labels that it was trained on would flatter the model, so they are dropped
        images = training.first(UNLABELLED_IMAGES).without_labels()
    baseline = FloatBaseline(model, images, config, compute)

    def attempt(float_layers: list[str]) -> Int8File:
        rest = {name: each for name, each in ranges.items() if name not in float_layers}
        file, error = portable.convert(kind, rest, batches[0][:PROOF_IMAGES])
        return Int8File(file, error, [name.removeprefix("model.") for name in float_layers], baseline.compare(file))

    best = attempt([])
    assert best.comparison
    if best.comparison.is_within(config.max_loss):
        return best
    console.say(f"In int8 {best.comparison}, and max_loss is {config.max_loss:g}. Looking for sensitive layers.")
    tried = [best.comparison]
    order = _by_sensitivity(portable, ranges, batches[0])
    for count in _counts(len(order) // 2):
        found = attempt(order[:count])
        assert found.comparison
        console.say(f"With {counted(count, 'layer')} in float ({some(found.float_layers, 3)}), {found.comparison}.")
        if found.comparison.is_within(config.max_loss):
            return found
        tried.append(found.comparison)
    remedy = "Train it longer with `-c qat`" if portable.learnt_ranges else "Train it for int8 with `distill -c qat`"
    least = min(tried, key=lambda each: each.loss)
    raise LogitcacheError(
        f"{model.name} loses more than max_loss={config.max_loss:g} points in int8, even with up to half of its layers "
        f"in float: at best {least}. No file was written. {remedy}, or accept the loss with --set max_loss=POINTS."
    )


def _counts(most: int) -> list[int]:
    """Returns 1, 2, 4 and so on, and `most`."""
    return sorted({min(2**power, most) for power in range(most.bit_length() + 1)} - {0})


@torch.no_grad()
def _by_sensitivity(portable: Portable, ranges: Ranges, inputs: Tensor) -> list[str]:
    """Returns the layers by how far the outputs move when that one alone is int8, the furthest first."""
    expected, moved = portable.network(inputs), {}
    with console.Progress("trying each layer", len(ranges) * len(inputs)) as progress:
        for name in ranges:
            moved[name] = float((portable.graph.module({name: ranges[name]})(inputs) - expected).square().mean())
            progress.advance(len(inputs))
    return sorted(moved, key=moved.__getitem__, reverse=True)
