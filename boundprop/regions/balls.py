"""Balls |t / a| <= 1 around the origin, with a radius a for each axis.

The least inner product with a row g is minus the dual norm of a g. An axis of radius 0 stays at 0.
"""

from abc import abstractmethod

import torch
from torch import Tensor

from boundprop.regions.region import Region
from boundprop.rounding import gamma

NEWTON_STEPS = 60


class Ball(Region):
    """`radii` is N x P. Where the true ones are not float64 numbers, `inner` rounds them down."""

    order: int

    def __init__(self, radii: Tensor, inner: Tensor | None = None) -> None:
        self.lower, self.upper = -radii, radii
        self.inner = radii if inner is None else inner
        self.width = self.size

    @abstractmethod
    def _nearest(self, points: Tensor, radii: Tensor) -> Tensor:
        """The projection, up to rounding. No radius is above 1, and points are 0 where it is 0."""

    @abstractmethod
    def _direction(self, generator: torch.Generator) -> Tensor:
        """N x P draws whose density depends only on their norm."""

    def project(self, points: Tensor) -> Tensor:
        unit = self.inner.amax(1, keepdim=True)
        points = ratio(points, unit) * (self.inner > 0)
        nearest = self._nearest(points, ratio(self.inner, unit)) * unit
        excess = self._norm(ratio(nearest, self.inner)) * (1 + self._roundoff)
        return nearest / excess.clamp_min(1)

    def sample(self, generator: torch.Generator) -> Tensor:
        direction = self._direction(generator).to(self.inner)
        share = torch.rand(len(direction), 1, generator=generator, device="cpu").to(direction)
        length = share ** (1 / self.size)
        return self.project(self.inner * ratio(direction, self._norm(direction)) * length)

    def misses(self, lower: Tensor, upper: Tensor) -> Tensor:
        nearest = torch.maximum(lower, -upper).clamp_min(0)
        beyond = self._norm(ratio(nearest, self.upper))[:, 0] > 1 + self._roundoff
        return super().misses(lower, upper) | beyond

    @property
    def _roundoff(self) -> float:
        return gamma(self.size + 8, torch.float64)

    def _norm(self, points: Tensor) -> Tensor:
        return torch.linalg.vector_norm(points, self.order, 1, keepdim=True)


class L2Ball(Ball):
    order = 2

    def minima(self, rows: Tensor) -> Tensor:
        scaled = rows * self.upper[:, None].to(rows)
        underflow = self.size * torch.finfo(rows.dtype).tiny
        return -(scaled.square().sum(-1, keepdim=True) + underflow).sqrt()

    def ascent(self, gradient: Tensor) -> Tensor:
        scaled = gradient * self.upper
        return self.upper * ratio(scaled, self._norm(scaled))

    def _nearest(self, points: Tensor, radii: Tensor) -> Tensor:
        """It is p a^2 / (a^2 + m), for the multiplier m >= 0 that puts it on the surface.

        The reciprocal of its norm is concave in m, and linear for a round ball, so Newton's method
        climbs to the root.
        """
        squares, multiplier = radii.square(), torch.zeros_like(points[:, :1])
        for _ in range(NEWTON_STEPS):
            relative = ratio(points * radii, squares + multiplier)
            norm = self._norm(relative)
            if not (norm > 1 + self._roundoff).any():
                break
            slope = ratio(relative.square(), squares + multiplier).sum(1, keepdim=True)
            multiplier = multiplier + ratio((norm - 1).clamp_min(0) * norm.square(), slope)
        return relative * radii

    def _direction(self, generator: torch.Generator) -> Tensor:
        return torch.randn(self.lower.shape, generator=generator, device="cpu")


class L1Ball(Ball):
    order = 1

    def minima(self, rows: Tensor) -> Tensor:
        return -(rows.abs() * self.upper[:, None].to(rows)).amax(-1, keepdim=True)

    def ascent(self, gradient: Tensor) -> Tensor:
        best = (gradient.abs() * self.upper).argmax(1, keepdim=True)
        corner = (gradient.sign() * self.upper).gather(1, best)
        return corner.new_zeros(gradient.shape).scatter(1, best, corner)

    def _nearest(self, points: Tensor, radii: Tensor) -> Tensor:
        """It shrinks each |p| by m / a. Axes drop to 0 in the order of |p| a."""
        size, weight = points.abs(), ratio(torch.ones_like(radii), radii)
        order = (size * radii).argsort(1, descending=True)
        norm, slope = (terms.gather(1, order).cumsum(1) for terms in (size * weight, weight**2))
        multiplier = ratio(norm - 1, slope).amax(1, keepdim=True).clamp_min(0)
        return points.sign() * (size - multiplier * weight).clamp_min(0)

    def _direction(self, generator: torch.Generator) -> Tensor:
        pair = torch.empty(2, *self.lower.shape, device="cpu").exponential_(generator=generator)
        return pair[0] - pair[1]


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """The quotient, or 0 where the denominator is 0."""
    return torch.where(denominator == 0, 0.0, numerator / denominator)
