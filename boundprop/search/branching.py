"""Which neuron to split, and where.

A neuron's relaxation costs the bound about its coefficient times how far the relaxed problem's
minimiser is from the neuron's true graph. The neuron that costs most is split.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from boundprop.domains.dual import Core, Objective, Solution

# The minimiser is only an estimate, and moves after the split. So the worst case counts a little.
_WORST_CASE = 0.02
# A curved neuron is not split once its range is this share of the root's.
_FINEST = 2.0**-12


class Cuts(NamedTuple):
    """For B subproblems: the neuron to split, or -1 if none is left, and the point to cut it at."""

    neuron: Tensor
    point: Tensor

    def divide(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """B x U ranges as 2 B x U: each with its neuron below its point, and then above it."""
        lower, upper = lower.repeat_interleave(2, 0), upper.repeat_interleave(2, 0)
        upper[::2].scatter_(1, self.neuron[:, None], self.point[:, None])
        lower[1::2].scatter_(1, self.neuron[:, None], self.point[:, None])
        return lower, upper


def next_cuts(core: Core, objective: Objective, solution: Solution) -> Cuts:
    """A cut is at a kink if the range holds one, and else at the middle of a curved range."""
    lower, upper, found = objective.lower, objective.upper, solution.found
    if not core.size:
        return Cuts(torch.full_like(found.value, -1, dtype=torch.long), found.value)
    points, miss = torch.empty_like(lower), torch.empty_like(lower)
    for _, _, _, span, layer in core.groups:
        point, low, high = lower[:, span], lower[:, span], upper[:, span]
        if not layer.piecewise_linear:
            wide = high - low > _FINEST * (core.upper - core.lower)[:, span]
            point = torch.where(wide, (low + high) / 2, low)
        for kink in layer.breakpoints:
            point = point.masked_fill((low < kink) & (kink < high), kink)
        points[:, span] = point
        miss[:, span] = (layer(found.z[:, span]) - found.y[:, span]).abs()
    gap = core.gaps(lower, upper)
    score = found.a.abs() * (torch.minimum(miss, 2 * gap) + _WORST_CASE * gap)
    inside = (lower < points) & (points < upper)
    score, neuron = score.nan_to_num(0.0).masked_fill(~inside, -1.0).max(1)
    return Cuts(neuron.masked_fill(score < 0, -1), points.gather(1, neuron[:, None])[:, 0])
