"""Projected gradient ascent on a Lagrangian, with Adam's steps."""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from boundprop import clock
from boundprop.domains.dual.core import Core, Objective
from boundprop.domains.dual.joint import Joint
from boundprop.domains.dual.lagrangian import Dual, Evaluation, Lagrangian, Proposal

E = lambda n, d: float(os.environ.get(n, d))
# Each variable's first step, and its limits. Beta's step is a share of its neuron's coefficient.
_VARIABLES = {
    "alpha": (E("LA", 0.25), 0.0, 1.0),
    "beta": (E("LB", 0.3), 0.0, torch.inf),
    "logits": (0.5, -torch.inf, torch.inf),
    "share": (E("LS", 0.15), 0.0, 1.0),
    "mix": (E("LM", 0.2), 0.0, 1.0),
}
# The share of the first step that is left at the last.
_LAST_RATE = E("LAST", 0.3)
_MOMENTUM, _MEMORY = E("MOM", 0.6), 0.95


class Solution(NamedTuple):
    """The best point of an ascent. In `found`, t, z and y are averages over the steps, which
    estimate the relaxed problem's minimiser."""

    dual: Dual
    proposal: Proposal
    found: Evaluation


@torch.no_grad()
def ascend(
    core: Core, objective: Objective, steps: int, goal: Tensor, start: Dual | None = None
) -> Solution:
    """Take `steps` steps, or fewer once all B values exceed their goals."""
    kinks = core.kinks
    function = Joint(core, objective, kinks) if kinks else Lagrangian(core, objective)
    point = function.packed(start or function.start())
    best, gradient = function.evaluate(point)
    kept = {name: x.clone() for name, x in point.items()}
    moments = {
        name: (torch.zeros_like(x), torch.full_like(x, 1e-24)) for name, x in gradient.items()
    }
    size = best.a.abs().gather(1, function.neuron)
    scale = size + point["beta"] * E("MB", 0.5) + size.mean(1, keepdim=True) * E("MM", 0.2)
    for step in range(1, steps + 1):
        # The vectors lag behind the other variables, which makes the first values too high.
        if (best.value > goal).all() and (not kinks or step > steps // 2):
            break
        clock.check()
        rate = _LAST_RATE ** (step / steps) * (1 - _MEMORY**step) ** 0.5 / (1 - _MOMENTUM**step)
        for name, (mean, square) in moments.items():
            first, least, most = _VARIABLES[name]
            mean.lerp_(gradient[name], 1 - _MOMENTUM)
            square.mul_(_MEMORY).addcmul_(gradient[name], gradient[name], value=1 - _MEMORY)
            push = mean * scale if name == "beta" else mean
            point[name].addcdiv_(push, square.sqrt(), value=first * rate).clamp_(least, most)

        found, gradient = function.evaluate(point)
        for name in ("t", "z", "y"):
            getattr(best, name).lerp_(getattr(found, name), 2 / (step + 2))
        better = (found.value > best.value) | bool(kinks and step <= steps // 2)
        better = better.nonzero()[:, 0]
        for old, new in zip(
            (*best[:4], *kept.values()), (*found[:4], *point.values()), strict=True
        ):
            old.index_copy_(0, better, new.index_select(0, better))
    return Solution(function.unpacked(kept), function.proposal(kept, best), best)
