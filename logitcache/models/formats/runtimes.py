"""The runtimes that run exported files: one for each suffix, all on the CPU."""

import importlib.util
import io
import json
import zipfile
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from logitcache.errors import ConfigError, first_line, missing_extra

METADATA = "metadata"  # the method of a .pte file that returns JSON, and the stem of the JSON file within a .tflite


class Runtime:
    """An opened file."""

    title: ClassVar[str]
    extra: ClassVar[str]
    package: ClassVar[str]
    metadata: dict[str, Any]

    def __init__(self, data: bytes, threads: int) -> None:
        raise NotImplementedError

    @classmethod
    def require(cls, *converters: str) -> None:
        if not all(importlib.util.find_spec(name) for name in (cls.package, *converters)):
            raise missing_extra(cls.extra, cls.title)

    def one(self, inputs: np.ndarray) -> np.ndarray:
        """Returns the outputs for a contiguous batch of one."""
        raise NotImplementedError

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Returns the outputs for a contiguous batch of any size."""
        return np.concatenate([self.one(each[None]) for each in inputs])


def onnx_session(graph: Any, threads: int, exact_sums: bool = False) -> Any:
    """`graph` is a ModelProto or a file's bytes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, the loader needs the cores
    if exact_sums:
        options.add_session_config_entry("session.x64quantprecision", "1")
    data = graph if isinstance(graph, bytes) else graph.SerializeToString()
    return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])


class OnnxRuntime(Runtime):
    title = "ONNX Runtime"
    extra = "onnx"
    package = "onnxruntime"

    def __init__(self, data: bytes, threads: int) -> None:
        self._session = onnx_session(data, threads)
        self._input = self._session.get_inputs()[0].name
        entries = self._session.get_modelmeta().custom_metadata_map
        self.metadata = {key: _parsed(text) for key, text in entries.items()}
        if self.metadata.get("precision") == "int8" and "weight_levels" not in self.metadata:  # a file of version 0.2
            from logitcache.runtime.devices import int8_sums_saturate

            if int8_sums_saturate():
                self._session = onnx_session(data, threads, exact_sums=True)

    def one(self, inputs: np.ndarray) -> np.ndarray:
        return self(inputs)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self._session.run(None, {self._input: inputs})[0]


class LiteRT(Runtime):
    title = "LiteRT"
    extra = "litert"
    package = "ai_edge_litert"

    def __init__(self, data: bytes, threads: int) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self._interpreter = Interpreter(model_content=data, num_threads=threads)
        self._interpreter.allocate_tensors()
        self._input = self._interpreter.get_input_details()[0]["index"]
        self._output = self._interpreter.get_output_details()[-1]["index"]  # any probabilities come before it
        try:
            self.metadata = json.loads(zipfile.ZipFile(io.BytesIO(data)).read(f"{METADATA}.json"))
        except (zipfile.BadZipFile, KeyError):
            self.metadata = {}

    def one(self, inputs: np.ndarray) -> np.ndarray:
        if self.metadata.get("channels_last"):
            inputs = np.stack([*inputs.swapaxes(0, 1)], axis=-1)  # several times as fast as a transposed copy
        self._interpreter.set_tensor(self._input, inputs)
        self._interpreter.invoke()
        return self._interpreter.get_tensor(self._output)


class ExecuTorch(Runtime):
    title = "ExecuTorch"
    extra = "executorch"
    package = "executorch"

    def __init__(self, data: bytes, threads: int) -> None:
        from executorch import runtime
        from executorch.extension.pybindings import portable_lib

        # All programs share one pool, and those that are loaded hold on to it.
        if portable_lib._threadpool_get_thread_count() != threads:
            portable_lib._unsafe_reset_threadpool(threads)
        self._program = runtime.Runtime.get().load_program(data)
        self._forward = self._program.load_method("forward")
        self.metadata = {}
        if METADATA in self._program.method_names:
            self.metadata = json.loads(self._program.load_method(METADATA).execute([])[0])

    def one(self, inputs: np.ndarray) -> np.ndarray:
        import torch

        return self._forward.execute([torch.from_numpy(inputs)])[0].numpy()


BY_SUFFIX: dict[str, type[Runtime]] = {".onnx": OnnxRuntime, ".tflite": LiteRT, ".pte": ExecuTorch}


def read(path: Path, threads: int) -> tuple[bytes, Runtime]:
    kind = BY_SUFFIX[path.suffix.lower()]
    kind.require()
    try:
        data = path.read_bytes()
        return data, kind(data, threads)
    except Exception as error:  # the runtimes' exceptions have no common base
        raise ConfigError(f"Cannot load {path}: {first_line(error)}.") from error


def _parsed(text: str) -> Any:
    """Other tools add entries of their own to an ONNX file, which need not be JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return text
