"""Fits a pretrained student's head on its frozen features. That is the floor, which training has to beat.

A random head's first gradients would damage the features (Kumar et al., 2022).
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logitcache import console
from logitcache.models import fronts, hooks
from logitcache.models.model import Model
from logitcache.replay import order
from logitcache.replay.batch import Batch
from logitcache.replay.pairing import Views
from logitcache.replay.plan import Window
from logitcache.replay.train_data import TrainData
from logitcache.runtime.devices import Compute
from logitcache.runtime.ranks import World
from logitcache.targets.kind import TeacherOutput
from logitcache.training import logistic
from logitcache.training.batches.sampler import BatchSampler
from logitcache.training.methods.kl import KL
from logitcache.training.methods.parts.contract import Setup
from logitcache.training.step.student_loss import TargetSource
from logitcache.training.tasks import Task

FEWEST_STORED_VIEWS = 2048  # augmented ones say less than whole images, so a few images give several each
MOST_VIEWS = 10_000
MOST_CLASSES = 2000  # more would leave each class under five views
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003)  # on the summed loss
UNTESTED_PENALTY = 0.1
FEWEST_TESTED = 10

Loss = Callable[[Tensor], Tensor]  # from logits to their mean loss


def fit_head(
    model: Model,
    task: Task,
    label_weight: float,
    source: TargetSource,
    sampler: BatchSampler,
    compute: Compute,
    world: World,
) -> bool:
    """Changes the head in place, alike on all ranks. Returns False for a model with no plain linear head."""
    heads = linear_heads(model)
    if not heads or len(model.classes or ()) > MOST_CLASSES:
        return False
    compute.place(model.module)
    mine = list(_frozen_pass(model, heads, source, sampler, compute, world))
    parts = [part for each in world.gather(mine) for part in each]
    features, logits, taught, *facts = (torch.cat(column).to(compute.device) for column in zip(*(p[1] for p in parts)))
    batch, task = parts[0][0].with_tensors(facts), task.to(compute.device)
    kl = KL(KL.Config(), Setup(model, temperature=source.temperature))

    def loss_on(chosen: Tensor) -> Loss:
        own = batch.map(lambda tensor: tensor[chosen])
        teacher = model.output.as_teacher(taught[chosen]) if source.objective else TeacherOutput()
        weights = source.weight * task.view_weights(own, teacher)

        def loss(outputs: Tensor) -> Tensor:
            each = label_weight * task.label_loss(outputs, own) if label_weight else 0
            return (each + (weights * kl.loss(outputs, teacher, own) if source.objective else 0)).mean()  # type: ignore[union-attr]

        return loss

    everything = torch.ones_like(batch.samples, dtype=torch.bool)
    # A head that knows these classes is only corrected. One that does not is forgotten.
    keeps = bool(loss_on(everything)(logits) < loss_on(everything)(torch.zeros_like(logits)))
    fitted = _regression(features, logits * keeps, loss_on, tested=batch.samples % 5 == 0)
    weight, bias = world.broadcast([tensor.cpu() for tensor in fitted])
    with torch.no_grad():
        for layer in heads.values():
            layer.weight.mul_(keeps).add_(weight.to(compute.device).view_as(layer.weight))
            layer.bias.mul_(keeps).add_(bias.to(compute.device))
    return True


def linear_heads(model: Model) -> dict[str, Any]:
    """The last layer of each classifier, by name; none unless their mean is the model's output."""
    heads: dict[str, Any] = {}
    for name in hooks.classifiers(model.module) if model.classes else ():
        layers = model.module.get_submodule(name).named_modules(prefix=name)
        heads |= [pair for pair in layers if isinstance(pair[1], nn.Linear | nn.Conv2d)][-1:]
    with hooks.watching(model.module, heads) as seen:
        expected = model.try_on(model.example())
    for name, layer in heads.items():
        is_trained = layer.bias is not None and layer.weight.requires_grad
        if name not in seen or not is_trained or seen[name][1][0].numel() != expected.shape[1]:
            return {}
    outputs = [seen[name][1].flatten(1).float().cpu() for name in heads]
    return heads if outputs and torch.allclose(torch.cat(outputs).mean(0), expected[0], atol=1e-4) else {}


def _views(data: TrainData) -> tuple[TrainData, Views]:
    """Whole images, unless the targets belong to stored views."""
    count, epochs = min(len(data.loader.samples), MOST_VIEWS), data.epochs[:1]
    if data.loader.store is None:
        data = replace(data, loader=data.loader.with_recipe(data.loader.recipe.plain()))
    else:
        epochs = data.epochs[: -(-FEWEST_STORED_VIEWS // count)]
    views = Views.join([Views.of(epoch, np.arange(count)) for epoch in epochs])
    return data, views[data.usable(views)]


@torch.no_grad()
def _frozen_pass(
    model: Model, heads: dict[str, Any], source: TargetSource, sampler: BatchSampler, compute: Compute, world: World
) -> Iterator[tuple[Batch, list[Tensor]]]:
    """Each of this rank's batches without its pixels; and its features, logits, teacher's logits and own tensors."""
    data, views = _views(sampler.data)
    size, specs = max(1, min(sampler.batch_size // world.size, 32)), (model.spec, *source.specs)
    starts = range(0, len(views), size)
    starts = starts[order.share(len(starts), world.rank, world.size)]
    windows = (Window([views[start : start + size]], specs) for start in starts)
    network = model.network().to(compute.device).eval()
    with console.Progress("fitting the head", len(views) // world.size) as progress:
        for rendered in data.loader.batches(windows, replace(compute.worker_options, pinned=False)):
            batch = rendered.to(compute.device)
            with compute.autocast(), hooks.watching(model.module, heads) as seen:
                logits = network(batch.images).float()
            features = fronts.pooled(hooks.features(seen, list(heads)).float(), len(batch))
            taught = source.output(batch, ()).logits if source.objective else None
            bare = replace(rendered, images=torch.empty(len(batch), 0), other_images=[], records={}, targets=None)
            tensors = [features, logits, logits if taught is None else taught]
            yield bare, [*(tensor.cpu() for tensor in tensors), *bare.tensors()]
            progress.advance(len(batch))


def _regression(
    features: Tensor, prior: Tensor, loss_on: Callable[[Tensor], Loss], tested: Tensor
) -> tuple[Tensor, Tensor]:
    """The weight and bias to add to `prior`. The penalty is the best for the `tested` views, if they are left out."""
    inputs = logistic.Standardised(features)

    def solve(chosen: Tensor, penalty: float, start: Tensor) -> Tensor:
        loss, own, offset = loss_on(chosen), inputs.features[chosen], prior[chosen]
        return logistic.minimise(lambda rows: loss(offset + own @ rows.T), penalty / len(own), start)

    rows, penalty, lowest = features.new_zeros(prior.shape[1], inputs.features.shape[1]), UNTESTED_PENALTY, torch.inf
    for candidate in PENALTIES if FEWEST_TESTED <= tested.sum() < len(tested) else ():
        trial = solve(~tested, candidate, rows)
        if (loss := float(loss_on(tested)(prior[tested] + inputs.features[tested] @ trial.T))) >= lowest:
            break
        rows, penalty, lowest = trial, candidate, loss
    return inputs.weight_and_bias(solve(torch.ones_like(tested), penalty, rows))
