"""The graph that an importer builds.

A tensor of the user's model is a `Value`: a node, and for each entry a position in that node's
stored tensor. Whatever only moves data acts on those positions and costs no layer. A `Reshape` or
`Gather` appears only when a later layer needs a layout that the node does not have.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from boundprop.errors import ModelError
from boundprop.layers import Gather, Layer, Reshape, Shape
from boundprop.network import Node

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a function, which takes torch's arguments, as the import of these torch calls."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


class Refused(Exception):
    """An operation has no sound import in the form in which it is used. The message says why."""


@dataclass(frozen=True)
class Opaque:
    """What a node computes when no layer does. It is an error only if the output depends on it.

    A comparison keeps its `threshold`, since it may turn out to be part of an activation.
    """

    operation: str
    reason: str = ""
    threshold: float | None = None


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that depends on the input, for one sample.

    Attributes:
        index: Of the user's shape, any batch axis included: positions in the flat node.
        unpadded: For a map that was just padded with zeros, the map and the padding in torch's
            order, so that a convolution can do the padding itself.
    """

    graph: "Graph"
    node: int
    index: Tensor
    unpadded: "tuple[Value, tuple[int, ...]] | None" = None

    @property
    def shape(self) -> Shape:
        return tuple(self.index.shape)

    @property
    def stored_shape(self) -> Shape:
        return self.graph.nodes[self.node].shape

    @cached_property
    def whole(self) -> bool:
        """Whether every entry of the node appears exactly once."""
        size = math.prod(self.stored_shape)
        return self.index.numel() == size and bool(self.index.flatten().bincount().max() == 1)

    def moved(self, index: Tensor) -> "Value":
        return Value(self.graph, self.node, index)

    def arranged(self, index: Tensor) -> int:
        """A node that stores the entries at `index`, in that shape."""
        graph, source, shape = self.graph, self.stored_shape, tuple(index.shape)
        if index.numel() != math.prod(source) or not index.equal(graph.positions(shape)):
            for k, node in enumerate(graph.nodes[self.node :], self.node):
                gathers = isinstance(node.layer, Gather) and node.inputs == (self.node,)
                if gathers and index.equal(node.layer.index):  # type: ignore[union-attr]
                    return k
            return graph.append(Gather(source, index), (self.node,), shape)
        if shape == source:
            return self.node
        return graph.append(Reshape(source, shape), (self.node,), shape)

    def settled(self) -> "Value":
        """The same tensor as the whole of a node, channels-last if it looks like a feature map."""
        if self.whole:
            return self
        if len(self.shape) == 4 and self.shape[0] == 1:
            node = self.arranged(self.index[0].permute(1, 2, 0))
            return Value(self.graph, node, self.graph.map_positions(self.graph.nodes[node].shape))
        node = self.arranged(unbatched(self.index))
        return Value(self.graph, node, self.graph.positions(self.shape))

    def stored(self, entries: Tensor) -> Tensor:
        """Integers that broadcast to this whole value's shape, laid out as its node is."""
        flat = entries.new_empty(self.index.numel())
        flat[self.index.flatten()] = entries.expand(self.shape).flatten()
        return flat.view(self.stored_shape)

    def aligned(self, constant: Tensor) -> Tensor:
        """A constant that broadcasts to this whole value, as one that broadcasts to its node."""
        if constant.numel() == 1:
            return constant.reshape(())
        places = self.stored(self.graph.positions(constant.shape))
        for axis in range(places.ndim):
            first = places.narrow(axis, 0, 1)
            if places.equal(first.expand_as(places)):
                places = first
        return constant.flatten()[places]

    def then(self, layer: Layer | Opaque, *others: int) -> "Value":
        """This whole value after an elementwise layer."""
        return self.graph.emit(layer, (self.node, *others), self.stored_shape, self.index)


class Graph:
    """The nodes so far, the source first.

    Attributes:
        name: The user's name for whatever is being recorded now.
        batched: Whether the model's first axis holds many samples, which must not mix.
        channels_last: Whether a convolution was seen to read the input as H x W x C.
    """

    def __init__(self, sample: Tensor, shape: Shape, axes: Sequence[int], batched: bool) -> None:
        self.dtype, self.device, self.batched = sample.dtype, sample.device, batched
        self.nodes: list[Node] = []
        self.opaque: dict[int, Opaque] = {}
        self.name, self.channels_last = "input", False
        stored = tuple(shape[axis] for axis in axes)
        index = self.positions(stored).permute([axes.index(axis) for axis in range(len(axes))])
        self.input = self.emit(None, (), stored, index[None]).moved(index.reshape(sample.shape))

    def positions(self, shape: Sequence[int]) -> Tensor:
        return torch.arange(math.prod(shape), device=self.device).view(tuple(shape))

    def map_positions(self, shape: Shape) -> Tensor:
        """The 1 x C x H x W index of a node that is stored as H x W x C."""
        return self.positions(shape).permute(2, 0, 1)[None]

    def append(self, layer: Layer | Opaque | None, inputs: Sequence[int], shape: Shape) -> int:
        if isinstance(layer, Opaque):
            self.opaque[len(self.nodes)], layer = layer, None
        self.nodes.append(Node(layer, tuple(inputs), shape, self.name))
        return len(self.nodes) - 1

    def emit(
        self, layer: Layer | Opaque | None, inputs: Sequence[int], shape: Shape, index: Tensor
    ) -> Value:
        """A new node, of which the user sees `index`."""
        node, view = self.append(layer, inputs, shape), unbatched(index)
        if view.shape != shape or not view.equal(self.positions(shape)):
            self.nodes[node] = replace(self.nodes[node], view=view)
        return Value(self, node, index)

    def constant(self, value: Any) -> Tensor:
        """A weight. A Python number is rounded as torch's kernels round it."""
        if isinstance(value, Value):
            raise Refused("a weight depends on the input")
        if not isinstance(value, Tensor) or not value.is_floating_point():
            dtype = torch.promote_types(self.dtype, torch.float32)
            value = torch.as_tensor(value, dtype=dtype, device=self.device)
        for extreme in value.detach().aminmax():
            if not extreme.isfinite():
                raise ModelError(f"{self.name} has a weight of {float(extreme)}")
        return value.to(self.device)

    def ancestors(self, node: int) -> list[int]:
        """The nodes that `node` depends on, and itself, in order."""
        needed = {node}
        for k in range(node, 0, -1):
            if k in needed:
                needed.update(self.nodes[k].inputs)
        return sorted(needed)


def unbatched(index: Tensor) -> Tensor:
    """An index with no leading axis of size 1, and at least one axis."""
    return index[0] if index.ndim > 1 and len(index) == 1 else torch.atleast_1d(index)
