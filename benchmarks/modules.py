"""The networks as torch modules, for auto_LiRPA, for training, and as a second source."""

import runpy
from pathlib import Path

import onnx
import torch
from onnx.helper import get_attribute_value
from onnx.numpy_helper import to_array
from torch import Tensor, nn

# A Reshape of these files flattens, and the operators that work out its shape are not needed.
_PLAIN = {"Relu": nn.ReLU, "Sigmoid": nn.Sigmoid, "Flatten": nn.Flatten, "Reshape": nn.Flatten}
_SHAPES = ("Shape", "Constant", "Gather", "Unsqueeze", "Concat")


class Normalised(nn.Module):
    def __init__(self, operation: str, constant: Tensor) -> None:
        super().__init__()
        self.operation = operation
        self.register_buffer("constant", constant if operation == "Sub" else 1 / constant)

    def forward(self, x: Tensor) -> Tensor:
        return x - self.constant if self.operation == "Sub" else x * self.constant


class Added(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y


class Rebuilt(nn.Module):
    """One of the benchmarks' ONNX files, operator by operator."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        graph = onnx.load(path).graph
        tensors = {tensor.name: torch.tensor(to_array(tensor)) for tensor in graph.initializer}
        nodes = [node for node in graph.node if node.op_type not in _SHAPES]
        names = [graph.input[0].name, *(node.output[0] for node in nodes)]
        self.wiring = [[names.index(x) for x in node.input if x in names] for node in nodes]
        self.layers = nn.ModuleList(
            _layer(node, [tensors[x] for x in node.input if x in tensors]) for node in nodes
        )
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        values = [x]
        for layer, inputs in zip(self.layers, self.wiring, strict=True):
            values.append(layer(*(values[k] for k in inputs)))
        return values[-1]


def _layer(node: onnx.NodeProto, tensors: list[Tensor]) -> nn.Module:
    if node.op_type in ("Sub", "Div"):
        return Normalised(node.op_type, *tensors)
    if node.op_type not in ("Conv", "Gemm"):
        return (_PLAIN | {"Add": Added})[node.op_type]()
    options = {a.name: get_attribute_value(a) for a in node.attribute}
    outputs, inputs, *kernel = tensors[0].shape
    geometry = (kernel, options["strides"], options["pads"][:2]) if kernel else ()
    layer = (nn.Conv2d if kernel else nn.Linear)(inputs, outputs, *geometry)
    layer.load_state_dict(dict(zip(("weight", "bias"), tensors, strict=True)))
    return layer


def untrained_cnn7() -> nn.Module:
    """That of models/, with BatchNorm."""
    torch.manual_seed(0)
    return runpy.run_path(str(Path(__file__).parents[1] / "models/architectures.py"))["cnn7"]()


def untrained_cnn(side: int) -> nn.Module:
    """Two convolutions and two linear layers, for 3 x side x side."""
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(2 * side**2, 100), nn.ReLU(), nn.Linear(100, 10)),
    ).eval()
