"""The core of one subproblem: its U unstable neurons, laid end to end in topological order.

Everything else in the graph is linear on the subproblem. So the inputs z of the unstable neurons,
and the network's output, are affine in the parameters t and the outputs y of earlier ones.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from boundprop.domains.dual.kinks import Kinks
from boundprop.domains.dual.passes import Group, Passes, ThroughGraph
from boundprop.domains.sweep import Lines, Sweep
from boundprop.layers import Activation

# With fewer parameters than this, the joint relaxation gains too little over chords.
_FEWEST = 4
# The most entries in its forms.
_FORM_ENTRIES = 2**17
# The work on a neuron, on a curved one, and on one such entry, in multiply-adds of a large matrix.
_NEURON_COST, _CURVE_COST, _FORM_COST = 300, 60_000, 16


@dataclass(frozen=True, eq=False)
class Objective:
    """B clauses to bound from below, each where the first W neurons' inputs lie in given ranges.

    A clause is the largest of its K rows, base + rows (output - its centre) + push z.

    Attributes:
        lower, upper: B x W, or 1 x W if all share them. W ends a group.
        base: B x K, in float64.
        rows: B x K x outputs.
        push: B x W.
    """

    lower: Tensor
    upper: Tensor
    base: Tensor
    rows: Tensor | None = None
    push: Tensor | None = None

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, part: Tensor | slice) -> "Objective":
        shared = {"lower", "upper"} if len(self.lower) < len(self) else set()
        stacked = {k: v for k, v in vars(self).items() if v is not None and k not in shared}
        return replace(self, **{k: v[part] for k, v in stacked.items()})

    @property
    def width(self) -> int:
        return self.lower.shape[1]


class Core:
    """Subproblem `b` of a sweep. With `like`, it has that core's neurons.

    Attributes:
        groups: The unstable neurons of each activation that has any.
        lines: Each activation's relaxation, with zeros for the unstable neurons.
        lower, upper: 1 x U. Bounds on z.
        passes: The affine maps between the neurons.
    """

    def __init__(self, sweep: Sweep, b: int, like: "Core | None" = None) -> None:
        self.sweep, self.part, graph = sweep, slice(b, b + 1), sweep.graph
        self.groups: list[Group] = []
        self.lines: dict[int, Lines] = {}
        known = {group.node: group.neurons for group in like.groups} if like else {}
        self.size = 0
        for k in graph.activations:
            node, (lower, upper) = graph.nodes[k], (end[self.part] for end in sweep.ranges[k])
            assert isinstance(node.layer, Activation)
            index = node.layer.unstable(lower, upper).flatten().nonzero()[:, 0]
            index = known.get(k, index[:0]) if like else index
            lines = (x[self.part].flatten(1).index_fill(1, index, 0) for x in sweep.lines(k))
            self.lines[k] = Lines(*(x.view_as(lower) for x in lines))
            if len(index):
                span = slice(self.size, self.size + len(index))
                layer = node.layer.restricted(node.shape, index)
                self.groups.append(Group(k, node.inputs[0], index, span, layer))
                self.size = span.stop
        self.lower, self.upper = self._ranges()
        self.cells = [cell[self.part] for cell in sweep.cells]
        self.passes: Passes = ThroughGraph(sweep, self.part, self.groups, self.lines)

    @cached_property
    def kinks(self) -> Kinks | None:
        """The joint relaxation of as many of the first groups as are affordable."""
        steps = self.sweep.graph.pipeline.steps
        parameters = sum(step.region.size for step in steps)
        groups = self.within(_FORM_ENTRIES // parameters)
        if not all(step.narrow for step in steps):
            groups = groups[:1]  # later ones add much to the cost, and little to the bound
        if parameters < _FEWEST or not any(group.layer.piecewise_linear for group in groups):
            return None
        return Kinks.of(self.sweep, self.part.start, groups)

    def narrow(self, group: Group, neurons: Tensor, lower: Tensor, upper: Tensor) -> None:
        """Meet the ranges of some of a group with new ones, in the sweep as well."""
        at = torch.full_like(neurons, self.part.start), group.neurons[neurons - group.span.start]
        ends = lower.maximum(self.lower[0, neurons]), upper.minimum(self.upper[0, neurons])
        pairs = zip(self.sweep.ranges[group.node], ends, strict=True)
        lower, upper = (old.flatten(1).index_put(at, new).view_as(old) for old, new in pairs)
        self.sweep.narrow(group.node, (lower, upper))
        self.lower, self.upper = self._ranges()

    @torch.no_grad()
    def condense(self) -> None:
        """Prepare for many passes."""
        self.passes = self.passes.condensed()

    @property
    def cost(self) -> int:
        """Roughly, the multiply-adds that take as long as one objective's pass of an ascent."""
        joint = _FORM_COST * self.kinks.forms.numel() if self.kinks else 0
        curved = sum(len(x.neurons) for x in self.groups if not x.layer.piecewise_linear)
        return self.passes.cost + _NEURON_COST * self.size + _CURVE_COST * curved + joint + 1

    def within(self, width: int) -> list[Group]:
        return [group for group in self.groups if group.span.stop <= width]

    def gaps(self, lower: Tensor, upper: Tensor) -> Tensor:
        """How far each neuron is from linear on B x W ranges."""
        found = torch.zeros_like(lower)
        for _, _, _, span, layer in self.within(lower.shape[1]):
            ends = lower[:, span], upper[:, span]
            found[:, span] = layer.band(*ends).half * layer.unstable(*ends)
        return found.nan_to_num(0.0, 0.0)

    def minimizer(self, coefficients: Tensor) -> Tensor:
        """The t - t0 at which B x P coefficients are least: the gradient of their minimum."""
        points = []
        sizes = self.sweep.graph.pipeline.region.sizes
        for cell, rows in zip(self.cells, coefficients.split(sizes, 1), strict=True):
            if cell.is_box:
                points.append(rows.sign().mul_(-cell.radius))
                continue
            with torch.enable_grad():
                rows = rows.detach().requires_grad_()
                (point,) = torch.autograd.grad(cell.minimize(rows[None]).sum(), rows)
            points.append(point.nan_to_num(0.0, 0.0, 0.0))
        return torch.cat(points, 1) if len(points) > 1 else points[0]

    def _ranges(self) -> tuple[Tensor, Tensor]:
        lower = upper = self.sweep.cells[0].radius[:1, :0]
        for group in self.groups:
            low, high = (x[self.part].flatten(1) for x in self.sweep.ranges[group.node])
            lower = torch.cat([lower, low[:, group.neurons]], 1)
            upper = torch.cat([upper, high[:, group.neurons]], 1)
        return lower, upper
