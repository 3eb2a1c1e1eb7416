"""Networks as ONNX graphs, and ONNX Runtime as a way to run them."""

import contextlib
import importlib.util
import logging
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from logitcache.errors import LogitcacheError, first_line, missing_extra
from logitcache.models.formats.runtimes import onnx_session

INPUT = "images"
MAX_STREAMS = 16


def require() -> None:
    if not all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime", "onnxscript")):
        raise missing_extra("onnx", "ONNX")


def program(network: nn.Module, example: Tensor, input: str, output: str) -> Any:
    """Returns a ModelProto for inputs like `example`, which is a batch of two or more, with any batch size."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
        converted = torch.onnx.export(
            network.eval(),
            (example,),
            input_names=[input],
            output_names=[output],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )
    assert converted is not None
    return converted.model_proto


def convert(network: nn.Module, size: tuple[int, int]) -> Any:
    """Returns a ModelProto from uint8 [batch, 3, H, W] to logits."""
    require()
    try:
        return program(network, torch.zeros(2, 3, *size, dtype=torch.uint8), INPUT, "logits")
    except torch.onnx.OnnxExporterError as error:
        reason = first_line(error.__cause__ or error)
        raise LogitcacheError(f"torch cannot convert this model to ONNX: {reason}.") from error


def runner(graph: Any, share: int) -> Callable[[Tensor], Tensor]:
    """With few cores, each takes `share` images through the whole graph, and none waits for another at every layer."""
    threads = torch.get_num_threads()
    streams = threads if threads <= MAX_STREAMS else 1
    opened = onnx_session(graph, threads // streams)

    def run(images: Tensor) -> Tensor:
        parts = [{INPUT: part.contiguous().numpy()} for part in images.split(share * threads // streams)]
        with ThreadPoolExecutor(streams) as pool:
            return torch.cat([torch.from_numpy(out) for (out,) in pool.map(lambda part: opened.run(None, part), parts)])

    return run
