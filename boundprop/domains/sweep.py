"""The forward pass over B subproblems, and the record of it that back-substitution reads.

Back-substitution works with each node's deviation from the centre of its enclosure. Biases then
drop out, and its rounding shrinks with the subproblem.
"""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from boundprop import clock
from boundprop.domains.graph import Graph
from boundprop.domains.rows import Packing
from boundprop.domains.wedge import Wedge, tapered
from boundprop.enclosure import Enclosure, ends, slack, with_rounding
from boundprop.fusion import fused
from boundprop.layers import Activation, Affine
from boundprop.regions import Ball, Cell
from boundprop.rounding import Precision, floor, gamma, reach, total
from boundprop.specs.perturbation import Relaxation

Ends = tuple[Tensor, Tensor]
Tighten = Callable[[int, Enclosure, Ends], Ends]
T = TypeVar("T")

# Past this magnitude, a sum inside the user's float32 model might overflow.
_OVERFLOW = 2.0**100


@dataclass(frozen=True, eq=False)
class Boxes:
    """B subproblems: the inputs that they belong to, and float64 boxes of parameters, B x P."""

    index: Tensor
    lower: Tensor
    upper: Tensor

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, part: Tensor | slice) -> "Boxes":
        return Boxes(self.index[part], self.lower[part], self.upper[part])

    @classmethod
    def joined(cls, parts: Sequence["Boxes"]) -> "Boxes":
        columns = zip(*((part.index, part.lower, part.upper) for part in parts), strict=True)
        return cls(*map(torch.cat, columns))


class Extent(NamedTuple):
    """What is kept of a node's enclosure."""

    centre: Tensor
    deviation: Tensor

    @property
    def size(self) -> Tensor:
        return self.centre.to(self.deviation.dtype).abs()


class Lines(NamedTuple):
    """An activation's relaxation, between the deviations dz of its input and dy of its output.

    For a row a: a dy >= (a slope - |a| slope_gap) dz + a offset - |a| offset_gap.
    """

    slope: Tensor
    slope_gap: Tensor
    offset: Tensor
    offset_gap: Tensor


def _per_node(method: Callable[["Sweep", int], T]) -> Callable[["Sweep", int], T]:
    """Compute once for each node, and no longer than the sweep lives."""

    @wraps(method)
    def cached(sweep: "Sweep", k: int) -> T:
        if (method, k) not in sweep.cache:
            sweep.cache[method, k] = method(sweep, k)
        return sweep.cache[method, k]

    return cached


class _Lazy(dict[int, T]):
    """A record by node, whose entries are made when they are first read."""

    def __init__(self, make: Callable[[int], T]) -> None:
        self.make = make

    def __missing__(self, k: int) -> T:
        return self.setdefault(k, self.make(k))


