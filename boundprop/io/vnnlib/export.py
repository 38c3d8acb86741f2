"""One input's problem as ONNX and VNN-LIB: the encoder is grafted in front of the user's model.

The exported network takes the parameters of the perturbations, and the query bounds them by a box.
"""

import io
import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from boundprop.errors import ModelError, SpecError
from boundprop.io.models import load, onnx_file
from boundprop.io.vnnlib.declarations import Declared
from boundprop.io.vnnlib.writer import query_lines
from boundprop.layers import Clamp
from boundprop.regions import Hyperbox
from boundprop.specs import checks
from boundprop.specs.linear import affine_form, check_linear
from boundprop.specs.pixel import Noise, Pixels
from boundprop.specs.spec import Spec, check_spec
from boundprop.specs.task import Task

_AROUND = (
    "the exported set is a box around the specification's: unsat carries over, "
    "but a satisfying input may lie outside the specification"
)


@dataclass(frozen=True)
class Exported:
    """The two files. Unless `exact`, their set is a box around the specification's."""

    network: Path
    query: Path
    exact: bool

    def __str__(self) -> str:
        return f"wrote {self.network} and {self.query}" + ("" if self.exact else f"; {_AROUND}")


def export_vnnlib(
    model: nn.Module | str | os.PathLike[str],
    spec: Spec,
    stem: str | os.PathLike[str],
    *,
    index: int = 0,
    version: str = "1.0",
) -> Exported:
    """Write `stem`.onnx and `stem`.vnnlib, which is unsat if input `index` meets the specification.

    Args:
        model: A module in eval mode, or the path of an ONNX file.
        spec: A specification with a linear encoder.
        version: Of VNN-LIB: "1.0" or "2.0".
    """
    check_spec(spec)
    checks.one_of("version", version, ("1.0", "2.0"))
    checks.whole("index", index, 0)
    if not isinstance(model, nn.Module | str | os.PathLike):
        raise ModelError(f"export needs the module or its ONNX file, not a {type(model).__name__}")
    task = Task(load(model, spec.images.shape[1:]), spec, "cpu")
    check_linear(task.pipeline, "export")
    if index >= len(spec):
        raise SpecError(f"index {index} is out of range for {len(spec)} inputs")
    if len(spec.queries.unique()) < len(spec) or task.network.outputs > task.model_outputs:
        raise SpecError("export takes one box for each result, and a property of the outputs alone")
    files = Path(f"{os.fspath(stem)}.onnx"), Path(f"{os.fspath(stem)}.vnnlib")
    if not isinstance(model, nn.Module) and files[0].exists() and files[0].samefile(model):
        raise SpecError(f"{files[0]} is the model itself: choose another stem")

    proto = _exported(model, task) if isinstance(model, nn.Module) else onnx_file.read(Path(model))
    with torch.no_grad():
        graft = _Graft(proto, task, index)
    exact = all(isinstance(step.region, Hyperbox) for step in task.pipeline.steps)
    lines = query_lines(*graft.declared, graft.lower, graft.upper, task.clauses[index], version)
    comments = [] if exact else [f"; Note: {_AROUND}."]
    onnx.save(proto, files[0])
    files[1].write_text("\n".join([*comments, *lines, ""]), encoding="utf-8")
    return Exported(*files, exact)


def _exported(module: nn.Module, task: Task) -> onnx.ModelProto:
    device = next(module.parameters(), task.pipeline.images).device
    sample, buffer = task.inputs(task.pipeline.images[:1]), io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(module, (sample.to(device, task.network.dtype),), buffer, dynamo=False)  # type: ignore[arg-type]
    return onnx.load_model_from_string(buffer.getvalue())


