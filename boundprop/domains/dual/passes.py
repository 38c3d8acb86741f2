"""The affine maps between a core's neurons, applied forward or transposed.

They only guide an optimiser, so they leave out rounding and the error of the input's enclosure.
A pass stops at each group of neurons, and its caller says what goes on from there.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from boundprop.domains.sweep import Lines, Sweep
from boundprop.layers import Activation, Affine

# The most entries in the matrices of a condensed core, and in the rows that build them.
_MOST_ENTRIES, _BUILDING_ENTRIES = 2**21, 2**21


class Group(NamedTuple):
    """Some `neurons` of the activation `node`, which reads `source`, at `span` in the core."""

    node: int
    source: int
    neurons: Tensor
    span: slice
    layer: Activation


# Takes a group's place in the core and B x n values on one side of it, and gives the other side's.
Crossing = Callable[[slice, Tensor], Tensor]


class Passes(ABC):
    """Both passes involve only the first `depth` groups.

    Attributes:
        cost: Roughly, the multiply-adds of one pass.
    """

    cost: int

    @abstractmethod
    def backward(self, count: int, rows: Tensor | None, depth: int, cross: Crossing) -> Tensor:
        """The coefficients of t, B x P. `cross` turns those of a group's y into those of its z."""

    @abstractmethod
    def forward(self, t: Tensor, output: bool, depth: int, cross: Crossing) -> Tensor:
        """The output less its centre, if wanted, at B x P points t - t0. `cross` maps z to y."""

    def condensed(self) -> "Passes":
        """The form that is fastest for many passes."""
        return self


class ThroughGraph(Passes):
    """Runs the layers themselves, on deviations from the sweep's centres."""

    def __init__(
        self, sweep: Sweep, part: slice, groups: list[Group], lines: dict[int, Lines]
    ) -> None:
        graph = self.graph = sweep.graph
        self.groups, self.lines = groups, lines
        self.group_at = {group.node: group for group in groups}
        self.radius = sweep.radii[part]
        self.centres = {
            group.node: [
                sweep.extents[k].centre[part].flatten(1)[:, group.neurons].to(sweep.dtype)
                for k in (group.source, group.node)
            ]
            for group in groups
        }
        steps = graph.pipeline.steps
        columns = torch.arange(self.radius.shape[1], device=self.radius.device)
        own = columns.split(graph.pipeline.region.sizes)
        narrow = [x for x, step in zip(own, steps, strict=True) if step.narrow]

        # Where passes begin: each such node's parameters, and its generators unless it is they.
        self.starts: dict[int, tuple[Tensor, Tensor | None]] = {}
        for k, step in graph.sources.items():
            if step is not None and not steps[step].narrow:
                self.starts[k] = own[step], None
        for k in graph.narrow_stops:
            generators = sweep.forms[k].generators
            generators = generators if len(generators) == 1 else generators[part]
            self.starts[k] = torch.cat([columns[:0], *narrow]), generators[0].flatten(1)
        needed = {graph.output, *(group.node for group in groups)}
        for k in reversed(range(len(graph.nodes))):
            if k in needed and k not in self.starts:
                needed.update(graph.nodes[k].inputs)
        self.order = sorted(needed)
        self.cost = sum(map(graph.cost, self.order))

    def backward(self, count: int, rows: Tensor | None, depth: int, cross: Crossing) -> Tensor:
        nodes, coefficients = self.graph.nodes, self.radius.new_zeros(count, self.radius.shape[1])
        waiting = {} if rows is None else {self.graph.output: rows}
        crossed = {group.node: group for group in self.groups[:depth]}
        for k in reversed(self.order):
            if k not in waiting and k not in crossed:
                continue
            layer = nodes[k].layer
            a = waiting.pop(k) if k in waiting else self.radius.new_zeros(count, *nodes[k].shape)
            if k in self.starts:
                columns, generators = self.starts[k]
                a = a.flatten(1) if generators is None else a.flatten(1) @ generators.mT
                coefficients.index_add_(1, columns, a)
                continue
            if isinstance(layer, Affine):
                parts = layer.transpose(a)
            else:
                parts = ((a * self.lines[k].slope).contiguous(),)
                if group := crossed.get(k):
                    index = group.neurons.expand(count, -1)
                    entries = cross(group.span, a.flatten(1).gather(1, index))
                    parts[0].view(count, -1).scatter_(1, index, entries)
            for i, part in zip(nodes[k].inputs, parts, strict=True):
                waiting[i] = waiting[i] + part if i in waiting else part
        return coefficients

    def forward(self, t: Tensor, output: bool, depth: int, cross: Crossing) -> Tensor:
        nodes, count, values = self.graph.nodes, len(t), dict[int, Tensor]()
        last = self.graph.output if output else self.groups[depth - 1].node
        for k in (k for k in self.order if k <= last):
            layer = nodes[k].layer
            if k in self.starts:
                columns, generators = self.starts[k]
                x = t if len(columns) == t.shape[1] else t[:, columns]
                values[k] = (x if generators is None else x @ generators).view(-1, *nodes[k].shape)
                continue
            inputs = [values[i] for i in nodes[k].inputs]
            if isinstance(layer, Affine):
                values[k] = layer.linear(*inputs)
            else:
                lines = self.lines[k]
                values[k] = torch.addcmul(lines.offset, lines.slope, inputs[0]).contiguous()
                if group := self.group_at.get(k):
                    index, (before, after) = group.neurons.expand(count, -1), self.centres[k]
                    y = cross(group.span, inputs[0].flatten(1).gather(1, index).add_(before))
                    values[k].view(count, -1).scatter_(1, index, y - after)
            values = {i: x for i, x in values.items() if self.graph.last_use.get(i) != k}
        return values[last]

    def condensed(self) -> Passes:
        parameters = self.radius.shape[1]
        entries = sum(len(group.neurons) * (parameters + group.span.start) for group in self.groups)
        return Condensed(self) if entries <= min(self.cost, _MOST_ENTRIES) else self


