"""Imports of elementwise arithmetic and of activations."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from boundprop.io.models.graph import Refused, Value, rule
from boundprop.layers import (
    ELU,
    GELU,
    Activation,
    Add,
    Clamp,
    Hardswish,
    LeakyReLU,
    ReLU,
    Scale,
    Sigmoid,
    SiLU,
    Softplus,
    Tanh,
)

Operand = Value | Tensor | float


def broadcast(x: Value, *shapes: tuple[int, ...]) -> Value:
    """`x` expanded to meet these shapes, as the whole of a node."""
    others = (x.index.new_zeros(()).expand(shape) for shape in shapes)
    index = torch.broadcast_tensors(x.index, *others)[0]
    return (x if index.shape == x.shape else x.moved(index)).settled()


def scaled(
    x: Value, factor: Any = 1.0, shift: Any = None, size: Tensor | None = None, folded: int = 0
) -> Value:
    """factor x + shift, where `size` and `folded` are as in `Affine`."""
    given = [None if c is None else x.graph.constant(c) for c in (factor, shift, size)]
    x = broadcast(x, *(c.shape for c in given if c is not None))
    weight, bias, bias_size = (None if c is None else x.aligned(c) for c in given)
    assert weight is not None
    return x.then(Scale(weight, bias, bias_size, folded))


def summed(a: Value, b: Value, signs: tuple[int, int]) -> Value:
    if not a.whole and b.whole:
        a, b, signs = b, a, signs[::-1]
    a = broadcast(a, b.shape)
    return a.then(Add(signs), b.arranged(a.stored(b.index)))


def activated(x: Value, layer: Activation) -> Value:
    return x.settled().then(layer)


def value_first(a: Operand, b: Operand) -> tuple[Value, Any]:
    if isinstance(a, Value):
        return a, b
    assert isinstance(b, Value)
    return b, a


@rule("add")
def add(input: Operand, other: Operand, *, alpha: float = 1) -> Value:
    if abs(alpha) != 1:
        other, alpha = scaled(other, alpha) if isinstance(other, Value) else other * alpha, 1
    if isinstance(input, Value) and isinstance(other, Value):
        return summed(input, other, (1, int(alpha)))
    x, constant = value_first(input, other)
    if x is input:
        return scaled(x, 1.0, x.graph.constant(constant) * alpha)
    return scaled(x, alpha, constant)


@rule("sub subtract")
def subtract(input: Operand, other: Operand, *, alpha: float = 1) -> Value:
    return add(input, other, alpha=-alpha)


@rule("rsub")
def subtract_from(input: Operand, other: Operand) -> Value:
    return subtract(other, input)


@rule("neg negative")
def negate(input: Value) -> Value:
    return scaled(input, -1.0)


@rule("div divide true_divide truediv")
def divide(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Value:
    if isinstance(other, Value) or not isinstance(input, Value):
        raise Refused("the divisor depends on the input")
    if rounding_mode is not None:
        raise Refused("it rounds")
    return scaled(input, 1 / input.graph.constant(other).double(), folded=1)


@rule("batch_norm")
def batch_norm(
    input: Value,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    def channels(values: Tensor | None, default: float = 0.0) -> Tensor:
        values = input.graph.constant(default if values is None else values).double()
        return values.reshape(-1, *[1] * (len(input.shape) - 2))

    factor = channels(weight, 1.0) / (channels(running_var) + eps).sqrt()
    moved, shift = channels(running_mean) * factor, channels(bias)
    return scaled(input, factor, shift - moved, shift.abs() + moved.abs(), folded=5)


@rule("maximum")
def maximum(input: Operand, other: Operand) -> Value:
    """max(a, b) = b + relu(a - b)."""
    x, y = value_first(input, other)
    return add(activated(subtract(x, y), ReLU()), y) if _varies(y) else clamp(x, y, None)


@rule("minimum")
def minimum(input: Operand, other: Operand) -> Value:
    """min(a, b) = b - relu(b - a)."""
    x, y = value_first(input, other)
    return subtract(y, activated(subtract(y, x), ReLU())) if _varies(y) else clamp(x, None, y)


def _varies(limit: Operand | None) -> bool:
    """Whether a limit is more than one fixed number."""
    if isinstance(limit, Tensor):
        return limit.numel() > 1 or limit.requires_grad
    return isinstance(limit, Value)


@rule("clamp clip")
def clamp(input: Operand, min: Any = None, max: Any = None) -> Value:
    if _varies(min) or _varies(max):
        raised = input if min is None else maximum(input, min)
        return value_first(raised, raised)[0] if max is None else minimum(raised, max)
    assert isinstance(input, Value)
    x = broadcast(input, *(limit.shape for limit in (min, max) if isinstance(limit, Tensor)))
    limits = [-math.inf if min is None else float(min), math.inf if max is None else float(max)]
    low, high = torch.tensor(limits, dtype=x.graph.dtype, device="cpu").tolist()
    if not low <= high or math.inf in (low, -high):
        raise Refused(f"its limits are {low} and {high}")
    if (low, high) == (-math.inf, math.inf):
        return x
    return x.then(ReLU() if (low, high) == (0, math.inf) else Clamp(low, high))


@rule("clamp_min")
def clamp_min(input: Operand, min: Operand) -> Value:
    return clamp(input, min, None)


@rule("clamp_max")
def clamp_max(input: Operand, max: Operand) -> Value:
    return clamp(input, None, max)


@rule("hardtanh")
def hardtanh(input: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    return clamp(input, min_val, max_val)


@rule("hardsigmoid")
def hardsigmoid(input: Value) -> Value:
    return clamp(add(divide(input, 6.0), 0.5), 0.0, 1.0)


@rule("prelu")
def prelu(input: Value, weight: Tensor) -> Value:
    x, slope = input.settled(), input.graph.constant(weight)
    return x.then(LeakyReLU(x.aligned(slope.reshape(-1, *[1] * (len(x.shape) - 2)))))


@rule("leaky_relu")
def leaky_relu(input: Value, negative_slope: float = 0.01) -> Value:
    return activated(input, LeakyReLU(float(input.graph.constant(negative_slope))))


@rule("elu")
def elu(input: Value, alpha: float = 1.0) -> Value:
    return activated(input, ELU(float(input.graph.constant(alpha))))


def _activation(names: str, make: Callable[..., Activation]) -> None:
    rule(names)(lambda input, *args, **kwargs: activated(input, make(*args, **kwargs)))


_activation("relu", ReLU)
_activation("relu6", lambda: Clamp(0.0, 6.0))
_activation("abs absolute", lambda: LeakyReLU(-1.0))
_activation("sigmoid expit special_expit", Sigmoid)
_activation("tanh", Tanh)
_activation("softplus", lambda beta=1.0, threshold=20.0: Softplus(beta, threshold))
_activation("gelu", lambda approximate="none": GELU(approximate))
_activation("silu", SiLU)
_activation("hardswish", Hardswish)
