"""`export`: a model as one ONNX file, proved against torch."""

from dataclasses import dataclass

from logitcache import files
from logitcache.config.commands import ExportConfig
from logitcache.errors import ConfigError
from logitcache.exporting import formats
from logitcache.exporting.portable import Portable
from logitcache.models import loading
from logitcache.models.borrowing import leaves_untouched
from logitcache.runtime.process_settings import puts_back_settings


@dataclass(frozen=True)
class ExportResult:
    output: str
    bytes: int
    error: float
    """The largest difference between a logit from ONNX Runtime and torch's."""


@puts_back_settings
@leaves_untouched("model")
def export(config: ExportConfig) -> ExportResult:
    kind = formats.BY_SUFFIX.get(config.output.suffix.lower())
    if kind is None:
        raise ConfigError(f"--output must end in .onnx, .tflite or .pte, unlike {config.output}.")
    kind.require()
    model, error = Portable(loading.resized(loading.load(config.model), config.img_size)).convert(kind)
    files.write_atomic(config.output, model.module.data)
    return ExportResult(str(config.output), len(model.module.data), error)
