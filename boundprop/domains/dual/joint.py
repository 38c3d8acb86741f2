"""The Lagrangian with the kinks' joint relaxation in place of chords.

On its hollow side a neuron is f(z) = line(z) + bend max((1 - share) (z - kink), share (kink - z)),
where the line passes through the kink with slope left + share bend. The dual gains, for each neuron,
its "share", and the "mix" of this against its chord; and, for each objective, the "vectors".
"""

import os
import torch
import torch.nn.functional as F
from torch import Tensor

from boundprop.domains.dual.core import Core, Objective
from boundprop.domains.dual.kinks import Hinges, Kinks
from boundprop.domains.dual.lagrangian import Dual, Evaluation, Lagrangian, Proposal
from boundprop.rounding import floor

E = lambda n, d: float(os.environ.get(n, d))


class Joint(Lagrangian):
    def __init__(self, core: Core, objective: Objective, kinks: Kinks) -> None:
        super().__init__(core, objective)
        self.kinks = kinks = kinks.first(objective.width)
        self.low, self.high = kinks.forms.to(self.base.dtype).movedim(1, 0).contiguous()
        self.bend = kinks.bend * ((objective.lower < kinks.point) & (kinks.point < objective.upper))
        self.convex, self.concave = ((sign * self.bend > 0).to(self.bend) for sign in (1, -1))
        self.chord = [torch.where(self.bend > 0, self.lines[2 + k], self.lines[k]) for k in (0, 1)]

    def start(self) -> Dual:
        dual = super().start()
        share = ((self.chord[0] - self.kinks.left) / self.bend).nan_to_num(0.5, 0.5, 0.5)
        share = share.clamp(0, 1).expand_as(dual["alpha"])
        vectors = self.kinks.start(len(share))
        return dual | {
            "share": share,
            "mix": torch.full_like(share, E("MIX", 0.9)),
            "vectors": vectors,
        }

    def proposal(self, point: Dual, found: Evaluation) -> Proposal:
        weight, share = self._weight(point, found.a), point["share"]
        rising, falling, vectors = weight * (1 - share), weight * share, point["vectors"]
        for _ in range(int(E("POLISH", 8))):
            vectors = self._turned(vectors, weight, share, found.coefficients)
        return super().proposal(point, found)._replace(hinges=Hinges(rising, falling, vectors))

    def _weight(self, point: Dual, a: Tensor) -> Tensor:
        return (a * self.bend).clamp_max_(0).neg_().mul_(point["mix"])

    def _slopes(self, point: Dual, below: Tensor, above: Tensor) -> tuple[Tensor, Tensor]:
        self.pivot = torch.addcmul(self.kinks.left, point["share"], self.bend)
        mix = point["mix"]
        return below.lerp(self.pivot, mix * self.concave), above.lerp(self.pivot, mix * self.convex)

    def _spread(self, vectors: Tensor, share: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The vectors that stand for L x and H x, and for v x over its neuron's weight."""
        low, high = vectors @ self.low, vectors @ self.high
        return low, high, high.lerp(low, share[:, None])

    def _turned(
        self, vectors: Tensor, weight: Tensor, share: Tensor, coefficients: Tensor
    ) -> Tensor:
        """The vectors after a step of the power iteration."""
        v = self._spread(vectors, share)[2]
        v *= (v * v).sum(1, keepdim=True).add_(floor(v.dtype)).rsqrt_()
        falling = weight * share
        rising = weight - falling
        gradient = (v * rising[:, None]) @ self.high.mT + (v * falling[:, None]) @ self.low.mT
        linear = (rising @ self.high.mT - falling @ self.low.mT)[:, 1:]
        linear = F.pad(linear - 2 * coefficients * self.kinks.radius, (1, 0))
        gradient.addcmul_(vectors[..., :1], linear[:, None])
        gradient[..., 0] += (vectors @ linear[..., None])[..., 0]
        return self.kinks.turned(vectors, gradient)

    def _minimizer(
        self, point: Dual, coefficients: Tensor, a: Tensor, offset: Tensor
    ) -> tuple[Tensor, Tensor]:
        kinks, share, vectors = self.kinks, point["share"], point["vectors"]
        weight = self._weight(point, a)
        for _ in range(int(E("INNER", 1))):
            vectors.copy_(self._turned(vectors, weight, share, coefficients))
        x = (vectors[..., :1] * vectors).sum(1)
        low, high, v = self._spread(vectors, share)
        length = (v * v).sum(1).add_(floor(v.dtype)).sqrt_()
        mean_low, mean_high = x @ self.low, x @ self.high
        both = mean_low + mean_high
        hinge = torch.addcmul(mean_high + length, share, both, value=-1).mul_(0.5)
        self.hinge_turn = (v * low.sub_(high)).sum(1).div_(length).sub_(both).mul_(0.5)
        self.hollow = (a * self.bend < 0).to(a.dtype)
        self.offset = torch.addcmul(kinks.value, self.bend, hinge).addcmul_(
            self.pivot, kinks.point, value=-1
        )
        return x[:, 1:] * kinks.radius, offset.lerp_(self.offset, self.hollow * point["mix"])

    def _gradient(self, point: Dual, a: Tensor, z: Tensor) -> Dual:
        hollow, (slope, offset) = a * self.hollow, self.chord
        mix = torch.addcmul(self.offset - offset, self.pivot - slope, z).mul_(hollow)
        share = (z - self.kinks.point).add_(self.hinge_turn).mul_(hollow).mul_(self.bend)
        return super()._gradient(point, a, z) | {"mix": mix, "share": share}
