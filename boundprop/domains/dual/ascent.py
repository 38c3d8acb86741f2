"""Projected gradient ascent on a Lagrangian, with Adam's steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from boundprop import clock
from boundprop.domains.dual.core import Core, Objective
from boundprop.domains.dual.joint import Joint
from boundprop.domains.dual.lagrangian import Dual, Evaluation, Lagrangian, Proposal
from boundprop.fusion import fused

# Each variable's first step, and its limits. Beta's step is a share of its neuron's coefficient.
_VARIABLES = {
    "alpha": (0.25, 0.0, 1.0),
    "beta": (0.5, 0.0, torch.inf),
    "logits": (0.5, -torch.inf, torch.inf),
    "share": (0.15, 0.0, 1.0),
    "mix": (0.2, 0.0, 1.0),
}
# The share of the first step that is left at the last.
_LAST_RATE = 0.3
_MOMENTUM, _MEMORY = 0.6, 0.95
# What is kept of the best evaluation. The rest is averaged.
_KEPT = ("value", "a", "nu", "coefficients")


class Solution(NamedTuple):
    """The best point of an ascent.

    In `found`, t, z and y are averages over the steps: they estimate the primal minimiser.
    """

    dual: Dual
    proposal: Proposal
    found: Evaluation


@torch.no_grad()
def ascend(
    core: Core, objective: Objective, steps: int, goal: Tensor, start: Dual | None = None
) -> Solution:
    """Take `steps` steps, or fewer once all B values exceed their goals."""
    function = Joint(core, objective, core.kinks) if core.kinks else Lagrangian(core, objective)
    # The vectors lag behind the other variables, which makes the first values too high.
    trusted = steps // 2 if core.kinks else 0
    point = function.packed(start or function.start())
    best, gradient = function.evaluate(point)
    kept = {name: x.clone() for name, x in point.items()}
    size = best.a.abs().gather(1, function.neuron)
    adam = _Adam(gradient, size + point["beta"] / 2 + size.mean(1, keepdim=True) / 5)

    for step in range(1, steps + 1):
        if step > trusted and clock.all_seen(best.value > goal):
            break
        clock.check()
        adam.step(point, gradient, _LAST_RATE ** (step / steps))
        found, gradient = function.evaluate(point)
        for name in ("t", "z", "y"):
            getattr(best, name).lerp_(getattr(found, name), 2 / (step + 2))
        better = ((found.value > best.value) | (step <= trusted)).to(found.value.dtype)
        newer = {name: _newer(better, getattr(found, name), getattr(best, name)) for name in _KEPT}
        best = best._replace(**newer)
        kept = {name: _newer(better, x, kept[name]) for name, x in point.items()}
    return Solution(function.unpacked(kept), function.proposal(kept, best), best)


def _newer(better: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Of B entries, the new ones where `better` is 1."""
    return _chosen(better.view(-1, *[1] * (new.ndim - 1)), new, old)


@fused
def _chosen(first: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(first > 0, a, b)


class _Adam:
    """Unlike torch's, it takes a step size for each multiplier, and costs little to set up."""

    def __init__(self, gradient: Dual, scale_of_beta: Tensor) -> None:
        self.means = {name: torch.zeros_like(x) for name, x in gradient.items()}
        self.squares = {name: torch.full_like(x, 1e-24) for name, x in gradient.items()}
        self.scale_of_beta, self.steps = scale_of_beta, 0

    def step(self, point: Dual, gradient: Dual, rate: float) -> None:
        self.steps += 1
        rate *= (1 - _MEMORY**self.steps) ** 0.5 / (1 - _MOMENTUM**self.steps)
        for name, slope in gradient.items():
            first, least, most = _VARIABLES[name]
            mean = self.means[name].lerp_(slope, 1 - _MOMENTUM)
            square = self.squares[name].mul_(_MEMORY).addcmul_(slope, slope, value=1 - _MEMORY)
            push = mean * self.scale_of_beta if name == "beta" else mean
            point[name].addcdiv_(push, square.sqrt(), value=first * rate).clamp_(least, most)
