"""Projected gradient ascent on the Lagrangian dual of a core.

The dual's variables are each neuron's `alpha`, which turns its lines; its `beta`, the multiplier of
a range that a split has cut; and the weights of a clause's rows. One backward pass chooses a line
for each neuron and finds the worst parameters. One forward pass from there, along the chosen
lines, gives the dual's value and its whole gradient.
"""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from boundprop.domains.dual.core import Core, Objective

E = lambda n, d: float(os.environ.get(n, d))
# Adam's first steps, for alpha, for beta as a share of its neuron's coefficient, and for the logits.
_RATES = E("LA", 0.25), E("LB", 0.3), 0.5
# The share of them that is left at the last step.
_LAST_RATE = E("LAST", 0.3)
_MOMENTUM, _MEMORY = E("MOM", 0.6), 0.95
# A curved activation's lines are interpolated over this much of alpha, to either side.
_NEARBY = 0.02


class Dual(NamedTuple):
    """B x W slopes in [0, 1], B x W multipliers of z, and B x K logits of the rows' weights."""

    alpha: Tensor
    beta: Tensor
    logits: Tensor


class Solution(NamedTuple):
    """The best point of an ascent, and estimates of the relaxed problem's minimiser.

    Attributes:
        value: B. The dual there: an estimate of the bound.
        a, nu: B x W. The coefficients of each neuron's y and z.
        t, z, y: The minimisers of the steps, averaged. t is measured from the centre.
    """

    value: Tensor
    dual: Dual
    a: Tensor
    nu: Tensor
    t: Tensor
    z: Tensor
    y: Tensor


