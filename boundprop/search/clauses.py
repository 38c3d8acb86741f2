"""Bounds for a search whose clauses have several rows."""

from dataclasses import dataclass, replace

from boundprop.domains import Bound, Boxes, Crown, Graph, Request
from boundprop.domains.backward import Substitution
from boundprop.domains.dual.mixture import best_weights, mixed
from boundprop.domains.margins import Margins
from boundprop.domains.rows import Rows
from boundprop.specs.properties import Clauses


@dataclass(frozen=True)
class Mixing(Crown):
    """In each clause that falls short, a convex combination of the rows replaces the worst.

    The clause's largest row exceeds the combination, so a search may read it as one of the rows.
    """

    def bound(self, graph: Graph, boxes: Boxes, clauses: Clauses, request: Request) -> Bound:
        bound, shape = super().bound(graph, boxes, clauses, request), clauses.bias.shape[1:]
        if request.goal is None or bound.coefficients is None or shape[1] == 1:
            return bound
        lower = bound.lower.unflatten(1, shape)
        owner, clause = short = (lower.amax(2) <= request.goal).nonzero(as_tuple=True)
        if not len(owner):
            return bound
        sweep, margins = bound.sweep, Margins(bound.sweep, clauses)
        offset, coefficients, base, rows = (
            x.unflatten(1, shape)[short]
            for x in (bound.offset, bound.coefficients, margins.base, margins.rows)
        )
        radius = sweep.radii[owner, None]
        weights = best_weights(offset.to(radius), coefficients * radius)
        base, row = mixed(base, rows, weights, sweep.extents[graph.output].deviation[owner])
        back = Substitution(sweep, graph.narrow_stops, row.numel() * 2**20, keep=True)
        found = back({graph.output: Rows(row[:, None], graph.nodes[-1].shape, owner)})
        assert found.coefficients is not None

        at = owner, clause * shape[1] + lower[short].argmin(1)
        centre = (weights * margins.centre.unflatten(1, shape)[short]).sum(1)
        return replace(
            bound,
            lower=bound.lower.index_put(at, Margins.shifted(base, found.lower[:, 0])),
            offset=bound.offset.index_put(at, Margins.shifted(base, found.offset[:, 0])),
            coefficients=bound.coefficients.index_put(at, found.coefficients[:, 0]),
            centre=bound.centre.index_put(at, centre),
        )
