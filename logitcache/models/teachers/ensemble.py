"""Runs one teacher, or the mean of several, on views."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logitcache.cache.manifest import TeacherInfo
from logitcache.config.teacher import TeacherConfig
from logitcache.errors import ConfigError, LogitcacheError
from logitcache.models import activations, arithmetic, fronts, hooks, weights
from logitcache.models.classes import imagenet
from logitcache.models.classes.matching import Outputs
from logitcache.models.formats import onnx
from logitcache.models.model import Model
from logitcache.models.output_kinds import ClassScores, Projection
from logitcache.models.teachers import fuse_bn
from logitcache.runtime.devices import Compute, cpu_kernels
from logitcache.targets.kind import TeacherOutput
from logitcache.targets.topk_softmax import unit_head

# Pixels per forward pass and thread on a CPU: a small batch keeps the activations in the processor's cache.
CPU_PIXELS = 4 * 224 * 224
CPU_SMALL_BATCH = 64  # for small views, where re-reading the weights costs more than the activations
MAX_FILLED_BATCH = 32
ACCELERATOR_PIXELS = 256 * 224 * 224


def micro_batch(size: tuple[int, int], device: torch.device, pictures: int = 1) -> int:
    """For views that are each this many pictures."""
    pixels = CPU_PIXELS * torch.get_num_threads() if device.type == "cpu" else ACCELERATOR_PIXELS
    count = max(pixels // math.prod(size), CPU_SMALL_BATCH if max(size) <= 112 else 1)
    return max(1, count // pictures)


def scoring_batch(model: Model, device: torch.device) -> int:
    """How many images or clips are scored at a time."""
    return micro_batch(model.size, device, model.frames)


def require_backend(backend: str, compute: Compute, *models: Model) -> None:
    if backend == "onnx":
        if any(model.clip for model in models):
            raise ConfigError("backend=onnx is for images. For clips, export the teacher and give that file.")
        if compute.device.type != "cpu" or compute.precision != "fp32":
            raise ConfigError("backend=onnx runs in fp32 on the CPU. Use backend=compile here.")
        onnx.require()


def require_alone(models: Sequence[Model], embeds: bool) -> None:
    if len(models) > 1 and (embeds or any(model.headless for model in models)):
        raise ConfigError("Embeddings of different teachers have no mean. Give one --teacher.")


def not_finite(name: str, precision: str) -> LogitcacheError:
    cause = (
        "fp16 may overflow: use --set precision=bf16 or fp32"
        if precision == "fp16"
        else "Its weights or its std are broken"
    )
    return LogitcacheError(f"The teacher {name} gave outputs that are not finite. {cause}. None of them was stored.")


def examine(model: Model, *, lone_logit: bool = False) -> tuple[Outputs, TeacherInfo]:
    """Returns a model's classes and identity. One that gives probabilities is changed to give logits.

    One logit is changed to those of two classes, unless a `lone_logit` is to stay.
    """
    logits = activations.to_logits(model)
    if not logits.isfinite().all():
        raise not_finite(model.name, "fp32")
    count = 0 if model.headless else len(logits)
    if model.classes and count and len(model.classes) not in (count, 2 if count == 1 else 0):
        raise ConfigError(f"{model.name} has {count:,} outputs but {len(model.classes):,} class names.")
    if count == 1 and not lone_logit:
        activations.to_two_classes(model)
        logits, count = nn.functional.pad(logits, (1, 0)), 2
    info = TeacherInfo(
        name=model.name,
        weights=weights.fingerprint(model.module),
        size=model.size,
        mean=model.mean,
        std=model.std,
        projection=None,
        clip=model.clip,
        response=(logits - logits.mean())[:64].tolist(),
    )
    names = imagenet.class_names(model.classes, count) if count else None
    return Outputs(model.name, count, names, binary=activations.has_one_logit(model)), info


def linear_head(model: Model, projection: list[int] | None, classes: int) -> np.ndarray | None:
    """The rows that shape the tail, if one linear layer makes the logits."""
    seen: list[tuple[Any, Tensor]] = []
    layers = [m for m in model.module.modules() if isinstance(m, nn.Linear | nn.Conv2d)][-4:]
    handles = [layer.register_forward_hook(lambda m, _, out: seen.append((m, out.float().cpu()))) for layer in layers]
    try:
        logits = model.try_on(model.example())
    finally:
        for handle in handles:
            handle.remove()
    if not seen or not torch.equal(fronts.pooled(seen[-1][1].flatten(1), 1), logits):
        return None
    rows = seen[-1][0].weight.detach().cpu().float().flatten(1)
    labels = torch.tensor(projection or range(classes))
    kept = labels >= 0
    merged = rows.new_zeros(classes, rows.shape[1]).index_add_(0, labels[kept], rows[kept])
    counts = torch.bincount(labels[kept], minlength=classes)
    return unit_head(merged / counts.clamp(min=1)[:, None], counts > 0)


class _Member:
    def __init__(
        self,
        model: Model,
        projection: list[int] | None,
        classes: int,
        embeds: bool,
        settings: TeacherConfig,
        compute: Compute,
        kind: ClassScores,
    ) -> None:
        self.kind = kind
        self._has_one_logit = activations.has_one_logit(model)
        self.micro_batch = settings.micro_batch or micro_batch(model.size, compute.device, model.frames)
        self.embedding_size = hooks.feature_size(model) if embeds or model.headless else 0
        model = replace(model, module=fuse_bn.folded(model))
        if embeds and not model.headless:
            model = hooks.with_features(model, shares_weights=compute.device.type == "cpu")
        self.model = model
        self._autocast = compute.autocast
        self.fills_batches = compute.device.type == "cpu" and compute.precision in ("bf16", "int8")
        if self.fills_batches and not settings.micro_batch:  # a power of two, which the usual batches fill
            self.micro_batch = min(1 << (self.micro_batch - 1).bit_length(), max(1, MAX_FILLED_BATCH // model.frames))
        if cast := arithmetic.converted(self.model, compute):
            self.model, self._autocast = cast, contextlib.nullcontext
        network = self.model.network().eval()
        self.run: Callable[[Tensor], Tensor]
        if settings.backend == "onnx":
            require_backend(settings.backend, compute, model)
            share = settings.micro_batch or max(1, CPU_PIXELS // 2 // math.prod(model.size))
            self.run, self.micro_batch = onnx.runner(onnx.convert(network.cpu(), model.size), share), 1 << 20
        else:
            self.run = compute.place(network)
            if settings.backend == "compile":
                self.run = torch.compile(self.run, options={"freezing": True})
        self._projection = Projection(projection, classes, compute.device) if projection else None

    def __call__(self, images: Tensor, layers: Sequence[str]) -> tuple[TeacherOutput, list[hooks.Seen]]:
        parts, seen = [], []
        for part in images.split(self.micro_batch):
            count = len(part)
            # A short batch may get other kernels, whose rounding then matters. `check` needs the same bits.
            if self.fills_batches and count < self.micro_batch and not layers:
                part = torch.cat([part, part[-1:].expand(self.micro_batch - count, *part.shape[1:])])
            with self._autocast(), hooks.watching(self.model.module, layers) as inner:
                parts.append(self.run(part)[:count].float())
            seen.append(inner)
        return self._split(torch.cat(parts)), seen

    def on_embeddings(self, embeddings: Tensor) -> TeacherOutput:
        """Runs the classifier alone. `hooks.with_features` has made it append its input to the logits."""
        (name,) = hooks.classifiers(self.model.module)
        layer = self.model.module.get_submodule(name)
        inputs = embeddings[..., None, None] if isinstance(layer, nn.Conv2d) else embeddings
        return self._split(nn.functional.pad(layer(inputs).flatten(1), (int(self._has_one_logit), 0)))

    def _split(self, outputs: Tensor) -> TeacherOutput:
        # A logit of -inf is as broken as NaN, and must not pass for a class of probability 0.
        outputs = outputs + 0 * outputs.sum(1, keepdim=True)
        if self.model.headless:
            return TeacherOutput(embeddings=outputs)
        logits, embeddings = outputs.tensor_split([outputs.shape[1] - self.embedding_size], 1)
        if self._projection:
            logits = self.kind.project(logits, self._projection)
        return self.kind.teacher_output(self.kind.normalized(logits), embeddings if self.embedding_size else None)


class Ensemble:
    def __init__(
        self,
        models: Sequence[Model],
        projections: Sequence[list[int] | None],
        classes: int,
        embeds: bool,
        settings: TeacherConfig,
        compute: Compute,
        kind: ClassScores,
    ) -> None:
        require_alone(models, embeds)
        self.models, self.compute = models, compute
        self.name = " + ".join(model.name for model in models)
        self.specs = tuple(dict.fromkeys(model.spec for model in models))
        self.kind = kind
        self._members = [
            _Member(model, p, classes, embeds, settings, compute, kind) for model, p in zip(models, projections)
        ]
        self.embedding_size = self._members[0].embedding_size
        self.kernels = ""
        """For bf16 and int8 on a CPU: teachers with the same value give the same bits for the same view."""
        if self._members[0].fills_batches:
            batches = " + ".join(str(member.micro_batch) for member in self._members)
            self.kernels = f"{cpu_kernels()}, backend {settings.backend}, micro_batch {batches}"
            self.kernels += ", int8" * (compute.precision == "int8")

    @torch.no_grad()
    def __call__(self, images: Sequence[Tensor], layers: Sequence[str] = ()) -> TeacherOutput:
        """Takes one batch for each of `specs`. `layers` are those of a lone teacher whose outputs are wanted."""
        placed = {spec: part.to(self.compute.device, non_blocking=True) for spec, part in zip(self.specs, images)}
        answers, seen = zip(*(member(placed[member.model.spec], layers) for member in self._members))
        if len(answers) > 1:
            return self.kind.teacher_output(self.kind.mean(torch.stack([answer.logits for answer in answers])))
        return answers[0]._replace(layers={name: torch.cat([part[name][1] for part in seen[0]]) for name in layers})

    @torch.no_grad()
    def on_embeddings(self, embeddings: Tensor) -> TeacherOutput:
        """What a lone teacher that embeds says about views with these embeddings, in float32 on the CPU."""
        answer = self._members[0].on_embeddings(embeddings.to(self.compute.device))
        assert answer.logits is not None
        if answer.logits.isnan().any():
            raise not_finite(self.name, "fp32")
        return self.kind.teacher_output(answer.logits.cpu(), embeddings.cpu())

    def finite(self, images: Sequence[Tensor]) -> TeacherOutput:
        """The same, but it waits for the device to make sure."""
        answer = self(images)
        if any(part is not None and part.isnan().any() for part in (answer.logits, answer.embeddings)):
            raise not_finite(self.name, self.compute.precision)
        return answer
