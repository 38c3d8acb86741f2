"""Balls |t / a| <= 1 around the origin, with a radius a for each axis.

The least inner product with a row g is minus the dual norm of a g. An axis of radius 0 stays at 0.
A ball may be cut by a box that holds the origin; `minima` is then still that of the whole ball.
"""

from abc import abstractmethod
from typing import Self

import torch
from torch import Tensor

from boundprop.regions.region import Hyperbox, Region
from boundprop.rounding import gamma

NEWTON_STEPS = 60


class Ball(Region):
    """`radii` is N x P. Where the true ones are not float64 numbers, `inner` rounds them down."""

    order: int

    def __init__(
        self, radii: Tensor, inner: Tensor | None = None, cut: Hyperbox | None = None
    ) -> None:
        self.radii, self.inner, self.cut = radii, radii if inner is None else inner, cut
        self.lower = -radii if cut is None else torch.maximum(-radii, cut.lower)
        self.upper = radii if cut is None else torch.minimum(radii, cut.upper)
        self.width, self.inscribed = self.size, cut is None

    @abstractmethod
    def _nearest(self, points: Tensor, radii: Tensor) -> Tensor:
        """The projection, up to rounding. No radius is above 1, and points are 0 where it is 0."""

    @abstractmethod
    def _direction(self, generator: torch.Generator) -> Tensor:
        """N x P draws whose density depends only on their norm."""

    def support(self, index: Tensor | slice) -> Self:
        return type(self)(self.radii[index])  # the cut is in a cell's own box

    def project(self, points: Tensor) -> Tensor:
        """An axis that the cut stops stays stopped, and leaves more of the norm to the others."""
        nearest, stopped = (
            self._onto(points, self.inner),
            torch.zeros_like(points, dtype=torch.bool),
        )
        while self.cut is not None:
            held = self.cut.project(nearest)
            beyond = (held - nearest).abs() > 0
            if not beyond.any():
                break
            stopped |= beyond
            spent = self._norm(ratio(held * stopped, self.inner)) ** self.order
            rest = self.inner * ~stopped * (1 - spent).clamp_min(0) ** (1 / self.order)
            nearest = torch.where(stopped, held, self._onto(points, rest))
        excess = self._norm(ratio(nearest, self.inner)) * (1 + self._roundoff)
        return nearest / excess.clamp_min(1)

    def sample(self, generator: torch.Generator) -> Tensor:
        direction = self._direction(generator).to(self.inner)
        share = torch.rand(len(direction), 1, generator=generator, device="cpu").to(direction)
        length = share ** (1 / self.size)
        return self.project(self.inner * ratio(direction, self._norm(direction)) * length)

    def misses(self, lower: Tensor, upper: Tensor) -> Tensor:
        nearest = torch.maximum(lower, -upper).clamp_min(0)
        beyond = self._norm(ratio(nearest, self.radii))[:, 0] > 1 + self._roundoff
        return super().misses(lower, upper) | beyond

    def _onto(self, points: Tensor, radii: Tensor) -> Tensor:
        unit = radii.amax(1, keepdim=True)
        return self._nearest(ratio(points, unit) * (radii > 0), ratio(radii, unit)) * unit

    def _room(self, gradient: Tensor) -> Tensor:
        """How far from the origin each axis can go, in the gradient's direction."""
        return torch.where(gradient > 0, self.upper, -self.lower)

    @property
    def _roundoff(self) -> float:
        return gamma(self.size + 8, torch.float64)

    def _norm(self, points: Tensor) -> Tensor:
        return torch.linalg.vector_norm(points, self.order, 1, keepdim=True)


class L2Ball(Ball):
    order = 2

    def minima(self, rows: Tensor) -> Tensor:
        scaled = rows * self.radii[:, None].to(rows)
        underflow = self.size * torch.finfo(rows.dtype).tiny
        return -(scaled.square().sum(-1, keepdim=True) + underflow).sqrt()

    def ascent(self, gradient: Tensor) -> Tensor:
        scaled = gradient * self.radii * (self._room(gradient) > 0)
        return self.radii * ratio(scaled, self._norm(scaled))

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
        return -(rows.abs() * self.radii[:, None].to(rows)).amax(-1, keepdim=True)

    def ascent(self, gradient: Tensor) -> Tensor:
        """The best corner: the steepest axes in turn go as far as they can."""
        order = (gradient.abs() * self.radii).argsort(1, descending=True)
        wanted = ratio(self._room(gradient), self.radii).gather(1, order)
        shares = torch.minimum(wanted, (1 - wanted.cumsum(1) + wanted).clamp_min(0))
        return shares.scatter(1, order, shares) * self.radii * gradient.sign()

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
