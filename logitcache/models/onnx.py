"""Networks as ONNX graphs, and ONNX Runtime as a way to run them."""

import contextlib
import importlib.util
import json
import logging
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from logitcache import files
from logitcache.errors import ConfigError, LogitcacheError, missing_extra

INPUT = "images"
METADATA = ("classes", "size", "interpolation", "crop_pct", "crop_mode", "aliases")  # each holds JSON
TRAITS = "traits"  # optional metadata: a JSON list that may hold "unnamed" and "multi_label"
MAX_STREAMS = 16


def require() -> None:
    if not all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime", "onnxscript")):
        raise missing_extra("onnx", "ONNX")


def convert(network: nn.Module, size: tuple[int, int], output: str = "logits") -> Any:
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
                output_names=[output],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise LogitcacheError(f"torch cannot convert this model to ONNX: {reason}") from error
    assert program is not None
    return program.model_proto


def session(graph: Any, threads: int) -> Any:
    """`graph` is a ModelProto or a file's bytes."""
    require()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, the loader needs the cores
    data = graph if isinstance(graph, bytes) else graph.SerializeToString()
    return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])


def runner(graph: Any, share: int) -> Callable[[Tensor], Tensor]:
    """With few cores, each takes `share` images through the whole graph, and none waits for another at every layer."""
    threads = torch.get_num_threads()
    streams = threads if threads <= MAX_STREAMS else 1
    opened = session(graph, threads // streams)

    def run(images: Tensor) -> Tensor:
        parts = [{INPUT: part.contiguous().numpy()} for part in images.split(share * threads // streams)]
        with ThreadPoolExecutor(streams) as pool:
            return torch.cat([torch.from_numpy(out) for (out,) in pool.map(lambda part: opened.run(None, part), parts)])

    return run


class Network(nn.Module):
    """A file from `export` as a module. It takes pixels from 0 to 255."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        require()
        try:
            self.session = session(data := path.read_bytes(), torch.get_num_threads())
        except Exception as error:  # ONNX Runtime's exceptions have no common base
            raise ConfigError(f"Cannot load {path}: {error}") from error
        self.register_buffer("checksum", torch.tensor(list(files.checksum(data).encode())))  # stands for its weights
        metadata = self.session.get_modelmeta().custom_metadata_map
        if not set(METADATA) <= set(metadata):
            raise ConfigError(f"{path} does not state its classes and resizing. Make it with `logitcache export`.")
        self.metadata = {key: json.loads(metadata[key]) for key in METADATA}
        self.traits: list[str] = json.loads(metadata.get(TRAITS, "[]"))

    def forward(self, pixels: Tensor) -> Tensor:
        images = pixels.round().to("cpu", torch.uint8).contiguous().numpy()
        return torch.from_numpy(self.session.run(None, {INPUT: images})[0]).to(pixels.device)
