"""Import an ONNX file, by running its graph as torch calls under the same tracer as a module."""

import inspect
import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor

from boundprop.errors import FormatError, ModelError, first_line
from boundprop.io.models import onnx_file, onnx_resize, onnx_spatial  # noqa: F401  (they register)
from boundprop.io.models.graph import Refused
from boundprop.io.models.onnx_operators import DTYPES, OPERATORS
from boundprop.io.models.record import MissingShape, record
from boundprop.io.models.tracer import Tracer
from boundprop.layers import Shape
from boundprop.network import Network


def from_onnx(path: str | os.PathLike[str], input_shape: Shape | None) -> Network:
    model = onnx_file.read(Path(path))
    graph, opset = model.graph, onnx_file.opset(model)
    if opset < onnx_file.OLDEST_OPSET:
        raise ModelError(
            f"{path} has opset {opset}, and the oldest read is {onnx_file.OLDEST_OPSET}"
        )
    weights = {proto.name: onnx_file.tensor(proto) for proto in graph.initializer}
    inputs = onnx_file.inputs(graph)
    for kind, entries in (("input", inputs), ("output", graph.output)):
        if len(entries) != 1:
            raise ModelError(f"{path} must have one {kind}, not {[e.name for e in entries]}")
    name, declared = inputs[0].name, inputs[0].type.tensor_type
    dtype = DTYPES.get(declared.elem_type, torch.int64)
    if not dtype.is_floating_point:
        raise ModelError(f"the input {name!r} must be float16, float32 or float64")
    batch, shape = _batch_and_shape(declared, input_shape)

    def run(tracer: Tracer, sample: Tensor) -> Tensor | None:
        values: dict[str, Tensor | None] = {**weights, name: sample}
        room = onnx_file.MAX_TOTAL_ENTRIES
        for position, node in enumerate(graph.node):
            tracer.graph.name = str(node.name or f"node {position}")
            try:
                results = _evaluate(node, values, tracer, opset, batch or 1)
            except Refused as error:
                tracer.refuse(str(node.op_type), str(error))
                results = [None] * len(node.output)
            room -= sum(result.numel() for result in results if result is not None)
            if room < 0:
                limit = onnx_file.MAX_TOTAL_ENTRIES
                raise FormatError(f"{path} computes more than the limit of {limit} entries")
            values.update(zip(node.output, results, strict=False))
        return _defined(graph.output[0].name, values)

    sample = torch.full(shape if batch == 0 else (1, *shape), 0.5, dtype=dtype, device="cpu")
    source = _Runtime(model.SerializeToString(), name, dtype, batch)
    network = record(run, source, sample, shape, [*weights.values()], batched=batch not in (0, 1))
    cubic = any(a.s == b"cubic" for node in graph.node for a in node.attribute)
    return replace(network, approximate="a cubic Resize") if cubic else network


def _batch_and_shape(declared: Any, given: Shape | None) -> tuple[int | None, Shape]:
    """The batch size (None if it is free, 0 if there is no such axis), and one input's shape."""
    sizes = [d.dim_value if d.dim_value > 0 else None for d in declared.shape.dim]
    if given is not None and not declared.HasField("shape"):
        sizes = [None, *given]
    if sizes[1:] and given == (math.prod([sizes[0] or 1, *(n or 0 for n in sizes[1:])]),):
        given = None  # A flat input, as VNN-LIB has it, fits any shape of its size.
    if given is not None:
        has_batch = len(given) != len(sizes)
    else:
        has_batch = len(sizes) > 1 and (sizes[0] in (None, 1) or len(sizes) == 4)
    batch, *sample = sizes if has_batch and sizes else [0, *sizes]
    shown = tuple("?" if n is None else n for n in sample)
    if given is None and (not sample or None in sample):
        raise MissingShape(f"the file's input has shape {shown}: pass input_shape to complete it")
    shape = given or tuple(n or 0 for n in sample)
    if len(shape) != len(sample) or any(n not in (None, m) for n, m in zip(sample, shape)):  # noqa: B905
        raise ModelError(f"the model takes inputs of shape {shown}, not {shape}")
    onnx_file.limited([batch or 1, *shape])
    return batch, shape


def _defined(name: str, values: dict[str, Tensor | None]) -> Tensor | None:
    if name not in values:
        raise FormatError(f"the graph uses {name!r} before any node computes it")
    return values[name]


@cache
def _options(operator: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(operator).parameters.values()
    return {p.name for p in parameters if p.kind not in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL)}


def _attribute(proto: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(proto)
    if isinstance(value, onnx.TensorProto):
        return onnx_file.tensor(value)
    return value.decode() if isinstance(value, bytes) else value


def _evaluate(
    node: onnx.NodeProto, values: dict[str, Tensor | None], tracer: Tracer, opset: int, batch: int
) -> list[Tensor | None]:
    """A node's outputs. They are None downstream of a refusal."""
    if node.domain not in onnx_file.STANDARD_DOMAINS or node.op_type not in OPERATORS:
        raise Refused("")
    operator = OPERATORS[node.op_type]
    context = {"_opset": opset, "_outputs": len(node.output), "_batch": batch}
    if unknown := {a.name for a in node.attribute} - (_options(operator) - context.keys()):
        raise Refused(f"its attributes {sorted(unknown)} are not supported")
    if any(_defined(name, values) is None for name in node.input if name):
        return [None] * len(node.output)
    options = {a.name: _attribute(a) for a in node.attribute}
    options |= {key: value for key, value in context.items() if key in _options(operator)}
    with torch.device("cpu"), tracer:
        result = operator(*(values[name] if name else None for name in node.input), **options)
    results = [result] if isinstance(result, Tensor) else list(result)
    if any(node.output[len(results) :]) and node.op_type != "Dropout":
        raise Refused("only its first output is supported")
    return results


class _Runtime:
    """onnxruntime on the user's model, with its default optimisations."""

    def __init__(self, model: bytes, name: str, dtype: torch.dtype, batch: int | None) -> None:
        self.model, self.name, self.dtype, self.batch = model, name, dtype, batch
        self._session: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_session": None}

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = inputs.detach().to("cpu", self.dtype)
        if self.batch is None:
            outputs = self._run(rows)
        elif self.batch == 0:
            outputs = torch.stack([self._run(row) for row in rows])
        else:
            padded = torch.cat([rows, rows.new_zeros(-len(rows) % self.batch, *rows.shape[1:])])
            parts = [self._run(part).reshape(self.batch, -1) for part in padded.split(self.batch)]
            outputs = torch.cat(parts)[: len(rows)]
        return outputs.reshape(len(rows), -1).to(inputs.device)

    def _run(self, inputs: Tensor) -> Tensor:
        try:
            if self._session is None:
                options = onnxruntime.SessionOptions()
                options.log_severity_level = 4
                options.intra_op_num_threads = torch.get_num_threads()
                options.add_session_config_entry("session.intra_op.allow_spinning", "0")
                providers = ["CPUExecutionProvider"]
                self._session = onnxruntime.InferenceSession(
                    self.model, options, providers, enable_fallback=False
                )
            return torch.from_numpy(self._session.run(None, {self.name: inputs.numpy()})[0])
        except Exception as error:
            raise ModelError(f"onnxruntime cannot run the model: {first_line(error)}") from error
