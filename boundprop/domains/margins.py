"""Bounds on a property's rows, from one forward pass and substitutions over it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from boundprop.domains.backward import Substitution
from boundprop.domains.dual import Core
from boundprop.domains.rows import Packing, Rows
from boundprop.domains.sweep import Sweep
from boundprop.fusion import fused
from boundprop.rounding import gamma, proved, total
from boundprop.specs.properties import Clauses

# Below this share of short subproblems, copying their records is cheaper than relaxing all.
_FEW_SHORT = 0.7


@dataclass(frozen=True, eq=False)
class Bound:
    """For B subproblems and R = C K rows: row >= lower, and >= offset + coefficients (t - t0).

    Attributes:
        lower: B x R. Sound, and never NaN.
        centre, reach: Each row's value at the centre of the output's enclosure, which is only an
            estimate, and how far the row can be from that.
        points: B x P. Worth trying as counterexamples, in place of the corners that the
            coefficients suggest. NaN stands for none.
        core: That of the last subproblem whose slopes were optimised.
    """

    lower: Tensor
    offset: Tensor
    coefficients: Tensor | None
    centre: Tensor
    sweep: Sweep
    points: Tensor | None = None
    core: Core | None = None
    reach: Tensor | float = math.inf

    def of_clauses(self, count: int) -> Tensor:
        """B x C. The lower bound on each of `count` clauses, which is that on its best row."""
        return self.lower.unflatten(1, (count, -1)).amax(2)

    @property
    def ceiling(self) -> Tensor:
        """Each row's largest value over the output's enclosure, up to rounding."""
        return self.centre + self.reach

    @property
    def centres(self) -> Tensor:
        """t0: B x P, in float64."""
        return self.sweep.centres.double()


class Margins:
    """The property's rows over a sweep's output, and their values at its centre."""

    def __init__(self, sweep: Sweep, clauses: Clauses) -> None:
        self.sweep, output = sweep, sweep.extents[sweep.graph.output]
        self.clause_size = clauses.bias.shape[2]
        weight, bias = clauses.weight.flatten(1, 2), clauses.bias.flatten(1)
        self.rows = weight.to(sweep.dtype)
        centre, deviation = (x[:, None] for x in output)
        exact = gamma(weight.shape[2] + 5, torch.float64)
        value, self.reach, room = _at_centre(weight, centre, deviation, exact)
        self.centre = value + bias
        self.base = self.centre - torch.add(room, bias.abs(), alpha=exact)

    def bound(self, substitution: Substitution) -> Bound:
        graph = self.sweep.graph
        found = substitution({graph.output: Rows(self.rows, graph.nodes[-1].shape)})
        lower, offset = self.shifted(self.base, found.lower), self.shifted(self.base, found.offset)
        return Bound(lower, offset, found.coefficients, self.centre, self.sweep, reach=self.reach)

    def improve(self, bound: Bound, stages: list[Substitution], goal: Tensor | None) -> Bound:
        """`bound`, with the clauses that are short of their goal bounded again at each stage."""
        if goal is None:
            again = self.bound(stages[-1])
            return replace(again, lower=torch.maximum(again.lower, bound.lower))
        shortfall = self._shortfall(bound, goal)
        short = shortfall >= 0
        for substitution in stages:
            if not short.any():
                break
            bound = self._redo(bound, substitution, short)
            before, shortfall = shortfall, self._shortfall(bound, goal)
            # All later stages together seldom gain more than this one did.
            lost = (shortfall > before - shortfall).any(1, keepdim=True)
            short = short & (shortfall >= 0) & ~lost
        return bound

    def _shortfall(self, bound: Bound, goal: Tensor) -> Tensor:
        return (goal - bound.of_clauses(goal.shape[1])).nan_to_num(-1.0)

    def _redo(self, bound: Bound, substitution: Substitution, short: Tensor) -> Bound:
        """Substitute the rows of the `short` clauses, B x C."""
        packing, graph = Packing.of(short.repeat_interleave(self.clause_size, 1)), self.sweep.graph
        boxes, owner = packing.places.unique_consecutive(return_inverse=True)
        if len(boxes) >= _FEW_SHORT * len(short):
            owner = packing.places
        else:
            substitution = replace(substitution, sweep=self.sweep.only(boxes))
        in_order = len(owner) == len(boxes) == len(substitution.sweep)
        at = packing.place, packing.item
        rows = Rows(packing.pack(self.rows[at]), graph.nodes[-1].shape, None if in_order else owner)
        found = substitution({graph.output: rows})
        lower = self.shifted(self.base[at], packing.unpack(found.lower))
        offset = self.shifted(self.base[at], packing.unpack(found.offset))
        coefficients = bound.coefficients
        if coefficients is not None and found.coefficients is not None:
            coefficients = coefficients.index_put(at, packing.unpack(found.coefficients))
        lower = bound.lower.index_put(at, torch.maximum(lower, bound.lower[at]))
        offset = bound.offset.index_put(at, offset)
        return replace(bound, lower=lower, offset=offset, coefficients=coefficients)

    @staticmethod
    def shifted(base: Tensor, deviation: Tensor) -> Tensor:
        return proved(total([base, deviation]))


@fused
def _at_centre(
    weight: Tensor, centre: Tensor, deviation: Tensor, exact: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's value, its reach, and room for rounding.

    The rows are rounded to float64 and then to the working format, and the sum is rounded too.
    """
    cast, reach = (weight - weight.to(deviation.dtype)).abs(), weight.abs() * deviation
    value = weight * centre
    return value.sum(2), reach.sum(2), (exact * (value.abs() + reach) + 2 * cast * deviation).sum(2)
