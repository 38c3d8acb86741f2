"""Splits of the parameter box.

A bound's distance from the truth falls about quadratically with the width of a box. So one failed
bound says how many pieces will probably do, and the box is cut into that many at once.
Cuts halve, which puts the centre of a symmetric range on a face: a warp's sharpest kink is there.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from boundprop.regions import Product
from boundprop.rounding import gamma
from boundprop.search.evidence import Evidence
from boundprop.search.frontier import Subproblems
from boundprop.search.plan import Splitter
from boundprop.specs.pipeline import Pipeline

_FIRST_HALVINGS = 8  # of the whole range, towards the steps' grain
_HALVINGS = 3  # of a box that failed
_GRAINS = 1.2  # the diagonal of a box, in its steps' grains, at which that halving stops
_OPTIMISM = 1.5  # too few pieces cost one more round; too many are wasted for good
_FAIRNESS = 0.05  # the widest axes get this much more blame, so that none stays whole for ever
_FINEST = 2.0**-44  # the relative width at which a box is as good as a point


class ParameterSplits(Splitter):
    """Shrinks a box to where its linear bounds fail, and cuts that along the narrow steps' axes.

    A box that would need more than `patience` pieces is left to the next stage.
    """

    def __init__(self, pipeline: Pipeline, patience: float = math.inf) -> None:
        self.pipeline, self.patience = pipeline, patience
        narrow = [step.narrow for step in pipeline.steps for _ in range(step.region.size)]
        self.axes = torch.tensor(narrow, device=pipeline.images.device).nonzero()[:, 0]
        self.whole = self._width(pipeline.region)

    def opening(self, roots: Subproblems, finer: Tensor) -> Subproblems:
        """A grid as fine as the steps' grain, or else the roots themselves."""
        grains = []
        for step in self.pipeline.steps:
            grain = step.grain()
            grains.append(
                torch.full_like(step.region.lower[0], math.inf) if grain is None else grain
            )
        width = self._width(roots) / torch.cat(grains)[self.axes]
        pieces = torch.ones_like(width, dtype=torch.long)
        for _ in range(_FIRST_HALVINGS):
            _halve_widest(pieces, width, (width / pieces).norm(dim=1) > _GRAINS)
        _halve_widest(pieces, width, finer)
        return self._cut(roots, pieces, torch.zeros_like(pieces, dtype=torch.bool))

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

    def divisible(self, evidence: Evidence) -> Tensor:
        parents = evidence.parents
        axes = self._halvable(parents).sum(1)
        # The gap falls so fast along one axis that only the further axes make halving dear.
        needed = (evidence.gap / evidence.room.abs()) ** ((axes - 1) / 2)
        return (axes > 0) & ~(needed > self.patience)

    def children(self, evidence: Evidence, parents: Subproblems) -> Subproblems:
        # The gap is taken to be proportional to the square of the sum of the axes' shares.
        kept = (self._width(parents) / self._width(evidence.parents)).nan_to_num(0.0)
        share = self._blame(evidence) * kept * self._halvable(parents)
        wanted = (_OPTIMISM * evidence.room.clamp_min(0) / evidence.gap).nan_to_num(0.0).sqrt()

        pieces = torch.ones_like(share, dtype=torch.long)
        growing = share.sum(1) > wanted.clamp_max(0.9)  # unless narrowing has done enough
        for halving in range(_HALVINGS):
            _halve_widest(pieces, share, growing)
            growing &= ((share / pieces).sum(1) > wanted) & ((wanted > 0) | (halving == 0))
        return self._cut(parents, pieces, evidence.coefficients[:, self.axes] < 0)

    def _width(self, boxes: Subproblems | Product) -> Tensor:
        return (boxes.upper - boxes.lower)[:, self.axes]

    def _halvable(self, parents: Subproblems) -> Tensor:
        size = (parents.lower.abs() + parents.upper.abs())[:, self.axes]
        return self._width(parents) > _FINEST * (self.whole[parents.index] + size)

    def _blame(self, evidence: Evidence) -> Tensor:
        """B x d, summing to 1: each axis's share in what keeps the box open."""
        parents = evidence.parents
        width = self._width(parents)
        fair = _FAIRNESS * normalized(width / self.whole[parents.index])
        return normalized((self._suspicion(evidence, width) + fair) * self._halvable(parents))

    def _suspicion(self, evidence: Evidence, width: Tensor) -> Tensor:
        """Each axis's share in the bound's gap, plus those in the enclosures' widths."""
        sweep = evidence.bound.sweep
        blame = (evidence.fall[:, self.axes] / evidence.gap[:, None]).nan_to_num(0.0).clamp(0, 1)
        for form in (sweep.forms[min(sweep.graph.stops)], sweep.forms[sweep.graph.last]):
            if form.parameters:
                size = form.generators.abs().flatten(2).sum(2).expand(len(form.centre), -1)
                blame += normalized(size[evidence.position] * width)
        return blame

    def _cut(self, parents: Subproblems, pieces: Tensor, descending: Tensor) -> Subproblems:
        """Each parent as a grid of B x d pieces. Neighbours compute their shared face alike."""
        counts = pieces.prod(1)
        parent = torch.repeat_interleave(counts)
        rank = torch.arange(len(parent), device=parent.device) - (counts.cumsum(0) - counts)[parent]
        children, n = parents[parent], pieces[parent]
        tick = rank[:, None] // (pieces.cumprod(1) // pieces)[parent] % n
        tick = torch.where(descending[parent], n - 1 - tick, tick)
        low, high = children.lower[:, self.axes], children.upper[:, self.axes]

        def face(tick: Tensor) -> Tensor:
            inner = (low + (high - low) * (tick / n.double())).clamp(low, high)
            return torch.where(tick == n, high, torch.where(tick == 0, low, inner))

        lower = children.lower.index_copy(1, self.axes, face(tick))
        upper = children.upper.index_copy(1, self.axes, face(tick + 1))
        return replace(children, lower=lower, upper=upper)


def _halve_widest(pieces: Tensor, width: Tensor, chosen: Tensor) -> None:
    """In the chosen boxes, double the pieces along the axis where they are widest."""
    axis = (width / pieces).argmax(1, keepdim=True)
    pieces.scatter_add_(1, axis, pieces.gather(1, axis) * chosen[:, None])


def normalized(shares: Tensor) -> Tensor:
    shares = shares.nan_to_num(0.0, 0.0, 0.0)
    return (shares / shares.sum(1, keepdim=True)).nan_to_num(0.0)
