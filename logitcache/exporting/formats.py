"""The three kinds of file. Each library converts to its own format, and the model's metadata is added to that."""

import contextlib
import io
import itertools
import json
import logging
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from logitcache.errors import LogitcacheError, first_line
from logitcache.exporting.classifier import Classifier, ForApps
from logitcache.models.formats import onnx, runtimes


@dataclass(frozen=True)
class Job:
    network: nn.Module
    example: Tensor  # a batch of two or more
    input: str
    output: str
    metadata: dict[str, Any]
    int8: bool
    classifier: Classifier | None = None  # if it is one of images


@dataclass(frozen=True)
class Format:
    runtime: type[runtimes.Runtime]
    converters: tuple[str, ...]  # the packages that `convert` imports
    convert: Callable[[Job], bytes]
    activations: torch.dtype = torch.int8  # the type for which its runtime has the fastest kernels
    takes_rounded_weights: bool = True

    def require(self) -> None:
        self.runtime.require(*self.converters)

    def make(self, job: Job) -> tuple[bytes, runtimes.Runtime]:
        """Returns the file's bytes, and its runtime once that has run it."""
        try:
            with _quiet():
                data = self.convert(job)
                runtime = self.runtime(data, torch.get_num_threads())
                runtime(job.example.numpy())
        except Exception as error:  # the converters' and the runtimes' exceptions have no common base
            raise LogitcacheError(f"{_failure(self.runtime.title, error)} No file was written.") from error
        return data, runtime


class MissingOperators(Exception):
    """Its arguments are their names."""


def _onnx(job: Job) -> bytes:
    graph = onnx.program(job.network, job.example, job.input, job.output)
    for key, value in job.metadata.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces: they hold this machine's paths, and outweigh a small model
    _part_weights(graph.graph)
    return graph.SerializeToString()


def _part_weights(graph: Any) -> None:
    """Gives each layer its own int8 weight and zero point, which ONNX Runtime's `x64quantprecision` rewrites once.

    torch merges small constants that are equal, and then the nodes that dequantise them.
    """
    constants, used = {tensor.name: tensor for tensor in graph.initializer}, set()
    weights = [node for node in graph.node if node.op_type == "DequantizeLinear" and constants.keys() >= {*node.input}]
    for node in list(weights):
        for reader in [each for each in graph.node if node.output[0] in each.input][1:]:
            graph.node.insert(0, node)  # a copy, which may run first as it reads only constants
            weights.append(own := graph.node[0])
            own.name = own.output[0] = f"{node.output[0]}/{len(weights)}"
            reader.input[list(reader.input).index(node.output[0])] = own.output[0]
    for (number, node), place in itertools.product(enumerate(weights), (0, 2)):
        if node.input[place] in used:
            graph.initializer.append(constants[node.input[place]])
            graph.initializer[-1].name = node.input[place] = f"{node.input[place]}/{number}"
        used.add(node.input[place])


def _litert(job: Job) -> bytes:
    import litert_torch
    from litert_torch.quantize import pt2e_quantizer, quant_config

    from logitcache.exporting import tflite_metadata

    static = None
    if job.int8:  # the graph is quantised already, and this tells the converter so
        scheme = pt2e_quantizer.get_symmetric_quantization_config(is_per_channel=True)
        static = quant_config.QuantConfig(pt2e_quantizer.PT2EQuantizer().set_global(scheme))
    if job.classifier:
        network = ForApps(job.network, job.classifier, job.int8).eval()
        images = job.example[:1].permute(0, 2, 3, 1).contiguous()
        converted = litert_torch.convert(network, sample_kwargs={"images": images}, quant_config=static)
        data, files = tflite_metadata.described(converted.model_content(), job.classifier.classes)
    else:
        data, files = litert_torch.convert(job.network, (job.example[:1],), quant_config=static).model_content(), {}
    files[f"{runtimes.METADATA}.json"] = json.dumps(job.metadata | {"channels_last": bool(job.classifier)}).encode()
    file = io.BytesIO(data)
    with zipfile.ZipFile(file, "a") as archive:  # LiteRT's convention for the files that belong to a model
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


def _executorch(job: Job) -> bytes:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    program = to_edge_transform_and_lower(
        torch.export.export(job.network, (job.example[:1],)),
        partitioner=[XnnpackPartitioner()],
        constant_methods={runtimes.METADATA: json.dumps(job.metadata)},
    ).to_executorch()
    plans = program.executorch_program.execution_plan
    needed = {f"{op.name}.{op.overload}".rstrip(".") for plan in plans for op in plan.operators}
    if missing := needed - Runtime.get().operator_registry.operator_names:
        raise MissingOperators(*sorted(missing))
    return program.buffer


BY_SUFFIX = {
    ".onnx": Format(runtimes.OnnxRuntime, ("onnx", "onnxscript"), _onnx, activations=torch.uint8),
    ".tflite": Format(runtimes.LiteRT, ("litert_torch",), _litert, takes_rounded_weights=False),
    ".pte": Format(runtimes.ExecuTorch, (), _executorch),
}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The converters print their progress, and warn of their own use of torch."""
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield


# How each library words an operator that it lacks.
_LACKS = re.compile(
    r"No ONNX function found for <OpOverload\(op='([\w.]+)'"
    r"|Could not find an implementation for (\w+)"
    r"|Operator torch._ops.([\w.]+) is not in Core ATen"
    r"|Lowering not found: ([\w.]+)"
)


def _failure(title: str, error: BaseException) -> str:
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    names = [name for cause in causes for groups in _LACKS.findall(str(cause)) for name in groups if name]
    if isinstance(error, MissingOperators):
        names = list(error.args)
    if names:
        listed = ", ".join(dict.fromkeys(names))
        return f"{title} lacks the operator {listed}, which this model uses. Try another format or student."
    return f"This model cannot be converted for {title}: {first_line(causes[-1])}."
