"""Networks as ONNX graphs, and ONNX Runtime as a way to run them."""

import contextlib
import importlib.util
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from logitcache.errors import LogitcacheError, missing_extra

INPUT, OUTPUT = "images", "logits"


def require() -> None:
    if not all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime", "onnxscript")):
        raise missing_extra("onnx", "ONNX")


def convert(network: nn.Module, size: tuple[int, int]) -> Any:
    """A ModelProto from uint8 [batch, 3, H, W], with any batch size."""
    require()
    example = torch.zeros(2, 3, *size, dtype=torch.uint8)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
            program = torch.onnx.export(
                network.eval(),
                (example,),
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise LogitcacheError(f"torch cannot convert this model to ONNX: {reason}") from error
    assert program is not None
    return program.model_proto


def session(graph: Any) -> Any:
    """`graph` is a ModelProto or a file's bytes."""
    require()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, the loader needs the cores
    data = graph if isinstance(graph, bytes) else graph.SerializeToString()
    return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])


def runner(graph: Any) -> Callable[[Tensor], Tensor]:
    opened = session(graph)
    return lambda images: torch.from_numpy(opened.run([OUTPUT], {INPUT: images.contiguous().numpy()})[0])
