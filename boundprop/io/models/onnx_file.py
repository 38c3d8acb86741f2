"""Read an ONNX file, which may be damaged or hostile, within stated limits."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper
from torch import Tensor

from boundprop.errors import FormatError, ModelError, first_line
from boundprop.io.files import opened, reading

MAX_BYTES = 2**30
MAX_ENTRIES = 2**26
MAX_TOTAL_ENTRIES = 2**29
OLDEST_OPSET = 7
STANDARD_DOMAINS = ("", "ai.onnx")
_CHECKPOINTS = {".pt", ".pth", ".ckpt", ".pkl", ".pt2", ".safetensors"}


def read(path: Path) -> onnx.ModelProto:
    """The model, with any external weights inside it."""
    if path.suffix.lower() in _CHECKPOINTS:
        raise ModelError(
            f"{path} is a checkpoint, and is never unpickled: build the module, load its weights "
            "and pass the module itself, or export it with torch.onnx.export"
        )
    with reading(path), opened(path) as file:
        data = bytearray()
        while len(data) <= MAX_BYTES and (block := file.read(2**22)):
            data += block
    if len(data) > MAX_BYTES:
        raise FormatError(f"{path} holds more than the limit of {MAX_BYTES} bytes")
    try:
        model = onnx.load_model_from_string(bytes(data))
    except DecodeError as error:
        raise FormatError(f"{path} is truncated, or is not an ONNX file") from error
    if not model.graph.output or not model.opset_import:
        raise FormatError(f"{path} is truncated, or is not an ONNX file")
    attributes = (a.t for node in model.graph.node for a in node.attribute if a.HasField("t"))
    room = MAX_BYTES - len(data)
    for proto in (*model.graph.initializer, *attributes):
        if external_data_helper.uses_external_data(proto):
            room -= _embed(proto, path, room)
    return model


def _embed(proto: onnx.TensorProto, path: Path, room: int) -> int:
    """Move a tensor's bytes in from a file in the model's folder, and return how many they are."""
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = entries.get("location", "")
    try:
        file = (path.parent / location).resolve()
        # A download cache links both the model and its weights into one other folder.
        if not any(map(file.is_relative_to, (path.parent.resolve(), path.resolve().parent))):
            raise ValueError("it is outside the model's folder")
        if not file.is_file():
            raise ValueError("there is no such file")
        start, size = int(entries.get("offset", 0)), file.stat().st_size
        length = int(entries.get("length", size - start))
        if not 0 <= start <= start + length <= size:
            raise ValueError("it is truncated")
        if length > room:
            raise ValueError(f"the model holds more than the limit of {MAX_BYTES} bytes")
        with file.open("rb") as stream:
            stream.seek(start)
            proto.raw_data = stream.read(length)
    except (OSError, ValueError, TypeError) as error:
        raise FormatError(f"{path} keeps weights in {location!r}: {first_line(error)}") from error
    proto.data_location = onnx.TensorProto.DEFAULT
    del proto.external_data[:]
    return length


def opset(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), default=0)


def inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Without the weights, which older files list as inputs too."""
    weights = {proto.name for proto in graph.initializer}
    return [entry for entry in graph.input if entry.name not in weights]


def limited(shape: Sequence[int]) -> list[int]:
    """The shape of a tensor that is about to be made, if that is not too large."""
    if math.prod(max(abs(n), 1) for n in shape) > MAX_ENTRIES:
        raise FormatError(
            f"a tensor of shape {tuple(shape)} is past the limit of {MAX_ENTRIES} entries"
        )
    return list(shape)


def tensor(proto: onnx.TensorProto) -> Tensor:
    try:
        return torch.from_numpy(np.array(numpy_helper.to_array(proto)))
    except (ValueError, TypeError, KeyError) as error:
        raise FormatError(f"cannot read the tensor {proto.name!r}: {first_line(error)}") from error
