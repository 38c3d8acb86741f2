"""Which neuron to split, and where.

Scores name a few candidates. A short look ahead at the children of each picks among them.
"""

import os
from dataclasses import replace

import torch
from torch import Tensor

from boundprop.domains.dual import Core, Objective, Solution, ascend

E = lambda n, d: float(os.environ.get(n, d))
_CANDIDATES = int(E("CAND", 1))
# A curved neuron is not split once its range is this share of the root's.
_FINEST = 2.0**-12


def next_cuts(
    core: Core, objective: Objective, solution: Solution, goal: Tensor
) -> tuple[Tensor, Tensor]:
    """For B subproblems, the neuron to split, or -1 if none is left, and the point to cut it at."""
    lower, upper, found = objective.lower, objective.upper, solution.found
    if not core.size:
        return torch.full_like(goal, -1, dtype=torch.long), lower.new_zeros(len(goal))
    points, miss = torch.empty_like(lower), torch.empty_like(lower)
    for _, _, _, span, layer in core.groups:
        ends = lower[:, span], upper[:, span]
        middle = (ends[0] + ends[1]) / 2
        wide = ends[1] - ends[0] > _FINEST * (core.upper - core.lower)[:, span]
        point = ends[0] if layer.piecewise_linear else torch.where(wide, middle, ends[0])
        for kink in layer.breakpoints:
            point = point.masked_fill((ends[0] < kink) & (kink < ends[1]), kink)
        points[:, span] = point
        miss[:, span] = (layer(found.z[:, span]) - found.y[:, span]).abs()
    gap = core.gaps(lower, upper)
    mode = E("MODE", 0)
    a = found.a
    if mode == 0:
        score = a.abs() * (torch.minimum(miss, 2 * gap) + E("G", 0.2) * gap)
    else:
        score = gap * ((-a).relu() + E("G", 0.2) * a.relu())
    score = score.nan_to_num(0.0).masked_fill(
        (points <= lower) | (points >= upper) | points.isnan(), -1.0
    )
    score, candidates = score.topk(min(_CANDIDATES, core.size))
    choice = torch.zeros_like(candidates[:, :1])
    unproved = ((found.value <= goal) & (score[:, -1] >= 0)).nonzero()[:, 0]
    if len(unproved) and candidates.shape[1] > 1:
        tried = unproved.repeat_interleave(candidates.shape[1])
        neuron = candidates[unproved].flatten()
        ends = divided(lower[tried], upper[tried], neuron, points[tried, neuron])
        twice = tried.repeat_interleave(2)
        children = replace(objective[twice], lower=ends[0], upper=ends[1])
        dual = {name: x[twice] for name, x in solution.dual.items()}
        values = ascend(core, children, int(E("LOOK", 0)), goal[twice], dual).found.value
        gains = (values - found.value[twice]).view(len(unproved), -1, 2)
        if E("PROD", 0):
            gains = gains.relu() + 1e-3 * score[unproved, :, None]
            choice[unproved, 0] = gains.prod(2).argmax(1)
        else:
            choice[unproved, 0] = (gains.amin(2) + E("MX", 0.3) * gains.amax(2)).argmax(1)
    neuron = candidates.gather(1, choice)
    return neuron[:, 0].masked_fill(score[:, 0] < 0, -1), points.gather(1, neuron)[:, 0]


def divided(lower: Tensor, upper: Tensor, neuron: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
    """B x U ranges as 2 B x U: each with its neuron below its point, and then above it."""
    lower, upper = lower.repeat_interleave(2, 0), upper.repeat_interleave(2, 0)
    upper[::2].scatter_(1, neuron[:, None], point[:, None])
    lower[1::2].scatter_(1, neuron[:, None], point[:, None])
    return lower, upper