class Condensed(Passes):
    """The stable neurons multiplied out: one matrix for each group, and one for the output.

    Each acts on t followed by the y of all earlier groups.
    """

    def __init__(self, graph: ThroughGraph) -> None:
        self.groups, zero = graph.groups, torch.zeros_like(graph.radius)
        self.parameters = zero.shape[1]
        self.biases: list[Tensor] = []

        def note(_: slice, z: Tensor) -> Tensor:
            self.biases.append(z)
            return torch.zeros_like(z)

        output = graph.forward(zero, True, len(self.groups), note)
        self.biases.append(output)
        step = max(_BUILDING_ENTRIES // max(node.size for node in graph.graph.nodes), 1)
        self.blocks = []
        for depth, bias in enumerate(self.biases):
            units = torch.eye(bias.shape[1], dtype=bias.dtype, device=bias.device).split(step)
            self.blocks.append(torch.cat([self._rows(graph, depth, part) for part in units]))
        self.cost = sum(block.numel() for block in self.blocks)

    def _rows(self, graph: ThroughGraph, depth: int, units: Tensor) -> Tensor:
        """The matrix's rows for some neurons of group `depth`, or some outputs."""
        seen: list[Tensor] = []
        own = self.groups[depth].span if depth < len(self.groups) else None

        def cross(span: slice, a: Tensor) -> Tensor:
            if span == own:
                return units
            seen.insert(0, a)
            return torch.zeros_like(a)

        coefficients = graph.backward(len(units), None if own else units, depth + 1, cross)
        return torch.cat([coefficients, *seen], 1)

    def backward(self, count: int, rows: Tensor | None, depth: int, cross: Crossing) -> Tensor:
        first = self.parameters
        if rows is None:
            a = self.blocks[0].new_zeros(count, first + self.groups[depth - 1].span.stop)
        else:
            a = rows @ self.blocks[-1]
        for group, block in zip(self.groups[:depth][::-1], self.blocks[:depth][::-1], strict=True):
            start, stop = first + group.span.start, first + group.span.stop
            a[:, :start].addmm_(cross(group.span, a[:, start:stop]), block)
        return a[:, :first]

    def forward(self, t: Tensor, output: bool, depth: int, cross: Crossing) -> Tensor:
        first = self.parameters
        x = t.new_empty(len(t), first + (self.groups[depth - 1].span.stop if depth else 0))
        x[:, :first] = t
        for group, block, bias in zip(self.groups[:depth], self.blocks, self.biases, strict=False):
            start, stop = first + group.span.start, first + group.span.stop
            x[:, start:stop] = cross(group.span, torch.addmm(bias, x[:, :start], block.mT))
        return torch.addmm(self.biases[-1], x, self.blocks[-1].mT) if output else x
