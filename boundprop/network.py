"""The IR: a directed acyclic graph of immutable layers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from boundprop.layers import Layer, Shape


@dataclass(frozen=True, eq=False)
class Node:
    """One value in the graph, for one sample.

    Attributes:
        layer: What computes it, or None for a source.
        inputs: The positions of earlier nodes.
        shape: As stored, with no batch axis. Feature maps are H x W x C.
        name: The user's name for the operation.
        view: The position in the flat stored value of each entry of the user's tensor, or None
            when the two are the same.
    """

    layer: Layer | None
    inputs: tuple[int, ...]
    shape: Shape
    name: str = ""
    view: Tensor | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def shown(self, stored: Tensor) -> Tensor:
        """A batch of this node's values, laid out as the user's model has them."""
        return stored if self.view is None else stored.flatten(1)[:, self.view.to(stored.device)]


@dataclass(frozen=True, eq=False)
class Network:
    """An imported model: one source first, and one flat output last.

    Attributes:
        nodes: In topological order. Every node reaches the output.
        input_shape: One input of the user's model, with no batch axis.
        axes: The order in which the source stores the axes of an input: (1, 2, 0) for an image.
        source: Runs the user's own model on a batch in `dtype`, and gives batch x outputs.
        dtype: The format in which the user's model takes its input.
        softmax: The final layer, if any, that was left off `nodes` and that `source` still applies.
        approximate: An operation, if any, whose weights a runtime computes in a way of its own,
            so that no bound covers its execution.
    """

    nodes: tuple[Node, ...]
    input_shape: Shape
    axes: tuple[int, ...]
    source: Callable[[Tensor], Tensor]
    dtype: torch.dtype = torch.float32
    softmax: Literal["softmax", "log_softmax"] | None = None
    approximate: str | None = None

    @property
    def outputs(self) -> int:
        return self.nodes[-1].size

    def stored(self, inputs: Tensor) -> Tensor:
        """A batch of inputs, laid out as the source node stores them."""
        return inputs.permute(0, *(axis + 1 for axis in self.axes)).contiguous()

    def __call__(self, inputs: Tensor) -> Tensor:
        """The outputs (batch x outputs), computed in the dtype and on the device of `inputs`."""
        last_use = {i: k for k, node in enumerate(self.nodes) for i in node.inputs}
        values = {0: self.stored(inputs)}
        for k, node in enumerate(self.nodes):
            if node.layer is not None:
                values[k] = node.layer(*(values[i] for i in node.inputs))
                values = {i: value for i, value in values.items() if last_use.get(i) != k}
        return values[len(self.nodes) - 1]

    def final(self, outputs: Tensor) -> Tensor:
        """The outputs after the softmax that was left off, if one was."""
        return getattr(outputs, self.softmax)(1) if self.softmax else outputs

    def __repr__(self) -> str:
        return f"Network({self.input_shape} -> {self.outputs}, {len(self.nodes) - 1} layers)"
