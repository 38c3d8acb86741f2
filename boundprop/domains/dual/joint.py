"""The Lagrangian with the kinks' joint relaxation in place of chords.

On its hollow side a neuron is f(z) = line(z) + bend max((1 - share) (z - kink), share (kink - z)),
where the line passes through the kink with slope left + share bend. The dual gains, for each of
the J neurons, its "share", and the "mix" of this against its chord; and the objective's "vectors".
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from boundprop.domains.dual.core import Core, Objective
from boundprop.domains.dual.kinks import Hinges, Kinks
from boundprop.domains.dual.lagrangian import Dual, Evaluation, Lagrangian, Proposal
from boundprop.rounding import floor

_FIRST_MIX = 0.9
# Power iterations for the last point. The ascent's other points get one each.
_POLISH = 6


class Joint(Lagrangian):
    """An evaluation also moves the point's vectors one power iteration on."""

    def __init__(self, core: Core, objective: Objective, kinks: Kinks) -> None:
        super().__init__(core, objective)
        self.kinks = kinks = kinks.first(objective.width)
        self.own = own = slice(None), slice(len(kinks))
        self.forms = kinks.forms.to(self.base.dtype).flatten(0, 1)
        crossing = (objective.lower[own] < kinks.point) & (kinks.point < objective.upper[own])
        self.bend = kinks.bend * crossing
        self.convex, self.concave = ((sign * self.bend > 0).to(self.bend) for sign in (1, -1))
        lines = [line[own] for line in self.lines]
        self.chord = [torch.where(self.bend > 0, lines[2 + k], lines[k]) for k in (0, 1)]
        self.seen: Tensor | None = None

    def start(self) -> Dual:
        share = ((self.chord[0] - self.kinks.left) / self.bend).nan_to_num(0.5, 0.5, 0.5)
        share = share.clamp(0, 1).expand(len(self.base), -1)
        mix, vectors = torch.full_like(share, _FIRST_MIX), self.kinks.start(len(share))
        return super().start() | {"share": share, "mix": mix, "vectors": vectors}

    def proposal(self, point: Dual, found: Evaluation) -> Proposal:
        self.seen = None
        hinges = self._iterate(point, found.coefficients, found.a, _POLISH)
        return super().proposal(point, found)._replace(hinges=hinges)

    def _slopes(self, point: Dual, below: Tensor, above: Tensor) -> tuple[Tensor, Tensor]:
        self.pivot = torch.addcmul(self.kinks.left, point["share"], self.bend)
        below, above = (x.expand_as(point["alpha"]).clone() for x in (below, above))
        below[self.own].lerp_(self.pivot, point["mix"] * self.concave)
        above[self.own].lerp_(self.pivot, point["mix"] * self.convex)
        return below, above

    def _iterate(self, point: Dual, coefficients: Tensor, a: Tensor, times: int) -> Hinges:
        """Turn the vectors towards the worst case. `seen` follows them, as L x beside H x."""
        share, vectors = point["share"], point["vectors"]
        weight = (a[self.own] * self.bend).clamp_max_(0).neg_().mul_(point["mix"])
        falling = weight * share
        rising = weight - falling
        linear = torch.cat([-falling, rising], 1) @ self.forms[:, 1:]
        linear = F.pad(linear.addcmul_(coefficients, self.kinks.radius, value=-2), (1, 0))
        slopes = torch.stack([falling, rising], 1)[:, None]
        if self.seen is None:
            self.seen = vectors @ self.forms.mT
        for _ in range(times):
            v, length = self._hinged(share)
            gradient = (v.div_(length[:, None])[:, :, None] * slopes).flatten(2) @ self.forms
            gradient.addcmul_(vectors[..., :1], linear[:, None])
            gradient[..., 0] += (linear[:, None] @ vectors.mT)[:, 0]
            vectors.copy_(self.kinks.balls.turned(vectors, gradient))
            self.seen = vectors @ self.forms.mT
        return Hinges(rising, falling, vectors)

    def _hinged(self, share: Tensor) -> tuple[Tensor, Tensor]:
        """The vector that stands for each neuron's v x over its weight, and its length."""
        assert self.seen is not None
        low, high = self.seen.chunk(2, 2)
        v = high.lerp(low, share[:, None])
        return v, (v * v).sum(1).add_(floor(v.dtype)).sqrt_()

    def _minimizer(
        self, point: Dual, coefficients: Tensor, a: Tensor, offset: Tensor
    ) -> tuple[Tensor, Tensor]:
        kinks, share = self.kinks, point["share"]
        vectors = self._iterate(point, coefficients, a, 1).vectors
        assert self.seen is not None
        one, (low, high) = vectors[..., :1].mT, self.seen.chunk(2, 2)
        mean_low, mean_high = (one @ self.seen)[:, 0].chunk(2, 1)
        (v, length), both = self._hinged(share), mean_low + mean_high
        hinge = torch.addcmul(mean_high + length, share, both, value=-1).mul_(0.5)
        self.hinge_turn = v.mul_(low - high).sum(1).div_(length).sub_(both).mul_(0.5)
        self.hollow = (a[self.own] * self.bend).neg_().sign_().relu_()
        self.offset = torch.addcmul(kinks.value, self.bend, hinge)
        self.offset.addcmul_(self.pivot, kinks.point, value=-1)
        offset[self.own].lerp_(self.offset, self.hollow * point["mix"])
        return (one @ vectors)[:, 0, 1:] * kinks.radius, offset

    def _gradient(self, point: Dual, a: Tensor, z: Tensor) -> Dual:
        hollow, (slope, offset) = a[self.own] * self.hollow, self.chord
        mix = torch.addcmul(self.offset - offset, self.pivot - slope, z[self.own]).mul_(hollow)
        share = (z[self.own] - self.kinks.point).add_(self.hinge_turn).mul_(hollow).mul_(self.bend)
        return super()._gradient(point, a, z) | {"mix": mix, "share": share}