class Sweep:
    """Enclosures of every node.

    Attributes:
        cells: Each step's share of the subproblems.
        forms: The enclosures at which a substitution can end.
        ranges: For each activation, the bounds on its input. Read them by key: some are made late.
        everything: Every node's bounds, if `run` was asked to keep them.
    """

    def __init__(
        self,
        graph: Graph,
        boxes: Boxes,
        precision: Precision,
        relaxation: Relaxation,
    ) -> None:
        self.graph, self.precision, self.dtype = graph, precision, precision.dtype
        pipeline = graph.pipeline
        self.cells = pipeline.cells(boxes.index, boxes.lower, boxes.upper, precision)
        self._round = not all(cell.is_box for cell in self.carried)
        sources = graph.enclose(boxes.index, pipeline.parameters(self.cells), relaxation)
        self.forms = {k: source.to(self.dtype) for k, source in sources.items()}
        self.extents: dict[int, Extent] = {}
        self.ranges = self._ranges(self.extents, {}, lambda x: x)
        self.everything: dict[int, Ends] = {}
        self.cache: dict[tuple[object, int], Any] = {}

    def run(
        self,
        carry: bool,
        tighten: Tighten | None = None,
        keep_bounds: bool = False,
        pairs: bool = False,
        stops: Collection[int] = (),
    ) -> None:
        """Propagate the sources, with their generators if `carry`, or else as intervals.

        `tighten` may improve the bounds on each activation's input, as the pass reaches it. With
        `pairs`, the forms are wedges. Those of `stops` are kept, besides the graph's own.
        """
        graph, live = self.graph, dict(self.forms)
        for k, node in enumerate(graph.nodes):
            clock.check()
            inputs = [live[i] for i in node.inputs]
            if isinstance(node.layer, Activation):
                live[k] = self._activated(k, node.layer, inputs[0], tighten, pairs)
            elif node.layer is not None:
                live[k] = tapered(node.layer, _alike(inputs))
            if (stray := self.stray(k)) is not None:
                live[k] = live[k].widened(stray)
            if k in graph.stops or k == graph.last or k in stops:
                self.forms[k] = live[k].plain()
            if k in graph.stops and not carry:
                live[k] = self._boxed(live[k])
            self.extents[k] = Extent(live[k].centre, live[k].deviation)
            if keep_bounds:
                self.everything[k] = live[k].bounds()
            for i in node.inputs:
                if graph.last_use[i] == k:
                    live.pop(i, None)

    def narrow(self, k: int, bounds: Ends) -> None:
        """Replace the bounds on activation `k`'s input by better ones, after the pass."""
        self.ranges[k] = bounds
        self.cache = {key: value for key, value in self.cache.items() if key[1] != k}

    def only(self, boxes: Tensor) -> "Sweep":
        """The record of some subproblems, so that the others need no relaxations."""
        part, take = copy.copy(self), partial(torch.index_select, dim=0, index=boxes)
        part.cells, part.cache = [cell[boxes] for cell in self.cells], {}
        part.forms = _Lazy(lambda k: self.forms[k][boxes])
        part.extents = _Lazy(lambda k: Extent(*map(take, self.extents[k])))
        part.ranges = self._ranges(part.extents, self.ranges, take)
        return part

    @property
    def centres(self) -> Tensor:
        """t0: B x P."""
        return torch.cat([cell.centre for cell in self.cells], 1)

    @property
    def radii(self) -> Tensor:
        """A bound on |t - t0|: B x P."""
        return torch.cat([cell.radius for cell in self.cells], 1)

    def __len__(self) -> int:
        return len(self.cells[0].centre)

    @property
    def carried(self) -> list[Cell]:
        """The cells whose parameters have generators."""
        return [c for c, s in zip(self.cells, self.graph.pipeline.steps, strict=True) if s.narrow]

    def minimize(self, coefficients: Tensor, owner: Tensor | None) -> Tensor:
        """The least value of G x K x d coefficients of the generators."""
        parts = coefficients.split([cell.region.size for cell in self.carried], 2)
        cells = self.carried if owner is None else [cell[owner] for cell in self.carried]
        return total([cell.minimize(part) for cell, part in zip(cells, parts, strict=True)])

    def bounds(self, x: Enclosure, layer: Activation | None = None) -> Ends:
        """Bounds on x. A round region's own support serves where it matters to `layer`."""
        lower, upper = x.bounds()
        if not (x.parameters and self._round):
            return lower, upper
        wanted = (layer.unstable(lower, upper) if layer else lower < upper).flatten(1)
        if not wanted.any():
            return lower, upper
        x, packing = x.plain(), Packing.of(wanted, one_group=True)
        at = packing.place, packing.item
        generators = x.generators.expand(len(lower), -1, *x.shape).flatten(2).mT
        rows = packing.pack(generators[at])
        centre, error = x.centre.flatten(1)[at], x.error.flatten(1)[at]

        def side(sign: int, known: Tensor) -> Tensor:
            least = packing.unpack(self.minimize(sign * rows, packing.places))
            return raised(sign * known, at, total([sign * centre.to(error), least, -error])) * sign

        return side(1, lower), side(-1, upper)

    @_per_node
    def lines(self, k: int) -> Lines:
        """Activation `k`'s lines of least area, with the noise of an input that it alone uses."""
        layer, (i,) = self.graph.nodes[k].layer, self.graph.nodes[k].inputs
        assert isinstance(layer, Activation)
        noise = self.noise(i) if i in self.graph.only_activated else None
        centres = *self.extents[i], self.extents[k].centre
        return _lines(layer, *self.ranges[k], *centres, noise, self.stray(k), self.roundoff(k))

    @_per_node
    def ball(self, k: int) -> tuple[type[Ball], Tensor]:
        """The kind of ball that node `k` is in, and its radii as the node stores them."""
        region = self.cells[self.graph.balls[k]].region
        assert isinstance(region, Ball)
        images = region.radii.view(-1, *self.graph.pipeline.images.shape[1:])
        return type(region), self.graph.arranged(images)

    @_per_node
    def underflow(self, k: int) -> Tensor:
        """For each subproblem, what underflow in the rows over a node's inputs can cost."""
        node = self.graph.nodes[k]
        operations = 8 + 2 * getattr(node.layer, "fan_out", 0)
        sums = [self.extents[i].deviation.detach().flatten(1).sum(1) for i in node.inputs]
        return sum(sums[1:], sums[0]).mul_(operations * torch.finfo(self.dtype).tiny)

    def roundoff(self, k: int) -> float:
        """The relative error of an inner product over node `k`, once added to a running total."""
        return gamma(self.graph.nodes[k].size + 4 * len(self.graph.nodes) + 16, self.dtype)

    @_per_node
    @torch.no_grad()
    def noise(self, k: int) -> Tensor | None:
        """For an affine node, how far dy can be from W dx, the rounding of rows W included."""
        layer, inputs = self.graph.nodes[k].layer, self.graph.nodes[k].inputs
        if not isinstance(layer, Affine) or not (layer.terms or layer.fan_out):
            return None
        room = 1 + self.roundoff(k) + layer.roundoff(layer.terms, self.dtype)
        of_centre = layer.roundoff(layer.terms, self.precision.centre) * room
        of_rows = layer.roundoff(layer.fan_out, self.dtype) * room
        extents = [self.extents[i] for i in inputs]
        noise = layer.error(
            of_centre,
            *(with_rounding(0.0, x.centre, of_centre, x.deviation, of_rows) for x in extents),
        )
        return noise if (stray := self.stray(k)) is None else noise + stray

    @_per_node
    def stray(self, k: int) -> Tensor | None:
        """How far the user's own arithmetic can stray at a node, if the bound is to cover that."""
        layer, execution = self.graph.nodes[k].layer, self.precision.execution
        if execution is None or layer is None or k < self.graph.entry:
            return None
        room = 1 + self.roundoff(k)
        if isinstance(layer, Activation):
            return layer.execution_error(*self.ranges[k], execution) * room
        if not layer.terms:
            return None
        extents = [self.extents[i] for i in self.graph.nodes[k].inputs]
        sizes = [x.size + x.deviation + floor(execution) for x in extents]
        size = layer.error(1.0, *sizes)
        relative = layer.roundoff(layer.terms, execution) * (room + gamma(layer.terms, self.dtype))
        return torch.where(size < _OVERFLOW, size * relative + floor(execution), torch.inf)

    def _ranges(
        self, extents: dict[int, Extent], known: dict[int, Ends], take: Callable[[Tensor], Tensor]
    ) -> dict[int, Ends]:
        """Ranges from those `known`, or else from the extents, so the pass need not store them."""
        nodes, outward = self.graph.nodes, slack(self.graph.pipeline.carried, self.dtype)

        def make(k: int) -> Ends:
            if k in known:
                return take(known[k][0]), take(known[k][1])
            return ends(*extents[nodes[k].inputs[0]], outward)

        return _Lazy(make)

    def _activated(
        self, k: int, layer: Activation, z: Enclosure, tighten: Tighten | None, pairs: bool
    ) -> Enclosure:
        if not (tighten or (z.parameters and (pairs or self._round))):
            return z.through(layer)
        bounds = self.bounds(z, layer)
        self.ranges[k] = bounds = tighten(k, z, bounds) if tighten else bounds
        if pairs and z.parameters:
            return Wedge.of(z).activated(layer, *bounds)
        form = z.through(layer, *bounds)
        if not (tighten and z.parameters):
            return form
        # A neuron whose form is wider than its tightened interval starts afresh from that.
        box = z.boxed(layer, *bounds)
        keep = form.error < box.error
        generators = form.generators * keep[:, None]
        error = torch.where(keep, form.error, box.error)
        return Enclosure(torch.where(keep, form.centre, box.centre), generators, error, z.radius)

    def _boxed(self, x: Enclosure) -> Enclosure:
        if not x.parameters:
            return x
        lower, upper = self.bounds(x)
        return Enclosure.within(
            x.centre, reach(lower, upper, x.centre, self.dtype), x.radius[:, :0]
        )


