"""Imports of matrix products, sums, maxima and concatenation, at any rank."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from boundprop.io.models.elementwise import add, divide, maximum, minimum, negate, scaled
from boundprop.io.models.graph import Opaque, Refused, Value, rule, unbatched
from boundprop.layers import Concat, Dense

Axes = int | Sequence[int] | None


@rule("linear")
def linear(input: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
    if not isinstance(input, Value):
        raise Refused("a weight depends on the input")
    x, graph = input, input.graph
    matrix = torch.atleast_2d(graph.constant(weight))
    shape = (*x.shape[:-1], *weight.shape[:-1])
    if x.index.numel() != x.shape[-1]:
        node = x.arranged(unbatched(x.index))
    elif x.whole:
        # The columns take the stored order, so a flattened feature map is never rearranged.
        order = x.stored(graph.positions(x.shape)).flatten()
        node, flat = x.arranged(graph.positions(order.shape)), graph.positions(order.shape)
        matrix = matrix if order.equal(flat) else matrix.index_select(1, order)
    else:
        node = x.arranged(x.index.flatten())
    layer = Dense(matrix.contiguous(), None if bias is None else graph.constant(bias))
    stored = (*graph.nodes[node].shape[:-1], len(matrix))
    return graph.emit(layer, (node,), stored, graph.positions(shape))


def along(x: Value, axis: int, matrix: Tensor) -> Value:
    """A matrix applied to one axis."""
    y = linear(x.moved(x.index.movedim(axis, -1)), matrix)
    return y.moved(y.index.movedim(-1, axis))


@rule("matmul mm mv bmm dot")
def matmul(input: Any, other: Any) -> Value:
    on_left = isinstance(other, Value)
    x, weight = (other, input) if on_left else (input, other)
    if isinstance(weight, Value):
        raise Refused("both factors depend on the input")
    if math.prod(weight.shape[:-2]) > 1:
        raise Refused("its weight is a stack of matrices")
    matrix = weight.reshape(weight.shape[-2:])
    if on_left and len(x.shape) > 1:
        y = along(x, -2, torch.atleast_2d(matrix))
        y = y if matrix.ndim == 2 else y.moved(y.index.squeeze(-2))
    else:
        y = linear(x, matrix if on_left else matrix.t())
    missing = weight.ndim - (len(x.shape) == 1) - len(y.shape) if weight.ndim > 2 else 0
    return y.moved(y.index[(None,) * missing])


@rule("addmm")
def addmm(input: Any, mat1: Any, mat2: Any) -> Value:
    return add(matmul(mat1, mat2), input)


def filled(x: Value, index: Tensor, constants: Tensor) -> Value:
    """The entries of x's node at `index`, and `constants` wherever `index` is negative."""
    given = index >= 0
    if given.all():
        return x.moved(index)
    gathered = x.moved(index.where(given, x.index.flatten()[0]))
    return scaled(gathered, given, constants.where(~given, 0.0) if constants.any() else None)


@rule("cat concat concatenate")
def concatenate(tensors: Sequence[Value | Tensor], dim: int = 0) -> Value:
    values = [part for part in tensors if isinstance(part, Value)]
    graph, nodes = values[0].graph, list(dict.fromkeys(value.node for value in values))
    sizes = [graph.nodes[node].size for node in nodes]
    indices, constants = [], []
    for part in (part for part in tensors if math.prod(part.shape)):
        if isinstance(part, Value):
            indices.append(part.index + sum(sizes[: nodes.index(part.node)]))
            constants.append(torch.zeros_like(part.index, dtype=graph.dtype))
        else:
            constants.append(graph.constant(part))
            indices.append(torch.full_like(constants[-1], -1, dtype=torch.long))
    joined = values[0]
    if len(nodes) > 1:
        layer = Concat(tuple(graph.nodes[node].shape for node in nodes))
        joined = graph.emit(layer, nodes, (sum(sizes),), graph.positions([sum(sizes)]))
    return filled(joined, torch.cat(indices, dim), torch.cat(constants, dim))


@rule("stack")
def stack(tensors: Sequence[Value | Tensor], dim: int = 0) -> Value:
    def raised(part: Value | Tensor) -> Value | Tensor:
        return (
            part.moved(part.index.unsqueeze(dim))
            if isinstance(part, Value)
            else part.unsqueeze(dim)
        )

    return concatenate([raised(part) for part in tensors], dim)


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
    index, _, shape = _grouped(input, dim, keepdim)
    y = linear(input.moved(index), index.new_ones(1, index.shape[1], dtype=torch.float32))
    return y.moved(y.index.reshape(shape))


@rule("mean")
def mean(input: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    y = total(input, dim, keepdim)
    return divide(y, y.index.new_tensor(input.index.numel() // y.index.numel()).double())


def largest(x: Value) -> Value:
    """The maximum over the first axis, as a balanced tree. An odd one out enters twice."""
    while (count := x.shape[0]) > 1:
        half = (count + 1) // 2
        second = x.moved(x.index[-half:]).settled()
        x = maximum(x.moved(x.index[:half]), second)
    return x.moved(x.index[0])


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
        return input.settled().then(Opaque(name, "it is not the last operation"))

    rule(f"{name} special_{name}")(final)


_softmax("softmax")
_softmax("log_softmax")
