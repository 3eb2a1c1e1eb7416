"""A model on its way into a file, and the proof that the file computes what torch does."""

from dataclasses import replace
from functools import cached_property

import torch
from timm.utils import reparameterize_model
from torch import Tensor, nn

from logitcache.errors import ConfigError, LogitcacheError
from logitcache.exporting.classifier import Classifier
from logitcache.exporting.formats import Format, Job
from logitcache.exporting.int8 import Int8Graph
from logitcache.models import fronts, macs
from logitcache.models.formats import exported, hugging_face_clips, onnx
from logitcache.models.int8_layers import PAIRED_LEVELS, Ranges
from logitcache.models.model import Model
from logitcache.models.teachers import ensemble

TOLERANCE = 1e-3  # for a float file, relative to the largest output
INT8_TOLERANCE = 0.02  # the same, beyond what rounding does in torch


class Network(nn.Module):
    """What a file computes: from the inputs that a program has, to outputs."""

    def __init__(self, prepare: nn.Module, model: nn.Module, pools: bool) -> None:
        super().__init__()
        self.prepare = prepare
        self.model = model
        self.pools = pools

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.model(self.prepare(inputs))
        return fronts.pooled(outputs, inputs.shape[0]) if self.pools else outputs


class Portable:
    def __init__(self, model: Model) -> None:
        if isinstance(model.module, exported.Network):
            raise ConfigError(f"{model.name} is exported already. Give the model that it was made from.")
        if any(isinstance(layer, hugging_face_clips.Hearing) for layer in model.module.modules()):
            raise ConfigError(
                f"{model.name} gets its features outside torch, so it cannot be exported. Distil it first."
            )
        self.model = model
        self._metadata = exported.metadata_of(model, ensemble.examine(model, lone_logit=True)[0])
        self._classifier = Classifier.of(model)
        folded = reparameterize_model(model.module.cpu().eval())
        for layer in folded.modules():
            if isinstance(layer, nn.Hardswish | nn.Hardsigmoid | nn.SiLU):
                layer.inplace = False  # or torch takes half as long again to convert the model
        self._metadata["macs"] = macs.count(replace(model, module=folded))
        self.network = Network(model.front(), folded, model.frames > 1).eval()
        self.examples = model.examples().contiguous()

    @cached_property
    def graph(self) -> Int8Graph:
        graph = Int8Graph(self.network, self.examples)
        if not graph.names:
            raise ConfigError(f"{self.model.name} has no convolution or linear layer that could run in int8.")
        return graph

    @property
    def learnt_ranges(self) -> Ranges | None:
        """Those of a model that was trained with `-c qat`, by the names that its layers have in `network`."""
        stored = self.model.notes.get("int8_ranges")
        return {f"model.{name}": ranges for name, ranges in stored.items()} if stored else None

    def convert(self, kind: Format, ranges: Ranges | None = None, inputs: Tensor | None = None) -> tuple[Model, float]:
        """Returns the file as a model, and how far its outputs for `inputs` are from torch's.

        The layers in `ranges` are int8.
        """
        network: nn.Module = self.network
        if ranges:
            network = self.graph.module(ranges, kind.activations, kind.takes_rounded_weights)
        metadata = self._metadata | {"precision": "int8" if ranges else "float"}
        metadata |= {"weight_levels": PAIRED_LEVELS} if ranges else {}
        output = self.model.output.name
        name = "waveform" if self.model.hears else "frames" if self.model.clip else onnx.INPUT
        data, runtime = kind.make(Job(network, self.examples, name, output, metadata, bool(ranges), self._classifier))

        inputs = self.examples if inputs is None else inputs.contiguous()
        got = torch.cat([torch.from_numpy(runtime(part.numpy())) for part in (inputs[:1], inputs[1:]) if len(part)])
        expected = self.model.try_on(inputs)
        if ranges:
            with torch.no_grad():
                rounded = network(inputs)
            # One value that rounds the other way moves all after it, so two int8 runs differ as each does from float.
            error = float((got - rounded).abs().max())
            right = _rms(got - rounded) <= 2 * _rms(rounded - expected) + INT8_TOLERANCE * _rms(expected)
        else:
            error = float((got - expected).abs().max())
            right = error <= TOLERANCE * max(1, float(expected.abs().max()))
        if not right:
            title = kind.runtime.title
            raise LogitcacheError(f"{title}'s {output} differ from torch's by {error:.2g}, so nothing was written.")
        return exported.as_model(exported.Network(data, runtime), self.model.name), error


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
