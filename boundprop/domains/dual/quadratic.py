"""The largest value of a convex quadratic over a product of unit balls: Shor's relaxation.

Its primal lets each entry of x be a vector, with unit length in each ball, and is solved by a power
iteration. Its dual is a diagonal matrix that dominates the quadratic. The vectors suggest that
matrix, and arithmetic of our own makes the bound sound. Here x has a leading entry, which is 1.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from boundprop.rounding import floor, gamma

# The length of the vectors, and how much of its old direction each keeps in an iteration.
RANK, _INERTIA = 6, 0.3


@dataclass(frozen=True, eq=False)
class Balls:
    """`number` says to which ball each of the 1 + d entries belongs. There are `count` balls."""

    number: Tensor
    count: int

    def summed(self, terms: Tensor) -> Tensor:
        """For each entry, the sum over its ball: ... x (1 + d)."""
        if self.count == len(self.number):
            return terms
        sums = terms.new_zeros(*terms.shape[:-1], self.count).index_add_(-1, self.number, terms)
        return sums.index_select(-1, self.number)

    def normalized(self, vectors: Tensor) -> Tensor:
        """B x rank x (1 + d) vectors, scaled to unit length in each ball."""
        lengths = self.summed((vectors * vectors).sum(1, keepdim=True))
        return vectors * lengths.clamp_min_(torch.finfo(vectors.dtype).tiny).rsqrt_()

    def turned(self, vectors: Tensor, gradient: Tensor) -> Tensor:
        """One step of the power iteration."""
        return self.normalized(self.normalized(gradient).add_(vectors, alpha=_INERTIA))

    def maximize(self, u: Tensor, linear: Tensor, vectors: Tensor) -> Tensor:
        """B sound upper bounds on |u x|^2 + linear x. In float64, u is B x J x (1 + d)."""
        seen = vectors @ u.mT
        primal = (seen * seen).sum((1, 2)) + ((vectors[..., :1] * vectors).sum(1) * linear).sum(1)
        with torch.no_grad():
            gradient = torch.addcmul(seen @ u, vectors[..., :1], linear[:, None], value=0.5)
            diagonal = self.summed((gradient * gradient).sum(1)).sqrt()
            diagonal = diagonal + 1e-4 * diagonal.mean(1, keepdim=True) + floor(torch.float32)
            most = self._dominated(u, linear, diagonal.sqrt())
        return most + (primal - primal.detach()) if primal.requires_grad else most

    def _dominated(self, u: Tensor, linear: Tensor, root: Tensor) -> Tensor:
        """Expand about a point m. The second-order term is at most scale |root (x - m)|^2.

        What results has the same curvature within each ball, so its maximum is a closed form.
        """
        pull = 2 * (u[..., :1].mT @ u)[:, 0] + linear
        members = self.summed(torch.ones_like(root))[:, 1:]
        trace = (root[:, 1:] ** 2 / members).sum(1)
        scale, point = _best_scale(u[..., 1:] / root[:, None, 1:], (pull / root)[:, 1:], trace)
        point = torch.cat([torch.ones_like(root[:, :1]), point / root[:, 1:]], 1)

        value = u @ point[..., None]
        slope, curvature = 2 * (value.mT @ u)[:, 0], scale[:, None] * root**2
        rest = slope + linear - 2 * curvature * point
        terms = (curvature * point - slope) * point
        terms = terms[:, 1:] + (curvature + self.summed(rest * rest).sqrt())[:, 1:] / members
        most = (value * value).sum((1, 2)) + linear[:, 0] + terms.sum(1)

        reach = 1 + point.abs()
        size = (u.abs() @ reach[..., None]).square().sum((1, 2)) + linear.abs().sum(1)
        size = size + (curvature * reach**2)[:, 1:].sum(1)
        return most + 8 * gamma(sum(u.shape[1:]) + 16, torch.float64) * size + floor(torch.float32)


def _best_scale(s: Tensor, pull: Tensor, trace: Tensor) -> tuple[Tensor, Tensor]:
    """A scale that is surely at least |s|^2, and the maximiser of |s y|^2 + pull y - scale |y|^2.

    The scale is chosen to make that maximum, plus scale times `trace`, least.
    """
    wide = s.shape[1] < s.shape[2]
    gram = s @ s.mT if wide else s.mT @ s
    values, basis = torch.linalg.eigh(gram.nan_to_num(0.0, 0.0, 0.0))
    values = values.relu()
    axes = basis.mT @ s if wide else basis.mT * values.sqrt()[..., None]
    along = (axes @ pull[..., None])[..., 0]

    top, above = values[:, -1:], torch.logspace(-5, 0, 24, dtype=s.dtype, device=s.device)
    scales = torch.cat([top + above, top.clamp_min(1) * (1 + above)], 1)
    resonance = (along[:, None] ** 2 / (scales[..., None] - values[:, None])).sum(2)
    maxima = ((pull * pull).sum(1, keepdim=True) + resonance) / (4 * scales)
    scale = scales.gather(1, (scales * trace[:, None] + maxima).argmin(1, keepdim=True))
    point = (pull + ((along / (scale - values))[:, None] @ axes)[:, 0]) / (2 * scale)

    # The eigenvectors are only a hint: scale - gram is a square, but for a charged residual.
    factor = basis * (scale - values).relu().sqrt()[:, None]
    residual = (scale.expand_as(values).diag_embed() - gram - factor @ factor.mT).abs().sum((1, 2))
    size = (s * s).sum((1, 2)) + (factor * factor).sum((1, 2)) + scale[:, 0] + residual
    return scale[:, 0] + 2 * residual + 4 * gamma(sum(s.shape[1:]) + 8, torch.float64) * size, point
