"""Finishes a student's catch-all class in its last layer, so that every exported file has the result in its graph."""

import math

import torch
from torch import Tensor, nn

from logitcache import console
from logitcache.models import hooks
from logitcache.models.classes.catch_all import threshold
from logitcache.models.model import Model
from logitcache.training import floor, logistic
from logitcache.training.evaluator import Evaluator

EMPTY_PICTURES, REAL_VIEWS = 384, 768
LEAD = 6.0  # of the catch-all's logit on a picture of nothing. It leaves room for int8 and for the threshold
PENALTY = 1e-4


def fit(model: Model, evaluator: Evaluator) -> None:
    """In place, and alike on all ranks."""
    assert evaluator.catch_all
    evaluator.compute.place(model.module).eval()
    if not (heads := floor.linear_heads(model)):
        console.warn(f"{model.name} does not end in a plain linear layer, so its catch-all class gets no threshold.")
        return
    other, loss = evaluator.catch_all

    def add(weight: Tensor | float, bias: Tensor | float) -> None:
        for layer in heads.values():
            layer.weight.data[other] += torch.as_tensor(weight).to(layer.weight).view(-1, *layer.weight.shape[2:])
            layer.bias.data[other] += float(bias)

    add(0, _threshold(model, evaluator, other, loss))
    add(*evaluator.world.broadcast(_for_empty_pictures(model, list(heads), evaluator, other)))
    add(0, _threshold(model, evaluator, other, loss))


@torch.no_grad()
def _threshold(model: Model, evaluator: Evaluator, other: int, loss: float) -> float:
    if evaluator.validation is None:
        return 0.0
    (inputs, expected), world, device = evaluator.validation.expected, evaluator.world, evaluator.compute.device
    shared = inputs.share(model.network().to(device), world, evaluator.batch_size, "fitting the threshold", device)
    parts = [logits for own in world.gather([logits.float().cpu() for _, logits in shared]) for logits in own]
    return threshold(torch.cat(parts), expected, other, loss)


def _for_empty_pictures(model: Model, heads: list[str], evaluator: Evaluator, other: int) -> tuple[Tensor, Tensor]:
    """The weight and bias that raise the catch-all's logit for pictures of nothing, and leave it alone for photos."""

    @torch.no_grad()
    def run(inputs: Tensor) -> tuple[Tensor, Tensor]:
        with hooks.watching(model.module, heads) as seen:
            logits = model.module(inputs).float().cpu()
        return hooks.features(seen, heads).float().cpu(), logits

    device, sampler = evaluator.compute.device, evaluator.sampler
    front, pictures = model.front().to(device), empty_pictures(EMPTY_PICTURES, model.size, seed=0)
    empty, logits = map(torch.cat, zip(*(run(front(part.to(device))) for part in pictures.split(evaluator.batch_size))))
    views = evaluator.first_views(model, math.ceil(REAL_VIEWS / sampler.batch_size))
    real = torch.cat([run(part)[0] for part in views])
    lead = logits[:, other] - logits.index_fill(1, torch.tensor([other]), -torch.inf).amax(1)
    inputs = logistic.Standardised(torch.cat([empty, real]))

    def loss(rows: Tensor) -> Tensor:
        on_empty, on_real = (inputs.features @ rows[0]).split([len(empty), len(real)])
        return (LEAD - lead - on_empty).relu().square().mean() + on_real.square().mean()

    weight, bias = inputs.weight_and_bias(logistic.minimise(loss, PENALTY, torch.zeros(1, inputs.features.shape[1])))
    return weight[0], bias[0]


def empty_pictures(count: int, size: tuple[int, int], seed: int) -> Tensor:
    """uint8: plain colours, and noise of any grain and strength. Every third is grey; black and white come first."""
    generator, pictures = torch.Generator().manual_seed(seed), []
    for number in range(count):
        channels = 1 if number % 3 == 0 else 3
        colour, (strength, grain) = torch.rand(channels, 1, 1, generator=generator), torch.rand(2, generator=generator)
        cells = [max(1, round(side / 4 ** float(grain.square()))) for side in size]
        noise = nn.functional.interpolate(torch.randn(1, channels, *cells, generator=generator), size, mode="bilinear")
        picture = colour.lerp(torch.tensor(0.5), strength) + noise[0] * strength**2 / 2 if number % 2 else colour
        pictures.append(torch.as_tensor(float(number) if number < 2 else picture).expand(3, *size))
    return (torch.stack(pictures).clamp(0, 1) * 255).round().to(torch.uint8)
