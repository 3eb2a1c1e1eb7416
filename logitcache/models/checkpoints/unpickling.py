"""Reads a file from `torch.save` as plain data, without running any code that it names.

Checkpoints hold objects beside their weights: argparse's and Hydra's settings, numpy scores, paths, whole modules.
No class or function that the file names is imported or called. Each gets a stand-in that only records its arguments,
and the records then become tensors, dictionaries and lists.
"""

import contextlib
import pickle
import types
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

MAX_DEPTH = 40
SIGMOID = "nn.Sigmoid"  # stands in a pickled module's state_dict for a last layer of that kind


class _Record:
    """Stands for any object in a pickle."""

    kind = ""  # the name of the class or function that the pickle asked for
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    elements: list[Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        record = super().__new__(cls)
        record.arguments = arguments
        record.entries = {}
        record.elements = []
        return record

    def __call__(self, *arguments: Any) -> "_Record":
        return _Record(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Record]:
        return type("Record", (_Record,), {"kind": name})


_PICKLE = types.SimpleNamespace(
    __name__=__name__, Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
)


def load(path: Path) -> Any:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # torch refuses TorchScript with another error, so that never gets here
        content = torch.load(path, map_location="cpu", weights_only=False, pickle_module=_PICKLE)
    return _Simplifier().plain(content, 0)


class _Simplifier:
    def __init__(self) -> None:
        self._done: dict[int, tuple[Any, Any]] = {}  # by id: an object, kept so that its id stays its own, and its data

    def plain(self, value: Any, depth: int) -> Any:
        if not isinstance(value, _Record | dict | list | tuple):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, None  # what a reference back to it becomes
            if depth < MAX_DEPTH:
                self._done[id(value)] = value, self._converted(value, depth + 1)
        return self._done[id(value)][1]

    def _converted(self, value: Any, depth: int) -> Any:
        if isinstance(value, dict):
            return {key: self.plain(each, depth) for key, each in value.items() if isinstance(key, str | int)}
        if isinstance(value, list | tuple):
            return [self.plain(each, depth) for each in value]
        if value.kind == "_rebuild_tensor_v2":
            return torch._utils._rebuild_tensor(*value.arguments[:4])
        if value.kind.startswith("_rebuild_parameter"):
            return self.plain(value.arguments[0], depth)
        if value.kind == "_rebuild_from_type_v2":  # a subclass of Tensor
            return self.plain(value.arguments[0](*value.arguments[2]), depth)
        if value.kind in ("_reconstruct", "scalar"):
            return self.plain(_numpy_values(value), depth)
        if value.entries or value.elements:
            return self.plain(value.entries or value.elements, depth)
        if value.kind == "OrderedDict" and value.arguments:  # as Python 2 wrote it
            return self.plain(dict(value.arguments[0]), depth)
        return self._attributes(value.state, depth) if isinstance(value.state, dict) else None

    def _attributes(self, state: dict[str, Any], depth: int) -> Any:
        for key in ("_content", "_val"):  # OmegaConf's containers and values
            if key in state:
                return self.plain(state[key], depth)
        if "_modules" not in state:
            return self.plain(state, depth)
        # An nn.Module becomes its state_dict.
        parameters, buffers, children = (
            self.plain(state.get(key), depth) or {} for key in ("_parameters", "_buffers", "_modules")
        )
        weights = parameters | buffers
        for name, child in children.items():
            weights |= {f"{name}.{key}": tensor for key, tensor in (child or {}).items()}
        layers = state["_modules"].entries if isinstance(state["_modules"], _Record) else state["_modules"]
        for name, layer in list(layers.items())[-1:]:
            if isinstance(layer, _Record) and layer.kind == "Sigmoid":
                weights[name] = SIGMOID
        transient = state.get("_non_persistent_buffers_set", ())
        for name in transient.arguments[0] if isinstance(transient, _Record) else transient:
            weights.pop(name, None)
        return weights | {key: self.plain(state[key], depth) for key in ("mean", "std") if key in state}


def _numpy_values(record: _Record) -> Any:
    """Returns a numpy scalar as a Python one, a short array as a flat list, and None for anything else."""
    with contextlib.suppress(AttributeError, IndexError, TypeError, ValueError):
        dtype, data = record.arguments if record.kind == "scalar" else (record.state[2], record.state[4])
        if isinstance(data, list):  # an array of objects
            return data
        if isinstance(data, _Record):  # pickle's protocol 2 stores bytes as text
            data = data.arguments[0].encode("latin-1")
        if len(data) < 1 << 24:
            values = np.frombuffer(data, dtype.state[1] + dtype.arguments[0]).tolist()
            return values[0] if record.kind == "scalar" else values
    return None
