"""Back-substitution: a lower bound on linear functions of a node, in terms of the parameters.

Rows pass through an affine layer by its transpose, and through an activation by its lower line
where they are positive and its upper line where they are negative. Only lower bounds are computed;
an upper bound is the lower bound of the negated row.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from boundprop import clock
from boundprop.domains.rows import Packing, Rows, Window
from boundprop.domains.sweep import Ends, Lines, Sweep, raised
from boundprop.layers import Activation, Add, Affine, Conv, Reshape, Scale
from boundprop.regions import Cell
from boundprop.rounding import floor, gamma, total

_GENERATORS = -1  # stands for all the narrow steps among the keys of `_Partial.coefficients`


class Substituted(NamedTuple):
    """rows (x - centre) >= offset + coefficients (t - t0) >= lower, each G x K (x P)."""

    lower: Tensor
    offset: Tensor
    coefficients: Tensor | None


@dataclass
class _Partial:
    """A substitution under way: rows still waiting at nodes, and what has been collected.

    `loss` is what underflow may have cost the rows of each subproblem.
    """

    waiting: dict[int, Rows]
    offset: Tensor
    owner: Tensor | None
    loss: Tensor
    coefficients: dict[int, Tensor] = field(default_factory=dict)

    def __getitem__(self, part: slice) -> "_Partial":
        waiting = {k: rows[part] for k, rows in self.waiting.items()}
        coefficients = {k: value[part] for k, value in self.coefficients.items()}
        owner = next(iter(waiting.values())).owner
        return _Partial(waiting, self.offset[part], owner, self.loss, coefficients)

    def collect(self, key: int, coefficients: Tensor) -> None:
        known = self.coefficients.get(key)
        self.coefficients[key] = coefficients if known is None else known + coefficients


@dataclass(frozen=True)
class Substitution:
    """How to substitute within one sweep.

    Attributes:
        stops: Where rows meet a node's enclosure. They also end at the sources.
        entries: The most numbers that one tensor of rows may hold. More are done in parts.
        keep: Whether to return the coefficients.
        lines: Each activation's relaxation, if not the sweep's own.
        watch: Is shown the rows that reach each activation.
    """

    sweep: Sweep
    stops: Collection[int]
    entries: int
    keep: bool = False
    lines: Callable[[int], Lines] | None = None
    watch: Callable[[int, Rows], None] | None = None

    def __call__(self, start: dict[int, Rows]) -> Substituted:
        """Bound the sum of rows over one or more nodes, all in the same groups."""
        sweep, first = self.sweep, next(iter(start.values()))
        offset = first.values.new_zeros(first.values.shape[:2])
        for k, rows in start.items():
            absorbed = k in sweep.graph.only_activated and k not in self.stops
            if absorbed and (noise := sweep.noise(k)) is not None:
                offset = offset - rows.reach(noise)
        loss = offset.new_full((len(sweep),), len(sweep.graph.nodes) * floor(sweep.dtype))
        return self._finish(_Partial(dict(start), offset, first.owner, loss))

    def _finish(self, partial: _Partial) -> Substituted:
        nodes = self.sweep.graph.nodes
        while partial.waiting:
            clock.check()
            k = max(partial.waiting)
            layer, rows = nodes[k].layer, partial.waiting[k]
            ends = layer is None or k in self.stops
            if isinstance(layer, Activation):
                need = 0
            elif layer is None or ends:
                need = rows.entries_after_projection(self.sweep.forms[k].parameters)
            else:
                need = rows.entries_after(layer, [nodes[i].shape for i in nodes[k].inputs])
            fitting = max(self.entries // max(need, 1), 1)
            if len(rows) > 1.5 * fitting:
                return self._in_parts(partial, fitting)

            del partial.waiting[k]
            if ends:
                self._meet(partial, k, rows)
            elif isinstance(layer, Affine):
                self._transpose(partial, k, layer, rows)
            else:
                self._relax(partial, k, rows)
        return self._concretize(partial)

    def _in_parts(self, partial: _Partial, fitting: int) -> Substituted:
        groups = len(partial.offset)
        step = -(-groups // -(-groups // fitting))
        done = [self._finish(partial[first : first + step]) for first in range(0, groups, step)]
        lower, offset, coefficients = zip(*done, strict=True)
        kept = torch.cat(coefficients) if self.keep else None
        return Substituted(torch.cat(lower), torch.cat(offset), kept)

    def _relax(self, partial: _Partial, k: int, rows: Rows) -> None:
        if self.watch:
            self.watch(k, rows)
        rows, offset = rows.relaxed((self.lines or self.sweep.lines)(k))
        partial.offset = partial.offset + offset
        self._pass_on(partial, k, [rows])

    def _transpose(self, partial: _Partial, k: int, layer: Affine, rows: Rows) -> None:
        graph = self.sweep.graph
        if k not in graph.only_activated and (noise := self.sweep.noise(k)) is not None:
            partial.offset = partial.offset - rows.reach(noise)
        if k not in graph.only_activated and isinstance(layer, Conv):
            rows = rows.inside()  # an activation has done this already, with its zero-padded slopes
        shapes = [graph.nodes[i].shape for i in graph.nodes[k].inputs]
        self._pass_on(partial, k, rows.transposed(layer, shapes))

    def _pass_on(self, partial: _Partial, k: int, parts: list[Rows]) -> None:
        sweep = self.sweep
        if not isinstance(sweep.graph.nodes[k].layer, Reshape):
            partial.loss = partial.loss + sweep.underflow(k)
        for i, rows in zip(sweep.graph.nodes[k].inputs, parts, strict=True):
            if i in partial.waiting:
                rows = rows + partial.waiting[i]
                rounding = rows.reach(sweep.extents[i].deviation) * gamma(3, sweep.dtype)
                partial.offset = partial.offset - rounding
            partial.waiting[i] = rows

    def _meet(self, partial: _Partial, k: int, rows: Rows) -> None:
        sweep, step = self.sweep, self.sweep.graph.sources.get(k)
        if step is not None and not sweep.graph.pipeline.steps[step].narrow:
            partial.collect(step, rows.dense().values.flatten(2))
            return
        form = sweep.forms[k]
        if k in sweep.graph.balls:
            # A window sees the ball of its own pixels.
            kind, radii = sweep.ball(k)
            radii, *box = (rows.take(x).flatten(1) for x in (radii, form.centre, form.error))
            least = Cell(kind(radii), *box).minimize(rows.values.flatten(2))
            partial.offset = partial.offset + (least - sweep.roundoff(k) * least.abs())
            return
        error = torch.add(form.error, form.deviation, alpha=2 * sweep.roundoff(k))
        partial.offset = partial.offset - rows.reach(error)
        if form.parameters:
            partial.collect(_GENERATORS, rows.project(form.generators))
            partial.loss = partial.loss + form.underflow().flatten()

    def _concretize(self, partial: _Partial) -> Substituted:
        sweep, owner = self.sweep, partial.owner
        offset = partial.offset - (partial.loss if owner is None else partial.loss[owner])[:, None]
        terms = [offset]
        for key, rows in partial.coefficients.items():
            if key == _GENERATORS:
                terms.append(sweep.minimize(rows, owner))
            else:
                terms.append(
                    sweep.cells[key][slice(None) if owner is None else owner].minimize(rows)
                )
        return Substituted(total(terms), offset, self._laid_out(partial) if self.keep else None)

    def _laid_out(self, partial: _Partial) -> Tensor:
        """The coefficients of all P parameters, in the order of the steps."""
        parts, first = [], 0
        for k, step in enumerate(self.sweep.graph.pipeline.steps):
            size = step.region.size
            rows = partial.coefficients.get(_GENERATORS if step.narrow else k)
            if rows is None:
                rows = partial.offset.new_zeros(*partial.offset.shape, size)
            elif step.narrow:
                rows, first = rows[..., first : first + size], first + size
            parts.append(rows)
        return torch.cat(parts, 2)

    def tightened(self, k: int, bounds: Ends, loose: Tensor) -> Ends:
        """The bounds on activation `k`'s input, substituted back where unstable and `loose`.

        Upper bounds come first: a ReLU that they prove inactive needs no lower one.
        """
        layer, (i,) = self.sweep.graph.nodes[k].layer, self.sweep.graph.nodes[k].inputs
        assert isinstance(layer, Activation)
        lower, upper = bounds
        upper = -self._raise(i, -1, -upper, layer.unstable(lower, upper) & loose)
        return self._raise(i, 1, lower, layer.unstable(lower, upper) & loose), upper

    def _raise(self, k: int, sign: int, known: Tensor, wanted: Tensor) -> Tensor:
        """Improve the `known` lower bounds on sign x, for the wanted neurons of node `k`."""
        if not wanted.any():
            return known
        at, found = self.neurons(k, sign, wanted)
        centre = self.sweep.extents[k].centre.flatten(1)[at].to(known.dtype)
        return raised(known, at, total([sign * centre, found.lower]))

    def neurons(self, k: int, sign: int, wanted: Tensor) -> tuple[Ends, Substituted]:
        """Each wanted neuron of node `k`: its subproblem and place, and its row's bound."""
        node = self.sweep.graph.nodes[k]
        local = len(node.shape) == 3 and isinstance(node.layer, Conv | Scale | Add)
        items = node.shape[2] if local else node.size
        packing, places = Packing.of(wanted.reshape(-1, items)), node.size // items
        columns = packing.pack(packing.item)[..., None]

        def substitute(part: slice) -> Substituted:
            group = packing.places[part]
            values = wanted.new_zeros((len(group), packing.width, items), dtype=self.sweep.dtype)
            values = values.scatter_(2, columns[part], sign)
            if not local:
                return self({k: Rows(values.unflatten(2, node.shape), node.shape, group)})
            place, width = group % places, node.shape[1]
            window = Window(torch.stack([place // width, place % width], 1), (node.shape[0], width))
            return self({k: Rows(values[:, :, None, None], node.shape, group // places, window)})

        step = max(self.entries // (items * packing.width), 1)
        parts = [substitute(slice(first, first + step)) for first in range(0, len(columns), step)]
        at = packing.place // places, packing.place % places * items + packing.item
        lower, offset, coefficients = (
            None if column[0] is None else packing.unpack(torch.cat(column))
            for column in zip(*parts, strict=True)
        )
        assert lower is not None and offset is not None
        return at, Substituted(lower, offset, coefficients)