@fused
def _lines(layer: Activation, lower: Tensor, upper: Tensor, *rest: Any) -> Lines:
    below, above = layer.relax(lower, upper)
    return _centred(*below, *above, *rest)


@fused
def _centred(
    low: Tensor,
    least: Tensor,
    high: Tensor,
    most: Tensor,
    centre: Tensor,
    deviation: Tensor,
    out: Tensor,
    noise: Tensor | None,
    stray: Tensor | None,
    roundoff: float,
) -> Lines:
    """The lines low z + least and high z + most, restated about the centres of z and of y."""
    centre, out = centre.to(deviation.dtype), out.to(deviation.dtype)
    least, most = least - out + low * centre, most - out + high * centre
    slope, offset = high - 0.5 * (high - low), most - 0.5 * (most - least)
    slope_gap, gap = high - slope, most - offset

    # Rounding: of the rows and the offsets, of what fed the input, and of the inner products.
    room, rounded = centre.abs() + deviation, gamma(14, deviation.dtype)
    if noise is not None:
        room = room + noise * (1 / rounded)
    gap = gap + roundoff * (offset.abs() + gap.abs())
    gap = gap + rounded * (slope.abs() + slope_gap.abs()) * room + rounded * out.abs()
    return Lines(slope, slope_gap, offset, gap if stray is None else gap + stray)


def _alike(inputs: list[Enclosure]) -> list[Enclosure]:
    """Inputs with as many generators as each other: only a wide source can have spare ones."""
    radius = min((x.radius for x in inputs), key=lambda radius: radius.shape[1])
    return [
        x if x.parameters == radius.shape[1] else Enclosure.within(x.centre, x.error, radius)
        for x in inputs
    ]


def raised(known: Tensor, at: tuple[Tensor, Tensor], found: Tensor) -> Tensor:
    """Lower bounds B x ..., improved at some (subproblem, flat neuron) by whatever is finite."""
    flat = known.flatten(1)
    better = torch.where(found.isfinite(), torch.fmax(flat[at], found), flat[at])
    return flat.index_put(at, better).view_as(known)
