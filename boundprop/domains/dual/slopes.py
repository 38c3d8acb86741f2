"""Optimised slopes for one subproblem: of its margins, and of the neurons that matter to them."""

import torch
from torch import Tensor

from boundprop.domains.dual.ascent import ascend
from boundprop.domains.dual.certificate import Certified, certify
from boundprop.domains.dual.core import Core, Objective
from boundprop.domains.dual.passes import Group
from boundprop.rounding import round_down

# The multiply-adds of one pass over a chunk, and of all the passes of a round of tightening.
_CHUNK_COST, _ROUND_COST = 2**28, 2**36
# The first round tightens this many neurons, and the second as many as it can afford.
_FIRST_ROUND = 32
# A group is left once a batch of its neurons shrinks by less than this share.
_FIRST_BATCH, _WORTHWHILE = 8, 0.04


def improved(
    core: Core, rows: Tensor, base: Tensor, goal: Tensor, steps: int, tightens: bool, splits: int
) -> Certified:
    """Bounds on R rows base + rows (output - its centre), with work spent on those below `goal`.

    The second round of tightening is spared if splitting `splits` neurons would probably do.
    """
    objective = Objective(core.lower, core.upper, base[:, None], rows[:, None])
    found, losses = _optimized(core, objective, steps, goal)
    done = torch.zeros_like(losses[0], dtype=torch.bool)
    for count in (_FIRST_ROUND, core.size)[: 1 + (core.size > _FIRST_ROUND)]:
        short = (found.lower <= goal).nonzero()[:, 0]
        if not (tightens and len(short) and len(core.groups) > 1):
            break
        within_reach = losses[short].topk(min(splits, core.size)).values.sum(1)
        if done.any() and (found.lower[short] + within_reach > goal[short]).all():
            break
        core.condense()
        loss = losses[short].sum(0).nan_to_num(0.0, 0.0)
        loss[core.groups[0].span] = 0  # nothing before them is relaxed
        count = min(count, _ROUND_COST // (2 * steps * core.cost), int(loss.count_nonzero()))
        chosen = loss.topk(count).indices
        chosen = chosen[done[chosen].argsort(stable=True)]
        done[chosen] = True
        for group in core.groups:
            own = (chosen >= group.span.start) & (chosen < group.span.stop)
            _tighten(core, group, chosen[own], -(-steps // 2))
        objective = Objective(core.lower, core.upper, base[:, None], rows[:, None])
        again, losses[short] = _optimized(core, objective[short], steps, goal[short])
        found = Certified(*(x.index_copy(0, short, y) for x, y in zip(found, again, strict=True)))
    return found


def _optimized(
    core: Core, objective: Objective, steps: int, goal: Tensor
) -> tuple[Certified, Tensor]:
    """Sound bounds on B objectives, and B x W: how much each neuron's relaxation may cost them."""
    bounds, losses, most = [], [], max(_CHUNK_COST // core.cost, 1)
    gaps = core.gaps(objective.lower.detach(), objective.upper.detach())
    for first in range(0, len(objective), most):
        part = objective[first : first + most]
        solution = ascend(core, part, steps, goal[first : first + most])
        losses.append(solution.found.a.abs() * gaps)
        bounds.append(certify(core, part, solution.proposal))
    return Certified(*map(torch.cat, zip(*bounds, strict=True))), torch.cat(losses)


def _tighten(core: Core, group: Group, neurons: Tensor, steps: int) -> None:
    """Narrow the ranges of some of a group's neurons, the first first, for as long as that pays."""
    width, size = group.span.stop, _FIRST_BATCH
    while len(neurons):
        batch, neurons, size = neurons[:size], neurons[size:], 4 * size
        lower, upper = core.lower[:, :width], core.upper[:, :width]
        push = lower.new_zeros(len(batch), width).scatter_(1, batch[:, None], 1.0)
        base = push.new_zeros(2 * len(batch), 1, dtype=torch.float64)
        objective = Objective(lower, upper, base, push=torch.cat([push, -push]))
        found = _optimized(core, objective, steps, base[:, 0] + torch.inf)[0].lower
        least, most = round_down(found, lower.dtype).chunk(2)
        core.narrow(group, batch, least, -most)
        kept = (core.upper - core.lower)[0, batch] / (upper - lower)[0, batch]
        if kept.mean() > 1 - _WORTHWHILE:
            return
