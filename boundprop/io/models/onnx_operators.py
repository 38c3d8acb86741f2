"""ONNX operators, as torch calls.

Inputs are positional and attributes are keywords, so an attribute that a function does not name is
refused. What older opsets give as an attribute and newer ones as an input can be either.
`_opset`, `_outputs` and `_batch` (a fixed batch size) come from the graph.
"""

import math
from collections.abc import Callable
from functools import reduce
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor

from boundprop.io.models.graph import Refused, Rule
from boundprop.io.models.onnx_file import limited

DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT16: torch.float16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.BOOL: torch.bool,
}


def listed(values: Any) -> list[Any]:
    """Numbers that are given as an attribute, as an input, or not at all."""
    return values.flatten().tolist() if isinstance(values, Tensor) else list(values or [])


def _met(*shapes: Any) -> list[int]:
    """The shape that these broadcast to, within the size limit."""
    axes = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return limited([max(sizes) if min(sizes) else 0 for sizes in axes][::-1])


def _broadcasting(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def within_limit(*inputs: Tensor) -> Tensor:
        _met(*(x.shape for x in inputs))
        return function(*inputs)

    return within_limit


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def over(
        x: Tensor, /, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not listed(axes) and noop_with_empty_axes:
            return x
        return function(x, listed(axes) or list(range(x.ndim)), bool(keepdims))

    return over


def _product(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    y = reduce(lambda y, axis: y.prod(axis, keepdim=True), axes, x)
    return y if keepdim else y.squeeze(axes)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, /: function(x)


_UNARY = "Abs Ceil Erf Exp Floor Log Neg Reciprocal Relu Sigmoid Sqrt Tanh"
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _unary(getattr(torch, name.lower())) for name in _UNARY.split()},
    "Add": _broadcasting(torch.add),
    "Sub": _broadcasting(torch.sub),
    "Mul": _broadcasting(torch.mul),
    "Div": _broadcasting(_divide),
    "Pow": _broadcasting(lambda a, b: torch.pow(a, b).to(a.dtype)),
    "Sum": _broadcasting(lambda *inputs: reduce(torch.add, inputs)),
    "Mean": _broadcasting(lambda *inputs: reduce(torch.add, inputs) / len(inputs)),
    "Max": _broadcasting(lambda *inputs: reduce(torch.maximum, inputs)),
    "Min": _broadcasting(lambda *inputs: reduce(torch.minimum, inputs)),
    "Equal": _broadcasting(torch.eq),
    "Greater": _broadcasting(torch.gt),
    "Less": _broadcasting(torch.lt),
    "Where": _broadcasting(torch.where),
    "Not": _unary(torch.logical_not),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _reduction(_product),
    "Identity": lambda x, /: x,
    "CastLike": lambda x, like, /, *, saturate=1: x.to(like.dtype),
    "Clip": lambda x, /, min=None, max=None: x if min is max is None else x.clamp(min, max),
    "LeakyRelu": lambda x, /, *, alpha=0.01: F.leaky_relu(x, alpha),
    "Elu": lambda x, /, *, alpha=1.0: F.elu(x, alpha),
    "Softplus": lambda x, /: F.softplus(x, 1.0, math.inf),
    "Gelu": lambda x, /, *, approximate="none": F.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, /, *, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "HardSwish": lambda x, /: F.hardswish(x),
    "Swish": lambda x, /, *, alpha=1.0: x * (x * alpha).sigmoid(),
    "Shape": lambda x, /, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.long),
    "Size": lambda x, /: torch.tensor(x.numel()),
    "Transpose": lambda x, /, *, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Flatten": lambda x, /, *, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Squeeze": lambda x, /, axes=None: x.squeeze() if axes is None else x.squeeze(listed(axes)),
}


def operator(name: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        OPERATORS[name] = function
        return function

    return register


@operator("Constant")
def constant(
    *,
    value: Tensor | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Tensor:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.long)
    return torch.tensor(value_floats if value_float is None else value_float, dtype=torch.float32)


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, /, *, value: Tensor | None = None) -> Tensor:
    value = torch.zeros((), dtype=torch.float32) if value is None else value.reshape(())
    return value.expand(limited(listed(shape)))


