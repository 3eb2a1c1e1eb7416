"""`export`: a model as one file for another runtime, in float or int8, proved against torch."""

from dataclasses import dataclass, field

from logitcache import console, outputs
from logitcache.config.runtime import RuntimeConfig
from logitcache.config.shipping import ExportConfig
from logitcache.errors import ConfigError
from logitcache.exporting import formats, quantising
from logitcache.exporting.judging import JUDGED, Answers, Judge
from logitcache.exporting.portable import Portable
from logitcache.models import clips, loading, output_kinds
from logitcache.models.checkpoints.from_checkpoint import with_known_inputs
from logitcache.models.formats import exported
from logitcache.models.teachers.borrowing import leaves_untouched
from logitcache.runtime.devices import Compute
from logitcache.runtime.process_settings import puts_back_settings
from logitcache.scoring.image_finder import ImageFinder


@dataclass(frozen=True)
class ExportResult:
    output: str
    bytes: int
    error: float
    """The largest difference between an output of the file, in its own runtime, and torch's at the same precision."""
    precision: str = "float"
    """`float` or `int8`."""
    top1: float | None = None
    """The file's, in percent. None with no labelled images."""
    float_top1: float | None = None
    """That of the float model in torch, on the same images."""
    agreement: float | None = None
    """With no labels: how often the file's top class is the float model's."""
    loss: float | None = None
    """Points lost against the float model, which `max_loss` limits. With no labels it is an estimate."""
    images: int = 0
    """How many these figures come from."""
    float_layers: list[str] = field(default_factory=list)
    """The layers of an int8 file that were kept in float, the most sensitive first."""
    map: float | None = None
    """The file's mean average precision, for a multi-label model. `loss` is then in its points."""
    float_map: float | None = None


@puts_back_settings
@leaves_untouched("model")
def export(config: ExportConfig) -> ExportResult:
    kind = formats.BY_SUFFIX.get(config.output.suffix.lower())
    if kind is None:
        raise ConfigError(f"--output is a file that must end in .onnx, .tflite or .pte, unlike {config.output}.")
    outputs.require_free(config, "output")
    kind.require()
    compute = Compute.set_up(RuntimeConfig(device="cpu", threads=config.threads))
    model, config = clips.for_data(with_known_inputs(loading.load(config.model)), config)
    if config.task:
        model = model.read_as(output_kinds.of_labels(config.lists_tags))
    portable = Portable(model)
    finder = ImageFinder(config, [config.model], [portable.model])
    float_layers: list[str] = []
    if config.int8:
        found = quantising.quantise(portable, kind, finder, config, compute)
        file, error = found.file, found.error
        comparison, float_layers = found.verdict and found.verdict.comparison, found.float_layers
    else:
        if portable.learnt_ranges:
            console.say(f"{portable.model.name} was trained for int8, but this file is float. Add --int8.")
        images = finder.held_out() if config.data is not None or config.cache is not None else None
        if images is None and config.cache is not None:
            console.warn(f"--cache has no effect without --int8: {config.cache} has no validation images.")
        file, error = portable.convert(kind)
        comparison = None
        if images:
            answers = Answers(portable.model, [images.first(JUDGED)], compute)
            comparison = Judge(portable.model, answers, images, config, compute)(file).comparison
    data = exported.bytes_of(file)
    outputs.write(config.output, data)
    precision = "int8" if config.int8 else "float"
    figures = vars(comparison) if comparison else {}
    return ExportResult(str(config.output), len(data), error, precision, float_layers=float_layers, **figures)