class Lagrangian:
    """The dual function of B objectives over a core."""

    def __init__(self, core: Core, objective: Objective) -> None:
        self.core, self.objective, self.groups = core, objective, core.within(objective.width)
        self.base = objective.base.to(objective.lower.dtype)
        self.curved = not all(group.layer.piecewise_linear for group in self.groups)
        self._turn(None)

        # The S cut ends of each objective: side (z - wall) <= 0 for its neuron. Padding has no side.
        lower, upper = (x.expand(len(objective), -1) for x in (objective.lower, objective.upper))
        width = objective.width
        cut = torch.cat([lower > core.lower[:, :width], upper < core.upper[:, :width]], 1)
        present, ends = cut.to(lower.dtype).topk(int(cut.sum(1).max()), sorted=False)
        self.neuron, self.side = ends % max(width, 1), torch.where(ends < width, -present, present)
        self.wall = torch.cat([lower, upper], 1).gather(1, ends)

    def start(self) -> Dual:
        """The lines of least area, no multipliers, and equal weights."""
        (below, _, above, _), (low, _, high, _) = self._lines(None), self.lines
        turn_below, _, turn_above, _ = self.turns
        alpha = (below - low) * turn_below + (above - high) * turn_above
        alpha = (alpha / (turn_below**2 + turn_above**2)).nan_to_num(0.5, 0.5, 0.5).clamp(0, 1)
        alpha = alpha.expand(len(self.base), -1)
        return Dual(alpha, torch.zeros_like(alpha), torch.zeros_like(self.base))

    def ascend(self, dual: Dual, steps: int, goal: Tensor | float = torch.inf) -> Solution:
        """Take `steps` steps from `dual`, or fewer once every value exceeds its goal."""
        multipliers = (dual.beta.gather(1, self.neuron) * self.side).relu()
        point = [dual.alpha.clone(), multipliers, dual.logits.clone()]
        moments = [(torch.zeros_like(x), torch.full_like(x, 1e-24)) for x in point]
        best, gradients = self._evaluate(*point)
        means = [x.clone() for x in (best.t, best.z, best.y)]
        size = best.a.abs().gather(1, self.neuron)
        scales = (
            1.0,
            size + multipliers * E("MB", 0.5) + size.mean(1, keepdim=True) * E("MM", 0.2),
            1.0,
        )
        for step in range(1, steps + 1):
            if (best.value > goal).all():
                break
            self.core.sweep.check_time()
            rate = _LAST_RATE ** (step / steps) * (1 - _MEMORY**step) ** 0.5 / (1 - _MOMENTUM**step)
            for x, gradient, (mean, square), first, scale in zip(
                point, gradients, moments, _RATES, scales, strict=True
            ):
                mean.lerp_(gradient, 1 - _MOMENTUM)
                square.mul_(_MEMORY).addcmul_(gradient, gradient, value=1 - _MEMORY)
                push = mean if isinstance(scale, float) else mean * scale
                x.addcdiv_(push, square.sqrt(), value=first * rate)
            point[0].clamp_(0, 1)
            point[1].relu_()
            found, gradients = self._evaluate(*point)
            for mean, x in zip(means, (found.t, found.z, found.y), strict=True):
                mean.lerp_(x, 2 / (step + 2))
            better = (found.value > best.value).nonzero()[:, 0]
            for kept, x in zip(_optimum(best), _optimum(found), strict=True):
                kept.index_copy_(0, better, x.index_select(0, better))
        t, z, y = means
        return best._replace(
            dual=Dual(best.dual.alpha, best.dual.beta, best.dual.logits), t=t, z=z, y=y
        )

    def _evaluate(
        self, alpha: Tensor, multipliers: Tensor, logits: Tensor
    ) -> tuple[Solution, tuple[Tensor, Tensor, Tensor]]:
        objective, passes, depth = self.objective, self.core.passes, len(self.groups)
        if self.curved:
            self._turn(alpha)
        below, least, above, most = (
            line if turn is None else torch.addcmul(line, turn, alpha)
            for line, turn in zip(self.lines, self.moving, strict=True)
        )
        beta = torch.zeros_like(alpha).scatter_add_(1, self.neuron, multipliers * self.side)
        nu = beta.clone() if objective.push is None else beta + objective.push
        a, positive, slope, z, y = (torch.empty_like(alpha) for _ in range(5))

        def backward(span: slice, seen: Tensor) -> Tensor:
            a[:, span] = seen
            torch.gt(seen, 0, out=positive[:, span])
            torch.lerp(above[:, span], below[:, span], positive[:, span], out=slope[:, span])
            return nu[:, span].addcmul_(seen, slope[:, span])

        weights, rows = logits.softmax(1), objective.rows
        mixed = None if rows is None else (weights[:, None] @ rows)[:, 0]
        t = self.core.minimizer(passes.backward(len(alpha), mixed, depth, backward))
        torch.lerp(most, least, positive, out=y)

        def forward(span: slice, seen: Tensor) -> Tensor:
            z[:, span] = seen
            return y[:, span].addcmul_(seen, slope[:, span])

        output = passes.forward(t, rows is not None, depth, forward)
        values = self.base if rows is None else self.base + (rows @ output[..., None])[..., 0]
        mean = (weights * values).sum(1)
        excess = (z.gather(1, self.neuron) - self.wall) * self.side
        value = mean + (multipliers * excess).sum(1)
        if objective.push is not None:
            value = value + (objective.push * z).sum(1)

        gradient = torch.zeros_like(alpha)
        for k, side in ((0, a.relu), (2, lambda: a.clamp_max(0))):
            turn, shift = self.moving[k : k + 2]
            if turn is not None:
                gradient.addcmul_(side(), turn * z if shift is None else shift.addcmul(turn, z))
        dual = Dual(alpha.clone(), beta, logits.clone())
        found = Solution(value.nan_to_num(-torch.inf, -torch.inf), dual, a, nu, t, z, y)
        return found, (gradient, excess, weights * (values - mean[:, None]))

    def _lines(self, alpha: Tensor | None) -> list[Tensor]:
        """The slope and offset of the lower lines, and then of the upper ones."""
        lower, upper = self.objective.lower, self.objective.upper
        count = len(lower if alpha is None else alpha)
        lines = [lower.new_empty(count, lower.shape[1]) for _ in range(4)]
        for _, _, _, span, layer in self.groups:
            below, above = layer.relax(
                lower[:, span], upper[:, span], None if alpha is None else alpha[:, span]
            )
            for line, x in zip(lines, (*below, *above), strict=True):
                line[:, span] = x
        return lines

    def _turn(self, alpha: Tensor | None) -> None:
        """Write the lines as `lines` + alpha `turns`: exactly about a kink, or else near `alpha`."""
        first, last = torch.zeros_like(self.objective.lower), torch.ones_like(self.objective.lower)
        if alpha is not None:
            first, last = (alpha - _NEARBY).clamp_min(0), (alpha + _NEARBY).clamp_max(1)
        start, end = self._lines(first), self._lines(last)
        self.turns = [(b - a) / (last - first) for a, b in zip(start, end, strict=True)]
        self.lines = [a - first * turn for a, turn in zip(start, self.turns, strict=True)]
        self.moving = [turn if turn.any() else None for turn in self.turns]


def _optimum(found: Solution) -> tuple[Tensor, ...]:
    return found.value, *found.dual, found.a, found.nu
