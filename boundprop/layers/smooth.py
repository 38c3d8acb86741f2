"""Curved activations, bounded from their shape alone.

Between two knots f is convex or concave, and so is g(z) = f(z) - slope z. Then g lies between its
chord and any one of its tangents, so on [a, b] it stays within the hull of four numbers: g and
the tangent, each at a and at b. That holds wherever the tangent touches. It is tight when the
tangent is level, so the search for that point affects tightness and never soundness.
"""

import math
from abc import abstractmethod
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from boundprop.layers.activation import Activation
from boundprop.layers.affine import Constant
from boundprop.rounding import floor, gamma


class Smooth(Activation):
    """Declare the function, its `derivative` and its `knots`.

    Attributes:
        knots: In increasing order, the points between which f is differentiable and either convex
            or concave. At a knot it may have a kink or a jump.
        increasing: Whether f never falls, which makes `interval` exact and quick.
        roundings, cancelling: The accuracy of the two methods. The value is within
            gamma(roundings) (|f| + |z f'| + cancelling), and the derivative within
            gamma(roundings) (|f'| + cancelling). The defaults allow 8 ulps, where torch's exp,
            tanh and erfc need 1 to 4, and let terms of size 1 cancel.
    """

    knots: tuple[float, ...] = ()
    increasing: bool = False
    roundings: int = 16
    cancelling: float = 1.0

    @abstractmethod
    def derivative(self, z: Tensor) -> Tensor: ...

    def stationary(self, slope: Tensor, piece: int) -> Tensor:
        """About where f' comes closest to `slope` on a piece, counted from the left.

        The default interpolates a table of f'. A closed form is quicker, and may be infinite.
        """
        slopes, points = self._tables[piece].like(slope)
        right = torch.searchsorted(slopes, slope.contiguous()).clamp(1, len(slopes) - 1)
        share = (slope - slopes[right - 1]) / (slopes[right] - slopes[right - 1])
        return torch.lerp(points[right - 1], points[right], share.nan_to_num(0.0).clamp(0, 1))

    def offsets(self, lower: Tensor, upper: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        lower, upper, slope = torch.broadcast_tensors(lower, upper, slope)
        relative = gamma(self.roundings + 16, lower.dtype)
        lows, highs = [], []
        for piece, (start, stop) in enumerate(self._pieces):
            # Stay just inside the piece. The term in |z f'| covers the slivers left out.
            inside = _beside(start, 1, lower.dtype), _beside(stop, -1, lower.dtype)
            a, b = lower.clamp(*inside), upper.clamp(*inside)
            z = torch.stack([a, self._level(slope, piece, a, b), b])
            value = self(z)
            gap = value - slope * z
            with torch.no_grad():
                steep = self.derivative(z)
                room = self._error(z, value, steep.abs() + slope.abs(), relative)
                doubt = relative * (steep[1].abs() + slope.abs() + self.cancelling)
                tangent = gap[1] + (steep[1] - slope) * (z - z[1])
                tangent_room = room[1] + doubt * (z - z[1]).abs()
                least = torch.minimum(gap - room, tangent - tangent_room).amin(0)
                most = torch.maximum(gap + room, tangent + tangent_room).amax(0)
            if gap.requires_grad:
                # The gradient is that of the extreme itself, not of the tangent that certifies it.
                low, high = gap.amin(0), gap.amax(0)
                least, most = least + (low - low.detach()), most + (high - high.detach())
            missed = upper < _beside(start, -1, lower.dtype)
            missed |= lower > _beside(stop, 1, lower.dtype)
            lows.append(least.masked_fill(missed, math.inf))
            highs.append(most.masked_fill(missed, -math.inf))
        return torch.stack(lows).amin(0), torch.stack(highs).amax(0)

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        if not self.increasing:
            return super().interval(lower, upper)
        z = torch.stack([lower, upper])
        value = self(z)
        with torch.no_grad():
            room = self._error(z, value, self.derivative(z), gamma(self.roundings + 2, z.dtype))
        return value[0] - room[0], value[1] + room[1]

    def chord(self, lower: Tensor, upper: Tensor) -> Tensor:
        """The slope through both points, in either order; f' where rounding would swamp it."""
        width = upper - lower
        close = width.abs() <= torch.finfo(width.dtype).eps ** (1 / 3) * lower.abs().clamp_min(1)
        secant = (self(upper) - self(lower)) / width.masked_fill(close, 1)
        return torch.where(close, self.derivative(lower + width / 2), secant)

    def slopes(self, lower: Tensor, upper: Tensor, alpha: Tensor | None) -> tuple[Tensor, Tensor]:
        """The slopes of the convex and the concave envelope of f.

        An envelope leaves each end along the most extreme chord from it, and follows f in between.
        `alpha` moves from the left end's slope to the right end's. The line of least area is the
        envelope's tangent at the middle.
        """
        ends = torch.stack([lower, upper])
        points = self._contacts(ends)
        chords = self.chord(ends, points)
        middle = lower / 2 + upper / 2

        def envelope(side: int) -> Tensor:
            first = (side * chords[:, 0]).min(0, keepdim=True).indices
            last = (side * chords[:, 1]).max(0, keepdim=True).indices
            left, right = chords[:, 0].gather(0, first)[0], chords[:, 1].gather(0, last)[0]
            if alpha is not None:
                return left + alpha * (right - left)
            slope = self.derivative(middle).clamp(left.minimum(right), left.maximum(right))
            slope = torch.where(middle >= points[:, 1].gather(0, last)[0], right, slope)
            return torch.where(middle <= points[:, 0].gather(0, first)[0], left, slope)

        return envelope(1), envelope(-1)

    def execution_error(self, lower: Tensor, upper: Tensor, dtype: torch.dtype) -> Tensor:
        # Libraries approximate erf and the logistic function to an absolute error, and may then
        # multiply by z. On a piece |f'| is largest at an end.
        knots = [_beside(knot, side, lower.dtype) for knot in self.knots for side in (-1, 1)]
        z = torch.stack([lower, upper, *(lower.clamp_min(knot).minimum(upper) for knot in knots)])
        steepest = self.derivative(z).abs().amax(0) + self.cancelling
        size = self._error(z, self(z), steepest, 1.0).amax(0)
        return gamma(2 * self.roundings, dtype) * size + floor(dtype)

    def _error(self, z: Tensor, value: Tensor, steepness: Tensor, relative: float) -> Tensor:
        size = relative * value.abs() + (relative * self.cancelling + floor(z.dtype))
        return torch.addcmul(size, relative * z.abs(), steepness)

    def _level(self, slope: Tensor, piece: int, a: Tensor, b: Tensor) -> Tensor:
        """About where f' comes closest to `slope` on [a, b], a part of one piece."""
        return self.stationary(slope.detach(), piece).maximum(a).minimum(b)

    def _contacts(self, ends: Tensor) -> Tensor:
        """K x 2 x shape: where the steepest or the shallowest chord from each end can stop.

        That is an end, a knot, or a point of tangency, which Dinkelbach's iteration finds.
        """
        lower, upper = ends
        cuts = [lower, *(lower.clamp_min(knot).minimum(upper) for knot in self.knots), upper]
        points = [cut.expand_as(ends) for cut in cuts]
        with torch.no_grad():
            for piece, (a, b) in enumerate(pairwise(cuts)):
                point = torch.stack([b, a])
                for _ in range(3):
                    point = self._level(self.chord(ends, point), piece, a, b)
                points.append(point)
        return torch.stack(points)

    @property
    def _pieces(self) -> list[tuple[float, float]]:
        return list(pairwise((-math.inf, *self.knots, math.inf)))

    @cached_property
    def _tables(self) -> list[Constant]:
        """For each piece, f' in increasing order over the points that give it, dense near 0."""
        tables = []
        for start, stop in self._pieces:
            first = math.asinh(start) if start > -math.inf else min(math.asinh(stop), 0) - 6
            last = math.asinh(stop) if stop < math.inf else max(math.asinh(start), 0) + 6
            grid = torch.linspace(first, last, 4098, dtype=torch.float64, device="cpu")
            points = grid[1:-1].sinh()
            table = torch.stack([self.derivative(points), points]).detach()
            tables.append(Constant(table if table[0, 0] <= table[0, -1] else table.flip(1)))
        return tables


def _beside(knot: float, side: int, dtype: torch.dtype) -> float:
    """A point that stays on one side of `knot` when either is rounded to `dtype`."""
    info = torch.finfo(dtype)
    if abs(knot) > info.max / 2:
        return math.copysign(math.inf, knot)
    return knot + side * (2 * info.eps * abs(knot) + floor(dtype))