class _Graft:
    """Puts the encoder in front of a model, in place. Values are 1 x pixels, in the model's order.

    Attributes:
        lower, upper: The box of the new input.
        declared: The new input and the output.
    """

    def __init__(self, proto: onnx.ModelProto, task: Task, n: int) -> None:
        self.graph, self.task, self.nodes = proto.graph, task, list[onnx.NodeProto]()
        self.opset = onnx_file.opset(proto)
        (entry,) = onnx_file.inputs(self.graph)
        sizes = [d.dim_value or 1 for d in entry.type.tensor_type.shape.dim]
        shape = task.network.input_shape
        if len(sizes) != len(shape):
            if sizes and sizes[0] > 1:
                raise ModelError(f"export needs a batch of 1 or any size, not {sizes[0]}")
            shape = (1, *shape)

        boxes = [self._box(k, n) for k in range(len(task.pipeline.steps))]
        self.lower, self.upper = torch.cat(boxes, 1)
        result = self.graph.output[0].type.tensor_type.shape.dim
        produced = tuple(d.dim_value or 1 for d in result)
        if math.prod(produced) != task.network.outputs or not produced:
            produced = (1, task.network.outputs)
        alone = len(boxes) == 1 and isinstance(task.pipeline.steps[0], Pixels)
        self.declared = (
            Declared("X", shape if alone else (1, len(self.lower))),
            Declared("Y", produced),
        )
        if alone:
            return

        taken = {name for node in self.graph.node for name in (*node.input, *node.output)}
        taken |= {tensor.name for tensor in self.graph.initializer}
        self.prefix = "encoder"
        while any(name.startswith(self.prefix) for name in taken):
            self.prefix += "_"
        image = self._encoder(n, [box.shape[1] for box in boxes])
        self._add("Reshape", image, torch.tensor(shape, device="cpu"))
        self.nodes[-1].output[0] = entry.name
        kind = entry.type.tensor_type.elem_type
        entry.CopyFrom(helper.make_tensor_value_info(self.prefix, kind, self.declared[0].shape))
        for position, node in enumerate(self.nodes):
            self.graph.node.insert(position, node)
        # Before version 4 of the format, every weight also had to be listed as an input.
        proto.ir_version = max(proto.ir_version, 4)

    def _box(self, k: int, n: int) -> Tensor:
        """2 x P: the ends of a step's inputs. A set of pixels has one input for each pixel."""
        step, images = self.task.pipeline.steps[k], self.task.pipeline.images[[n, n]]
        ends = torch.stack([step.region.lower[n], step.region.upper[n]])
        if isinstance(step, Pixels | Noise):
            return self._flat(step.apply(images * 0, ends, torch.tensor([n, n], device="cpu")))
        return ends

    def _encoder(self, n: int, sizes: list[int]) -> str:
        pipeline, image = self.task.pipeline, ""
        places = torch.arange(sum(sizes), device="cpu").split(sizes)
        for k, (step, clip) in enumerate(zip(pipeline.steps, pipeline.clips, strict=True)):
            term = self._add("Gather", self.prefix, places[k], axis=1) if sizes[1:] else self.prefix
            if not isinstance(step, Pixels | Noise):
                offset, columns = map(self._flat, affine_form(pipeline, k, n))
                term = self._add("Gemm", term, columns.T, offset[0], transB=1)
            elif k == 0 and isinstance(step, Noise):
                term = self._add("Add", term, self._flat(pipeline.images[n, None]))
            image = self._add("Add", image, term) if k else term
            image = self._clipped(image, clip) if clip else image
        return image

    def _clipped(self, image: str, clip: Clamp) -> str:
        if self.opset < 11:
            return self._add("Clip", image, min=clip.low, max=clip.high)
        return self._add("Clip", image, *self.lower.new_tensor([clip.low, clip.high]))

    def _flat(self, images: Tensor) -> Tensor:
        return self.task.inputs(images).flatten(1)

    def _add(self, operator: str, *operands: str | Tensor, **attributes: Any) -> str:
        name, inputs = f"{self.prefix}/{len(self.nodes)}", list[str]()
        for operand in operands:
            if isinstance(operand, Tensor):
                value = (
                    operand.to(self.task.network.dtype) if operand.is_floating_point() else operand
                )
                weight = numpy_helper.from_array(value.detach().numpy(), f"{name}/{len(inputs)}")
                self.graph.initializer.append(weight)
                operand = weight.name
            inputs.append(operand)
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name
