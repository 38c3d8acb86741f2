"""Splits of the parameter box.

A bound's distance from the truth falls about quadratically with the width of a box. So one failed
bound says how many pieces will probably do, and the box is cut into that many at once.
"""

import math
import os
from dataclasses import replace

import torch
from torch import Tensor

from boundprop.rounding import gamma
from boundprop.search.evidence import Evidence
from boundprop.search.frontier import Subproblems
from boundprop.search.plan import Splitter
from boundprop.specs.pipeline import Pipeline

E = lambda n, d: float(os.environ.get(n, d))
_ORDER = E("ORDER", 2.0)
_AIM = 1.5
_MOST_PIECES = 8
_MOST_FIRST_BOXES = E("FIRST", 256)
_FINEST = 2.0**-44
_STEEP_ORDER = 3
_GRAIN = E("GRAIN", 1)
W = E("W0", 1), E("W1", 1), E("W2", 1)


class ParameterSplits(Splitter):
    """Shrinks a box to where its linear bounds fail, and cuts that along the narrow steps' axes."""

    def __init__(self, pipeline: Pipeline, patience: float = math.inf) -> None:
        self.pipeline, self.patience = pipeline, patience
        narrow = [step.narrow for step in pipeline.steps for _ in range(step.region.size)]
        self.axes = torch.tensor(narrow, device=pipeline.images.device).nonzero()[:, 0]

    def opening(self, roots: Subproblems) -> Subproblems:
        """A grid as fine as the steps' grain, or else the roots themselves."""
        grains = [
            step.region.lower.new_full((step.region.size,), math.inf) if grain is None else grain
            for step, grain in ((step, step.grain()) for step in self.pipeline.steps)
        ]
        pieces = ((roots.upper - roots.lower) / torch.cat(grains) / _GRAIN)[:, self.axes].clamp_min(
            1
        )
        excess = (pieces.prod(1, keepdim=True) / _MOST_FIRST_BOXES).clamp_min(1)
        pieces = pieces / excess ** (1 / (pieces > 1).sum(1, keepdim=True).clamp_min(1))
        return self._cut(roots, pieces.round().clamp_min(1).long())

    def narrowed(self, evidence: Evidence, level: Tensor) -> tuple[Tensor, Tensor]:
        """The least boxes outside which every open clause has a row above `level`.

        A row is at most `level` only where sum(a (t - t0)) <= level - offset. With every other
        parameter at its worst, that limits each parameter from one side. Clauses fail where all
        their rows do, so rows intersect and clauses unite.
        """
        parents, bound, axes = evidence.parents, evidence.bound, self.axes
        assert bound.coefficients is not None
        a, offset = (
            evidence.by_clause(bound.coefficients).double(),
            evidence.by_clause(bound.offset),
        )
        centre = bound.centres[evidence.position]
        radius = torch.maximum(parents.upper - centre, centre - parents.lower)[:, None, None]
        fall, level = (a.abs() * radius).sum(3), level[:, None, None]
        room = gamma(a.shape[3] + 16, torch.float64)
        slack = level - offset + fall + room * (level.abs() + offset.abs() + fall)

        a, centre, radius = a[..., axes], centre[:, None, None, axes], radius[..., axes]
        reach = slack[..., None] / a.abs() - radius
        reach = reach + room * (reach.abs() + radius + centre.abs())
        reach = reach.nan_to_num(math.inf, math.inf, math.inf)
        closed = ~parents.open[..., None]
        lower = torch.where(a < 0, centre - reach, -math.inf).amax(2).masked_fill(closed, math.inf)
        upper = torch.where(a > 0, centre + reach, math.inf).amin(2).masked_fill(closed, -math.inf)
        lower = torch.maximum(parents.lower[:, axes], lower.amin(1))
        upper = torch.minimum(parents.upper[:, axes], upper.amax(1))
        return parents.lower.index_copy(1, axes, lower), parents.upper.index_copy(1, axes, upper)

    def children(self, evidence: Evidence, parents: Subproblems) -> Subproblems:
        before = (evidence.parents.upper - evidence.parents.lower)[:, self.axes]
        lower, upper = parents.lower[:, self.axes], parents.upper[:, self.axes]
        share = self._blame(evidence) * ((upper - lower) / before).nan_to_num(0.0)
        share = torch.where(upper - lower > _FINEST * (lower.abs() + upper.abs()), share, 0.0)

        pieces = torch.ones_like(share)
        wanted = (_AIM * evidence.room.clamp_min(0) / evidence.gap).nan_to_num(0.0) ** (1 / _ORDER)
        growing = share.sum(1) > wanted.clamp_max(E("KEEP", 0.9))
        while growing.any():
            axis = (share / (pieces * (pieces + 1)) / (1 + 1 / pieces).log()).argmax(
                1, keepdim=True
            )
            pieces.scatter_add_(1, axis, growing[:, None].double())
            growing &= ((share / pieces).sum(1) > wanted) & (2 * pieces.prod(1) <= _MOST_PIECES)
            growing &= (wanted > 0) | (pieces.prod(1) < E("BLIND", 4))
        return self._cut(parents, pieces.long(), evidence.coefficients[:, self.axes] < 0)

    def divisible(self, evidence: Evidence) -> Tensor:
        parents = evidence.parents
        root = self.pipeline.region[parents.index]
        least = _FINEST * (root.upper - root.lower + parents.lower.abs() + parents.upper.abs())
        axes = (parents.upper - parents.lower > least)[:, self.axes].sum(1)
        needed = (evidence.gap / evidence.room.abs()) ** (axes / _STEEP_ORDER)
        return (axes > 0) & ~(needed > self.patience)

    def _blame(self, evidence: Evidence) -> Tensor:
        """B x d, summing to 1: each axis's share in the width of the enclosures and of the bound."""
        sweep, at = evidence.bound.sweep, evidence.position
        width = (evidence.parents.upper - evidence.parents.lower)[:, self.axes]
        shares = [evidence.fall[:, self.axes] * 1]
        for k in (min(sweep.graph.stops), sweep.graph.last):
            form = sweep.forms[k]
            if form.parameters:
                size = form.generators.abs().flatten(2).sum(2)
                shares.append(size.expand(len(form.centre), -1)[at] * width)
        root = (self.pipeline.region.upper - self.pipeline.region.lower)[:, self.axes]
        shares = [w * _normalized(x) for w, x in zip(W, shares)]
        return _normalized(sum(shares) + 0.05 * _normalized(width / root[evidence.parents.index]))

    def _cut(
        self, parents: Subproblems, pieces: Tensor, descending: Tensor | None = None
    ) -> Subproblems:
        """Each parent as a grid of B x d pieces. Neighbours compute their shared face alike."""
        counts = pieces.prod(1)
        parent = torch.repeat_interleave(counts)
        rank = torch.arange(len(parent), device=parent.device) - (counts.cumsum(0) - counts)[parent]
        children, n = parents[parent], pieces[parent]
        tick = rank[:, None] // (pieces.cumprod(1) // pieces)[parent] % n
        if descending is not None:
            tick = torch.where(descending[parent], n - 1 - tick, tick)
        low, high = children.lower[:, self.axes], children.upper[:, self.axes]

        def face(tick: Tensor) -> Tensor:
            inner = (low + (high - low) * (tick / n.double())).clamp(low, high)
            return torch.where(tick == n, high, inner)

        lower = children.lower.index_copy(1, self.axes, face(tick))
        upper = children.upper.index_copy(1, self.axes, face(tick + 1))
        return replace(children, lower=lower, upper=upper)


def _normalized(shares: Tensor) -> Tensor:
    shares = shares.nan_to_num(0.0, 0.0, 0.0)
    return (shares / shares.sum(1, keepdim=True)).nan_to_num(0.0)
