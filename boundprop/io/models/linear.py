"""Imports of matrix products and concatenation, at any rank."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from boundprop.io.models.elementwise import add, scaled
from boundprop.io.models.graph import Refused, Value, rule, unbatched
from boundprop.layers import Concat, Dense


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


def selected(mask: Tensor, first: Any, second: Any) -> Value:
    """`first` where a constant mask holds, and `second` elsewhere."""
    graph = (first if isinstance(first, Value) else second).graph
    parts = [x if isinstance(x, Value) else graph.constant(x) for x in (first, second)]
    joined = concatenate([_moved(part, torch.flatten) for part in parts])
    indices = joined.index.split([math.prod(part.shape) for part in parts])
    yes, no = (index.view(part.shape) for index, part in zip(indices, parts, strict=True))
    return joined.moved(torch.where(mask, yes, no))


def _moved(x: Value | Tensor, move: Callable[[Tensor], Tensor]) -> Value | Tensor:
    return x.moved(move(x.index)) if isinstance(x, Value) else move(x)


@rule("stack")
def stack(tensors: Sequence[Value | Tensor], dim: int = 0) -> Value:
    return concatenate([_moved(part, lambda x: x.unsqueeze(dim)) for part in tensors], dim)
