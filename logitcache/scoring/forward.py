"""Runs a frozen model over whole images, once."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from logitcache import console
from logitcache.config.runtime import RuntimeConfig
from logitcache.data.listing import Root
from logitcache.data.samples import Samples
from logitcache.errors import LogitcacheError
from logitcache.models.model import Model
from logitcache.models.teachers import ensemble
from logitcache.runtime.devices import Compute
from logitcache.scoring.inputs import Pictures


def frozen(model: Model, compute: Compute) -> Callable[[Tensor], Tensor]:
    """Returns a function from uint8 pictures to the model's outputs, in float32 on the device."""
    network = compute.place(model.network().eval())

    @torch.no_grad()
    def run(pictures: Tensor) -> Tensor:
        with compute.autocast():
            outputs = network(pictures.to(compute.device)).float()
        if not outputs.isfinite().all():
            cause = "Use --set precision=fp32" if compute.precision == "fp16" else "Its weights or its std are broken"
            raise LogitcacheError(f"{model.name} gave outputs that are not finite. {cause}.")
        return outputs

    return run


def batch_size(model: Model, config: RuntimeConfig, compute: Compute) -> int:
    return config.batch_size or ensemble.scoring_batch(model, compute.device)


def batches_of_outputs(
    model: Model, samples: Samples, roots: Sequence[Root], config: RuntimeConfig, compute: Compute, doing: str
) -> Iterator[tuple[range, Tensor]]:
    """Yields positions in `samples` with their outputs, on the CPU."""
    run, step = frozen(model, compute), batch_size(model, config, compute)
    positions = range(len(samples))
    parts = [positions[start : start + step] for start in positions[::step]]
    with console.Progress(doing, len(samples)) as progress:
        for part, pictures in zip(parts, Pictures(samples, roots, model).batches(parts)):
            yield part, run(pictures).cpu()
            progress.advance(len(part))


def outputs_on(
    model: Model, samples: Samples, roots: Sequence[Root], config: RuntimeConfig, compute: Compute, doing: str
) -> Tensor:
    return torch.cat([outputs for _, outputs in batches_of_outputs(model, samples, roots, config, compute, doing)])
