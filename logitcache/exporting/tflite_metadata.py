"""Writes TFLite Model Metadata, from which MediaPipe learns an image classifier's input and the names of its classes.

`tflite-support` has had no release since 2023, and the writer in MediaPipe's wheel cannot be imported. So the few
tables are spelt out here, each as a dict from a field's place in MediaPipe's `metadata_schema.fbs` to its value.
"""

import re
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

Table = dict[int, Any]

# An app reads the first output. MediaPipe's filters by name need labels on all of them.
LABEL_FILES = {"probabilities": "labels.txt", "logits": "logit_labels.txt"}
FEATURE_PROPERTIES, IMAGE_PROPERTIES, RGB, NORMALIZATION_OPTIONS, TENSOR_AXIS_LABELS = 1, 2, 1, 1, 2
ALIGNMENT = 16  # of weights, which LiteRT uses where they lie


def described(converted: bytes, classes: list[str]) -> tuple[bytes, dict[str, bytes]]:
    """Returns a converted `ForApps` with its metadata, and the files that this names."""
    model = flatbuffer_utils.read_model_from_bytearray(converted)
    (graph,), (signature,) = model.subgraphs, model.signatureDefs
    tensors = {output.name.decode(): output.tensorIndex for output in signature.outputs}
    graph.outputs = [tensors[name] for name in LABEL_FILES]

    builder = flatbuffers.Builder()
    builder.Finish(_pack(builder, _metadata()), b"M001")
    model.metadata = [*(model.metadata or []), schema.MetadataT("TFLITE_METADATA", len(model.buffers))]
    model.buffers.append(schema.BufferT(builder.Output()))
    for buffer in model.buffers:
        buffer.data = None if buffer.data is None else np.frombuffer(buffer.data, np.uint8)
    builder = _AligningBuilder()
    builder.Finish(model.Pack(builder), b"TFL3")

    counts = {file: graph.tensors[tensors[name]].shape[1] for name, file in LABEL_FILES.items()}
    return bytes(builder.Output()), {file: _lines(classes[-count:]) for file, count in counts.items()}


def _metadata() -> Table:
    unchanged = {0: np.zeros(1, np.float32), 1: np.ones(1, np.float32)}  # mean and std: the graph normalises
    # TensorMetadata has its name at 0, content at 3, process_units at 4 and associated_files at 6.
    image = {0: "images", 3: {0: IMAGE_PROPERTIES, 1: {0: RGB}}, 4: [{0: NORMALIZATION_OPTIONS, 1: unchanged}]}
    outputs = [
        {0: name, 3: {0: FEATURE_PROPERTIES, 1: {}}, 6: [{0: file, 2: TENSOR_AXIS_LABELS}]}
        for name, file in LABEL_FILES.items()
    ]
    subgraph = {2: [image], 3: outputs}
    return {0: "ImageClassifier", 3: [subgraph], 7: "1.0.0"}  # name, subgraph_metadata and min_parser_version


def _lines(names: list[str]) -> bytes:
    """A line break in a name would shift all later classes, and a NUL would cut it short."""
    return "".join(re.sub(r"[\r\n\0]", " ", name) + "\n" for name in names).encode(errors="replace")


def _pack(builder: flatbuffers.Builder, value: Table | list[Table] | np.ndarray | str) -> int:
    """Returns the offset. An int in a table is an enum of one byte."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        tables = [_pack(builder, table) for table in value]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()
    offsets = {place: _pack(builder, field) for place, field in value.items() if not isinstance(field, int)}
    builder.StartObject(max(value, default=-1) + 1)
    for place, field in value.items():
        if place in offsets:
            builder.PrependUOffsetTRelativeSlot(place, offsets[place], 0)
        else:
            builder.PrependUint8Slot(place, field, 0)
    return builder.EndObject()


class _AligningBuilder(flatbuffers.Builder):
    """The schema's Python code ignores its `force_align`."""

    def StartVector(self, size: int, count: int, alignment: int) -> int:
        return super().StartVector(size, count, ALIGNMENT if size == 1 else alignment)
