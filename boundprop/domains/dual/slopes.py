"""Optimised slopes for one subproblem: of its margins, and of the neurons that matter to them."""

import os

import torch
from torch import Tensor

from boundprop.domains.dual.ascent import Lagrangian, Solution
from boundprop.domains.dual.certificate import Certified, certify
from boundprop.domains.dual.core import Core, Objective
from boundprop.rounding import round_down

E = lambda n, d: float(os.environ.get(n, d))
# The multiply-adds of one chunk's pass, and of all the passes that tighten a core's neurons.
_CHUNK_COST, _TIGHTENING_COST = 2**28, E("TC", 1) * 2**35
# Neurons are tightened until they account for this share of the relaxation's loss.
_SHARE = E("SHARE", 0.95)


def optimized(
    core: Core, objective: Objective, steps: int, goal: Tensor
) -> tuple[Certified, Tensor]:
    """Sound bounds on B objectives, and B x W: how much each neuron's relaxation may cost them."""
    bounds, losses, most = [], [], max(_CHUNK_COST // core.passes.cost, 1)
    for first in range(0, len(objective), most):
        part = objective[first : first + most]
        with torch.no_grad():
            dual = Lagrangian(core, part)
            found = dual.ascend(dual.start(), steps, goal[first : first + most])
            losses.append(found.a.abs() * gaps(core, part.lower, part.upper))
        bounds.append(certify(core, part, found.nu, found.dual.logits.softmax(1)))
    return Certified(*map(torch.cat, zip(*bounds, strict=True))), torch.cat(losses)


def gaps(core: Core, lower: Tensor, upper: Tensor) -> Tensor:
    """How far each neuron is from linear on B x W ranges."""
    found = torch.zeros_like(lower)
    for _, _, _, span, layer in core.within(lower.shape[1]):
        ends = lower[:, span], upper[:, span]
        found[:, span] = layer.band(*ends).half * layer.unstable(*ends)
    return found.nan_to_num(0.0, 0.0)


def tighten(core: Core, losses: Tensor, steps: int) -> None:
    """Narrow the ranges of the neurons with the largest of U losses, one group after another."""
    losses = losses.nan_to_num(0.0, 0.0).clone()
    graph = core.sweep.graph
    for group in core.groups:
        if group is core.groups[0] or group.span.start < E("SKIP", 0):
            losses[group.span] = 0  # nothing before them is relaxed
    ranked, order = losses.sort(descending=True)
    needed = int((ranked.cumsum(0) < _SHARE * ranked.sum()).sum()) + bool(ranked.any())
    chosen = order[: min(needed, int(_TIGHTENING_COST // (4 * steps * core.passes.cost)))]
    for group in core.groups:
        width = group.span.stop
        neurons = chosen[(chosen >= group.span.start) & (chosen < width)]
        for sign in (-1, 1):
            lower, upper = core.lower[:, :width], core.upper[:, :width]
            unstable = group.layer.unstable(lower[:, group.span], upper[:, group.span])
            neurons = neurons[unstable[0, neurons - group.span.start]]
            if not len(neurons):
                break
            push = lower.new_zeros(len(neurons), width).scatter_(1, neurons[:, None], sign)
            base = push.new_zeros(len(neurons), 1, dtype=torch.float64)
            objective = Objective(lower, upper, base, push=push)
            found = optimized(core, objective, steps, base[:, 0] + torch.inf)[0].lower
            end = core.lower if sign > 0 else core.upper
            found = torch.maximum(round_down(found, end.dtype), sign * end[0, neurons])
            core.narrow(group, sign, neurons, sign * found)


def improved(
    core: Core, rows: Tensor, base: Tensor, goal: Tensor, steps: int, tightens: bool
) -> Certified:
    """Bounds on R rows base + rows (output - its centre), with work spent on those below `goal`."""
    with torch.no_grad():
        core.passes = core.passes.condensed()
    objective = Objective(core.lower, core.upper, base[:, None], rows[:, None])
    found, losses = optimized(core, objective, steps, goal)
    for _ in range(int(E("ROUNDS", 1)) * tightens):
        short = (found.lower <= goal).nonzero()[:, 0]
        if not len(short) or not core.size:
            break
        tighten(core, losses[short].sum(0), int(E("TS", steps // 2)))
        objective = Objective(core.lower, core.upper, base[:, None], rows[:, None])
        again, losses[short] = optimized(core, objective[short], steps, goal[short])
        found = Certified(*(x.index_copy(0, short, y) for x, y in zip(found, again, strict=True)))
    return found