@operator("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, /) -> Tensor:
    (count,) = limited([max(math.ceil((limit.item() - start.item()) / delta.item()), 0)])
    return start + delta * torch.arange(count, dtype=start.dtype)


@operator("Cast")
def cast(x: Tensor, /, *, to: int, saturate: int = 1) -> Tensor:
    """`saturate` concerns only the 8-bit formats, which are refused."""
    if to not in DTYPES:
        raise Refused(f"it casts to data type {to}")
    return x.to(DTYPES[to])


@operator("Mod")
def modulo(a: Tensor, b: Tensor, /, *, fmod: int = 0) -> Tensor:
    return _broadcasting(torch.fmod if fmod else torch.remainder)(a, b)


@operator("Dropout")
def dropout(x: Tensor, /, ratio: Any = 0.5, training: Any = False, *, seed: int = 0) -> Tensor:
    if training and (ratio is None or ratio):
        raise Refused("it is in training mode: call eval() before the export")
    return x


@operator("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    /,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    _outputs: int,
) -> Tensor:
    if training_mode or _outputs > 1:
        raise Refused("it is in training mode: call eval() before the export")
    if not spatial:
        raise Refused("spatial=0 is not supported")
    return F.batch_norm(x, mean, variance, scale, bias, False, momentum, epsilon)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor, /) -> Tensor:
    if slope.numel() == 1:
        return F.prelu(x, slope.reshape(1))
    return F.prelu(x.reshape(1, -1), slope.expand(x.shape).flatten()).reshape(x.shape)


@operator("MatMul")
def matmul(a: Tensor, b: Tensor, /) -> Tensor:
    limited([*_met(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:]])
    return torch.matmul(a, b)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = matmul(a.t() if transA else a, b.t() if transB else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None else torch.add(y, c.expand(y.shape), alpha=beta)


def _softmax(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def over(x: Tensor, /, *, axis: int | None = None, _opset: int) -> Tensor:
        if _opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return over


OPERATORS |= {"Softmax": _softmax(torch.softmax), "LogSoftmax": _softmax(torch.log_softmax)}


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor, /, *, allowzero: int = 0, _batch: int) -> Tensor:
    sizes = [x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(listed(shape))]
    # A fixed batch size is written into the graph's shapes, and one sample is traced.
    if sizes[:1] == [_batch] and x.shape[:1] == (1,) and x.is_floating_point():
        sizes[0] = _batch if math.prod(sizes) == x.numel() else 1
    return x.reshape(sizes)


@operator("Unsqueeze")
def unsqueeze(x: Tensor, /, axes: Any) -> Tensor:
    rank = x.ndim + len(listed(axes))
    return reduce(torch.unsqueeze, sorted(axis % rank for axis in listed(axes)), x)


@operator("Expand")
def expand(x: Tensor, shape: Tensor, /) -> Tensor:
    return x.expand(_met(x.shape, listed(shape)))


@operator("Tile")
def tile(x: Tensor, repeats: Tensor, /) -> Tensor:
    limited([*x.shape, *listed(repeats)])
    return x.repeat(listed(repeats))


@operator("Concat")
def concat(*inputs: Tensor, axis: int) -> Tensor:
    limited([sum(x.numel() for x in inputs)])
    return torch.cat(inputs, axis)


@operator("Split")
def split(
    x: Tensor, /, split: Any = None, *, axis: int = 0, num_outputs: int = 0, _outputs: int
) -> Any:
    return x.split(listed(split) or math.ceil(x.shape[axis] / (num_outputs or _outputs)), axis)


@operator("Gather")
def gather(x: Tensor, indices: Tensor, /, *, axis: int = 0) -> Tensor:
    axis = range(x.ndim)[axis]
    shape = limited([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])
    return x[(slice(None),) * axis + (indices.flatten(),)].reshape(shape)


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, /, *, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise Refused(f"it has batch_dims={batch_dims}")
    limited([*indices.shape[:-1], *x.shape[indices.shape[-1] :]])
    return x[indices.unbind(-1)]


@operator("Slice")
def sliced(x: Tensor, /, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    count = len(listed(starts))
    axes, steps = listed(axes) or range(count), listed(steps) or [1] * count
    for start, end, axis, step in zip(listed(starts), listed(ends), axes, steps, strict=True):
        kept = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        x = x.index_select(axis, torch.tensor(kept, dtype=torch.long))
    return x
