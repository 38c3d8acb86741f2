"""The same bounds from auto_LiRPA, which is never a dependency: put its checkout on PYTHONPATH."""

import math
import warnings
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm
from harness import Data, timed
from onnx.helper import get_attribute_value
from onnx.numpy_helper import to_array
from torch import Tensor, nn

import boundprop as bp


class Normalised(nn.Module):
    def __init__(self, operation: str, constant: Tensor) -> None:
        super().__init__()
        self.operation = operation
        self.register_buffer("constant", constant)

    def forward(self, x: Tensor) -> Tensor:
        return x - self.constant if self.operation == "Sub" else x * (1 / self.constant)


def sequential(path: Any) -> nn.Sequential:
    """A plain chain of ONNX operators as a module."""
    graph, layers = onnx.load(path).graph, []
    tensors = {tensor.name: torch.tensor(to_array(tensor)) for tensor in graph.initializer}
    for node in graph.node:
        values = [tensors[name] for name in node.input[1:]]
        options = {a.name: get_attribute_value(a) for a in node.attribute}
        if node.op_type in ("Sub", "Div"):
            layers.append(Normalised(node.op_type, *values))
        elif node.op_type in ("Conv", "Gemm"):
            outputs, inputs, *kernel = values[0].shape
            geometry = (kernel, options["strides"], options["pads"][:2]) if kernel else ()
            layers.append((nn.Conv2d if kernel else nn.Linear)(inputs, outputs, *geometry))
            layers[-1].load_state_dict(dict(zip(("weight", "bias"), values, strict=True)))
        else:
            layers.append({"Relu": nn.ReLU, "Flatten": nn.Flatten}[node.op_type]())
    return nn.Sequential(*layers).eval()


class Encoded(nn.Module):
    """A network behind the reduced Fourier encoder and the clip, with parameters in [-1, 1]."""

    def __init__(self, model: nn.Module, basis: Tensor) -> None:
        super().__init__()
        self.model, self.shape = model, basis.shape[1:]
        self.encoder = nn.Linear(len(basis), math.prod(self.shape), bias=False)
        self.encoder.weight.data = basis.flatten(1).T.float().contiguous()

    def forward(self, t: Tensor, images: Tensor) -> Tensor:
        x = self.encoder(t).view(-1, *self.shape) + images
        return self.model(1 - F.relu(1 - F.relu(x)))


def one_bound(data: Data, network: str, change: Any, method: str) -> tuple[int, float]:
    """Images verified, and milliseconds for each at the best of a few batch sizes."""
    model, (images, labels) = sequential(data.path(network)).to(data.device), data.images(network)
    if isinstance(change, bp.Linf):
        lower, upper = (images - change.eps).clamp(0, 1), (images + change.eps).clamp(0, 1)
        inputs, options = [images], {}
    else:
        (step,) = bp.Spec(images[:1], labels[:1], change).pipeline(images.device).steps
        corners, index = step.region.upper[0].diag(), labels.new_zeros(step.region.size)
        model = Encoded(model, step.apply(torch.zeros_like(images[:1]), corners, index))
        upper = images.new_ones(len(images), len(corners))
        # Its patch mode fails on this encoder.
        lower, inputs, options = -upper, [0 * upper, images], {"conv_mode": "matrix"}
    classes = torch.eye(10, device=images.device)
    rows = torch.stack([(classes[n] - classes)[classes[n] == 0] for n in labels])
    with warnings.catch_warnings(action="ignore"):
        bounded = BoundedModule(model, tuple(x[:1] for x in inputs), options)

    @torch.no_grad()
    def margins(first: int, size: int) -> Tensor:
        part = slice(first, first + size)
        box = PerturbationLpNorm(norm=math.inf, x_L=lower[part], x_U=upper[part])
        x = BoundedTensor(inputs[0][part], box), *(x[part] for x in inputs[1:])
        return bounded.compute_bounds(x, C=rows[part], method=method, bound_upper=False)[0].amin(1)

    def pace(size: int) -> float:
        return min(timed(lambda: margins(0, size))[1] for _ in range(2)) / min(size, len(images))

    size = min((1, 4, 10) if method == "CROWN" else (10, 25, 100), key=pace)

    def everything() -> Tensor:
        return torch.cat([margins(first, size) for first in range(0, len(images), size)])

    found, seconds = timed(everything)
    if seconds < 0.5:
        seconds = min(timed(everything)[1] for _ in range(5))
    return int((found > 0).sum()), 1000 * seconds / len(images)
