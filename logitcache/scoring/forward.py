"""Runs a frozen model or a teacher over whole samples, once."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from logitcache import console
from logitcache.config.runtime import RuntimeConfig
from logitcache.data.listing import Root
from logitcache.data.samples import Samples
from logitcache.errors import LogitcacheError
from logitcache.models import arithmetic
from logitcache.models.model import Model
from logitcache.models.teachers import ensemble
from logitcache.runtime.devices import Compute
from logitcache.scoring import pooling
from logitcache.scoring.inputs import Parts, Pictures
from logitcache.targets.kind import TeacherOutput

TEACHER_CLIPS = 16  # at a time
MANY_IMAGES = 200


def frozen(model: Model, compute: Compute) -> Callable[[Tensor], Tensor]:
    """Returns a function from uint8 pictures to the model's outputs, in float32 on the device."""
    cast = arithmetic.converted(model, compute)
    network = compute.place((cast or model).network().eval())

    @torch.no_grad()
    def run(pictures: Tensor) -> Tensor:
        with contextlib.nullcontext() if cast else compute.autocast():
            outputs = network(pictures.to(compute.device)).float()
        if not outputs.isfinite().all():
            cause = "Use --set precision=fp32" if compute.precision == "fp16" else "Its weights or its std are broken"
            raise LogitcacheError(f"{model.name} gave outputs that are not finite. {cause}.")
        return outputs

    return run


def fastest(model: Model, samples: Samples, roots: Sequence[Root], compute: Compute) -> Compute:
    """Settles `precision=auto` for one pass over these samples. It is fp32 unless the pass is long enough to matter."""
    is_open = compute.choices and len(samples) >= MANY_IMAGES
    if not is_open or (work := arithmetic.work_of([model])).macs < arithmetic.DEAR_MACS:
        return compute.preferring("fp32")
    few = samples.take(np.arange(arithmetic.TRIAL_IMAGES))

    def answers(option: Compute) -> TeacherOutput:
        return model.output.as_teacher(outputs_on(model, few, roots, RuntimeConfig(), option, "trying"))

    chosen = arithmetic.first_faithful(arithmetic.candidates(work, compute), model.output, answers)
    if chosen.precision != "fp32":
        console.say(f"{model.name} runs in {chosen.precision}, which is faster here. --set precision=fp32 is exact.")
    return chosen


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
        for part, outputs in zip(parts, Pictures(samples, roots, model).outputs(run, parts, step)):
            yield part, outputs.cpu()
            progress.advance(len(part))


def outputs_on(
    model: Model, samples: Samples, roots: Sequence[Root], config: RuntimeConfig, compute: Compute, doing: str
) -> Tensor:
    return torch.cat([outputs for _, outputs in batches_of_outputs(model, samples, roots, config, compute, doing)])


def teacher_outputs(
    teacher: ensemble.Ensemble, samples: Samples, roots: Sequence[Root], parts: Parts, mirrored: bool = False
) -> Iterator[TeacherOutput]:
    """For each part, what the teacher says about its whole, unaugmented samples."""
    # All members must get the same clips, and those depend on how the outputs are read.
    by_spec = {model.spec: replace(model, output=teacher.kind) for model in teacher.models}
    inputs = [Pictures(samples, roots, by_spec[spec]) for spec in teacher.specs]
    batches = zip(*(each.inputs(parts, TEACHER_CLIPS) for each in inputs))
    answers = (teacher.finite([part.flip(-1) if mirrored else part for part in batch]) for batch in batches)
    first = by_spec[teacher.specs[0]]
    if not first.clip:
        yield from answers
        return
    joined = (torch.cat([part for part in (each.logits, each.embeddings) if part is not None], 1) for each in answers)
    for pooled in pooling.by_file(joined, inputs[0].counts(parts)):
        classes = pooled.means.shape[1] - teacher.embedding_size
        logits = teacher.kind.normalized(pooled.for_model(first)[:, :classes]) if classes else None
        yield teacher.kind.teacher_output(logits, pooled.means[:, classes:] if teacher.embedding_size else None)
