"""The Lagrangian dual of a core, and its gradient.

The dual's variables are each neuron's `alpha`, which turns its lines; its `beta`, the multiplier of
a range that a split has cut; and the weights of a clause's rows. One backward pass chooses a line
for each neuron and finds the worst parameters. One forward pass from there, along the chosen
lines, gives the dual's value and its whole gradient.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from boundprop.domains.dual.core import Core, Objective
from boundprop.domains.dual.kinks import Hinges

# A curved activation's lines are interpolated over this much of alpha, to either side.
_NEARBY = 0.02

# By name, B x W each: "alpha" in [0, 1] and "beta". B x K: the "logits" of the rows' weights.
Dual = dict[str, Tensor]


class Proposal(NamedTuple):
    """What `certify` needs: B x W multipliers of z, B x K weights of the rows, and any hinges."""

    nu: Tensor
    weights: Tensor
    hinges: Hinges | None = None


class Evaluation(NamedTuple):
    """The dual at one point, and the Lagrangian's minimiser there.

    Attributes:
        value: B. An estimate of the bound.
        a, nu: B x W. The coefficients of each neuron's y and z.
        coefficients, t: B x P. Those of the parameters, and their distance from the centre.
        z, y: B x W.
    """

    value: Tensor
    a: Tensor
    nu: Tensor
    coefficients: Tensor
    t: Tensor
    z: Tensor
    y: Tensor


class Lagrangian:
    """The dual function of B objectives over a core, with each neuron between two lines."""

    def __init__(self, core: Core, objective: Objective) -> None:
        self.core, self.objective, self.groups = core, objective, core.within(objective.width)
        self.base = objective.base.to(objective.lower.dtype)
        self.curved = not all(group.layer.piecewise_linear for group in self.groups)
        self._turn(None)

        # Each objective's S cut ends: side (z - wall) <= 0 for its neuron. Padding has no side.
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
        return {
            "alpha": alpha,
            "beta": torch.zeros_like(alpha),
            "logits": torch.zeros_like(self.base),
        }

    def packed(self, dual: Dual) -> Dual:
        """A copy in which "beta" is B x S: one multiplier, not negative, for each cut end."""
        beta = (dual["beta"].gather(1, self.neuron) * self.side).relu()
        return {name: beta if name == "beta" else x.clone() for name, x in dual.items()}

    def unpacked(self, point: Dual) -> Dual:
        beta = torch.zeros_like(point["alpha"])
        return point | {"beta": beta.scatter_add_(1, self.neuron, point["beta"] * self.side)}

    def proposal(self, point: Dual, found: Evaluation) -> Proposal:
        return Proposal(found.nu, point["logits"].softmax(1))

    def evaluate(self, point: Dual) -> tuple[Evaluation, Dual]:
        """The dual at a packed point, and its gradient."""
        objective, passes, depth = self.objective, self.core.passes, len(self.groups)
        alpha, nu = point["alpha"], self.unpacked(point)["beta"]
        if objective.push is not None:
            nu += objective.push
        if self.curved:
            self._turn(alpha)
        below, least, above, most = (
            line if turn is None else torch.addcmul(line, turn, alpha)
            for line, turn in zip(self.lines, self.moving, strict=True)
        )
        below, above = self._slopes(point, below, above)
        a, positive, slope, z = (torch.empty_like(alpha) for _ in range(4))

        def backward(span: slice, seen: Tensor) -> Tensor:
            a[:, span] = seen
            torch.gt(seen, 0, out=positive[:, span])
            torch.lerp(above[:, span], below[:, span], positive[:, span], out=slope[:, span])
            return nu[:, span].addcmul_(seen, slope[:, span])

        weights, rows = point["logits"].softmax(1), objective.rows
        mixed = None if rows is None else (weights[:, None] @ rows)[:, 0]
        coefficients = passes.backward(len(alpha), mixed, depth, backward)
        t, y = self._minimizer(point, coefficients, a, torch.lerp(most, least, positive))

        def forward(span: slice, seen: Tensor) -> Tensor:
            z[:, span] = seen
            return y[:, span].addcmul_(seen, slope[:, span])

        output = passes.forward(t, rows is not None, depth, forward)
        values = self.base if rows is None else self.base + (rows @ output[..., None])[..., 0]
        mean = (weights * values).sum(1)
        excess = (z.gather(1, self.neuron) - self.wall) * self.side
        value = mean + (point["beta"] * excess).sum(1)
        if objective.push is not None:
            value = value + (objective.push * z).sum(1)
        gradient = {"beta": excess, "logits": weights * (values - mean[:, None])}
        found = Evaluation(value.nan_to_num(-torch.inf, -torch.inf), a, nu, coefficients, t, z, y)
        return found, gradient | self._gradient(point, a, z)

    def _slopes(self, point: Dual, below: Tensor, above: Tensor) -> tuple[Tensor, Tensor]:
        """The slopes for positive and for negative coefficients."""
        return below, above

    def _minimizer(
        self, point: Dual, coefficients: Tensor, a: Tensor, offset: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The worst t, and each neuron's y - slope z there."""
        return self.core.minimizer(coefficients), offset

    def _gradient(self, point: Dual, a: Tensor, z: Tensor) -> Dual:
        gradient = torch.zeros_like(a)
        for (turn, shift), sign in ((self.moving[:2], 1), (self.moving[2:], -1)):
            if turn is not None:
                side = a.relu() if sign > 0 else a.clamp_max(0)
                gradient.addcmul_(side, turn * z if shift is None else shift.addcmul(turn, z))
        return {"alpha": gradient}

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
        """Write the lines as `lines` + alpha `turns`: exactly at a kink, else near `alpha`."""
        first, last = torch.zeros_like(self.objective.lower), torch.ones_like(self.objective.lower)
        if alpha is not None:
            first, last = (alpha - _NEARBY).clamp_min(0), (alpha + _NEARBY).clamp_max(1)
        start, end = self._lines(first), self._lines(last)
        self.turns = [(b - a) / (last - first) for a, b in zip(start, end, strict=True)]
        self.lines = [a - first * turn for a, turn in zip(start, self.turns, strict=True)]
        self.moving = [t if self.curved or t.any() else None for t in self.turns]
