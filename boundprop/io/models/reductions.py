"""Imports of sums, means, extremes and the softmax, over any axes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from boundprop.io.models.convolution import window_sums
from boundprop.io.models.elementwise import divide, maximum, minimum, negate
from boundprop.io.models.graph import Opaque, Refused, Value, rule
from boundprop.io.models.linear import linear

Axes = int | Sequence[int] | None
SOFTMAXES = {
    name: Opaque(name, "it is not the last operation") for name in ("softmax", "log_softmax")
}


def _grouped(x: Value, dim: Axes, keepdim: bool) -> tuple[Tensor, list[int], list[int]]:
    """x's index as kept x reduced entries, the reduced axes, and the shape of a reduction."""
    rank = len(x.shape)
    axes = sorted(axis % rank for axis in ([dim] if isinstance(dim, int) else dim or range(rank)))
    if x.graph.batched and 0 in axes and x.shape[0] == 1:
        raise Refused("it mixes the samples of a batch")
    kept = [axis for axis in range(rank) if axis not in axes]
    index = x.index.permute(kept + axes).reshape(-1, math.prod(x.shape[axis] for axis in axes))
    shape = [n if axis in kept else 1 for axis, n in enumerate(x.shape) if keepdim or axis in kept]
    return index, axes, shape


@rule("sum")
def total(input: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    index, axes, shape = _grouped(input, dim, keepdim)
    if len(input.shape) == 4 and input.shape[0] == 1 and axes == [2, 3]:
        y = window_sums(input, input.shape[2:])
    else:
        y = linear(input.moved(index), index.new_ones(1, index.shape[1], dtype=torch.float32))
    return y.moved(y.index.reshape(shape))


@rule("mean")
def mean(input: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    y = total(input, dim, keepdim)
    return divide(y, y.index.new_tensor(input.index.numel() // y.index.numel()).double())


def largest(x: Value) -> Value:
    """The maximum over the first axis, as a tree that halves it. An odd one out joins last."""
    count = x.shape[0]
    if count == 1:
        return x.moved(x.index[0])
    if count % 2:
        return maximum(largest(x.moved(x.index[:-1])), x.moved(x.index[-1]))
    first, second = x.index.chunk(2)
    return largest(maximum(x.moved(first), x.moved(second).settled()))


@rule("amax")
def amax(input: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    index, _, shape = _grouped(input, dim, keepdim)
    y = largest(input.moved(index.t()))
    return y.moved(y.index.reshape(shape))


@rule("amin")
def amin(input: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return negate(amax(negate(input), dim, keepdim))


def _extreme(name: str, of_two: Any, over_axes: Any) -> None:
    """torch's `max` and `min` take two tensors, or an axis and then also return the positions."""

    def either(input: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if other is not None or isinstance(dim, Value | Tensor):
            return of_two(input, dim if other is None else other)
        y = over_axes(input, dim, keepdim)
        return y if dim is None else (y, y.settled().then(Opaque(f"arg{name}")))

    rule(name)(either)


_extreme("max", maximum, amax)
_extreme("min", minimum, amin)


def _softmax(name: str) -> None:
    def final(
        input: Value, dim: int | None = None, dtype: Any = None, _stacklevel: int = 3
    ) -> Value:
        axis = (0 if len(input.shape) in (1, 3) else 1) if dim is None else dim
        if input.shape[axis] != input.index.numel():
            raise Refused("only a softmax over all the outputs can be left off")
        return input.settled().then(SOFTMAXES[name])

    rule(f"{name} special_{name}")(final)


_softmax("softmax")
_softmax("log_softmax")


@rule("log")
def logarithm(input: Value) -> Value:
    graph = input.graph
    if graph.opaque.get(input.node) is not SOFTMAXES["softmax"]:
        raise Refused("")
    inputs = graph.nodes[input.node].inputs
    return graph.emit(SOFTMAXES["log_softmax"], inputs, input.stored_shape, input.index)
