"""What a bound that fell short says about where to look next."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from boundprop.domains import Bound
from boundprop.search.frontier import Subproblems


@dataclass(frozen=True, eq=False)
class Evidence:
    """The subproblems that a bound left open. Apart from `parents`, it holds only estimates.

    Attributes:
        parents: B subproblems, with their open clauses and their bounds brought up to date.
        goal: B. What a clause's bound must exceed.
        bound: The bound of the whole chunk.
        position: B. Where each parent is in that chunk.
    """

    parents: Subproblems
    goal: Tensor
    bound: Bound
    position: Tensor

    def __getitem__(self, mask: Tensor) -> "Evidence":
        return Evidence(self.parents[mask], self.goal[mask], self.bound, self.position[mask])

    def by_clause(self, rows: Tensor) -> Tensor:
        """The parents' share of a chunk x R x ... tensor, as B x C x K x ..."""
        return rows[self.position].unflatten(1, (self.parents.open.shape[1], -1))

    @cached_property
    def row(self) -> Tensor:
        """B. The best row of the worst open clause."""
        lower = self.by_clause(self.bound.lower)
        best, row = lower.max(2)
        clause = best.masked_fill(~self.parents.open, torch.inf).argmin(1, keepdim=True)
        return (clause * lower.shape[2] + row.gather(1, clause))[:, 0]

    @cached_property
    def coefficients(self) -> Tensor:
        """B x P. That row's linear bound."""
        assert self.bound.coefficients is not None
        return self.bound.coefficients[self.position, self.row].double().nan_to_num(0.0, 0.0, 0.0)

    @cached_property
    def corner(self) -> Tensor:
        """B x P. Where in the box the linear bound is least."""
        if self.bound.points is not None:
            return self.bound.points[self.position]
        lower, upper = self.parents.lower, self.parents.upper
        return torch.lerp(lower, upper, (1 - self.coefficients.sign()) / 2)

    @cached_property
    def suspicious(self) -> Tensor:
        """B. Whether that corner may be a counterexample."""
        if self.bound.points is not None:
            return ~self.corner.isnan().any(1)
        return self.room <= self.fall.sum(1)

    @cached_property
    def fall(self) -> Tensor:
        """B x P. How far each parameter lowers the linear bound from the box's centre."""
        return self.coefficients.abs() * (self.parents.upper - self.parents.lower) / 2

    @cached_property
    def room(self) -> Tensor:
        """B. How far the row is above its goal at the box's centre."""
        return (self.bound.centre[self.position, self.row] - self.goal).nan_to_num(0.0, 0.0, 0.0)

    @cached_property
    def gap(self) -> Tensor:
        """B. How far the row's bound is below its value at the box's centre."""
        return self.room + self.goal - self.bound.lower[self.position, self.row]
