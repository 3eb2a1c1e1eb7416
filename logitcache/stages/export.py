"""`export`: a model as one ONNX file, proved against torch."""

import json
from dataclasses import dataclass

import torch
from timm.utils import reparameterize_model
from torch import nn

from logitcache import files
from logitcache.config.commands import ExportConfig
from logitcache.errors import ConfigError, LogitcacheError
from logitcache.models import ensemble, loading, onnx
from logitcache.models.borrowing import leaves_untouched
from logitcache.models.model import Normalize
from logitcache.runtime.process_settings import puts_back_settings

TOLERANCE = 1e-3  # relative to the largest logit


@dataclass(frozen=True)
class ExportResult:
    output: str
    bytes: int
    error: float
    """The largest difference between a logit from ONNX Runtime and torch's."""


@puts_back_settings
@leaves_untouched("model")
def export(config: ExportConfig) -> ExportResult:
    if config.output.suffix.lower() != ".onnx":
        raise ConfigError(f"--output must end in .onnx, unlike {config.output}.")
    onnx.require()
    model = loading.resized(loading.load(config.model), config.img_size)
    outputs, _ = ensemble.examine(model)
    graph = onnx.convert(
        nn.Sequential(Normalize(model.mean, model.std), reparameterize_model(model.module.cpu().eval())),
        model.size,
        "embeddings" if model.headless else "logits",
    )
    values = (
        outputs.named(),
        model.size,
        model.interpolation,
        model.crop_pct,
        model.crop_mode,
        model.notes.get("aliases", {}),
    )
    for key, value in zip(onnx.METADATA, values):
        graph.metadata_props.add(key=key, value=json.dumps(value))
    traits = {"unnamed": outputs.names is None and not model.headless, "multi_label": model.multi_label}
    graph.metadata_props.add(key=onnx.TRAITS, value=json.dumps([trait for trait, holds in traits.items() if holds]))
    data = graph.SerializeToString()

    picture = model.example()
    images = torch.cat([picture, picture.flip(2), 255 - picture])
    run, expected = onnx.runner(data, len(images)), model.try_on(images)
    error = max(float((run(images[:count]) - expected[:count]).abs().max()) for count in (1, 3))
    if not error <= TOLERANCE * max(1, float(expected.abs().max())):
        raise LogitcacheError(f"ONNX Runtime's logits differ from torch's by {error:.2g}, so nothing was written.")
    files.write_atomic(config.output, data)
    return ExportResult(str(config.output), len(data), error)
