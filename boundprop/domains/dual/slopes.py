"""Optimised slopes for one subproblem: of its margins, and of the neurons that matter to them."""

import os

import torch
from torch import Tensor

from boundprop.domains.dual.ascent import ascend
from boundprop.domains.dual.certificate import Certified, certify
from boundprop.domains.dual.core import Core, Objective
from boundprop.rounding import round_down

E = lambda n, d: float(os.environ.get(n, d))
# The multiply-adds of one chunk's step, and of all the steps that tighten a core's neurons.
_CHUNK_COST = 2**28
# Each round tightens this many more neurons, and must close this share of the gap to earn another.
_FIRST_NEURONS, _GROWTH, _GAIN = 32, 4, 0.15


def improved(
    core: Core, rows: Tensor, base: Tensor, goal: Tensor, steps: int, tightens: bool
) -> Certified:
    """Bounds on R rows base + rows (output - its centre), with work spent on those below `goal`."""
    objective = Objective(core.lower, core.upper, base[:, None], rows[:, None])
    found, losses = _optimized(core, objective, steps, goal)
    count, most = int(E("FN", _FIRST_NEURONS)), 0
    for _ in range(int(E("ROUNDS", 4)) * tightens):
        short = (found.lower <= goal).nonzero()[:, 0]
        if not len(short) or not core.size:
            break
        core.condense()
        most = int(E("TC", 1) * 2**36 // (2 * steps * core.cost))
        _tighten(core, losses[short].sum(0), min(count, most), steps // 2)
        objective = Objective(core.lower, core.upper, base[:, None], rows[:, None])
        again, losses[short] = _optimized(core, objective[short], steps, goal[short])
        gain = (again.lower - found.lower[short]).sum() / -found.lower[short].sum()
        if os.environ.get("V"):
            print("  round", min(count, most), float(found.lower.min()), float(again.lower.min()))
        found = Certified(*(x.index_copy(0, short, y) for x, y in zip(found, again, strict=True)))
        if count >= min(most, core.size) or not gain > E("GAIN", _GAIN):
            break
        count *= _GROWTH
    return found


def gaps(core: Core, lower: Tensor, upper: Tensor) -> Tensor:
    """How far each neuron is from linear on B x W ranges."""
    found = torch.zeros_like(lower)
    for _, _, _, span, layer in core.within(lower.shape[1]):
        ends = lower[:, span], upper[:, span]
        found[:, span] = layer.band(*ends).half * layer.unstable(*ends)
    return found.nan_to_num(0.0, 0.0)


def _optimized(
    core: Core, objective: Objective, steps: int, goal: Tensor
) -> tuple[Certified, Tensor]:
    """Sound bounds on B objectives, and B x W: how much each neuron's relaxation may cost them."""
    bounds, losses, most = [], [], max(_CHUNK_COST // core.cost, 1)
    for first in range(0, len(objective), most):
        part = objective[first : first + most]
        solution = ascend(core, part, steps, goal[first : first + most])
        losses.append(solution.found.a.abs() * gaps(core, part.lower.detach(), part.upper.detach()))
        bounds.append(certify(core, part, solution.proposal))
    return Certified(*map(torch.cat, zip(*bounds, strict=True))), torch.cat(losses)


def _tighten(core: Core, losses: Tensor, count: int, steps: int) -> None:
    """Narrow the ranges of the neurons with the largest of U losses, one group after another."""
    losses = losses.nan_to_num(0.0, 0.0)
    losses[core.groups[0].span] = 0  # nothing before them is relaxed
    chosen = losses.topk(min(count, int(losses.count_nonzero()))).indices
    for group in core.groups:
        width = group.span.stop
        neurons = chosen[(chosen >= group.span.start) & (chosen < width)]
        if not len(neurons):
            continue
        lower, upper = core.lower[:, :width], core.upper[:, :width]
        push = lower.new_zeros(len(neurons), width).scatter_(1, neurons[:, None], 1.0)
        base = push.new_zeros(2 * len(neurons), 1, dtype=torch.float64)
        objective = Objective(lower, upper, base, push=torch.cat([push, -push]))
        found = _optimized(core, objective, steps, base[:, 0] + torch.inf)[0].lower
        least, most = round_down(found, lower.dtype).chunk(2)
        core.narrow(group, neurons, least, -most)
