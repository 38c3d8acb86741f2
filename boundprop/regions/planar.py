"""Products of sets in the complex plane: discs and sectors.

The parameters are some real numbers in a box, then M real parts, then the M imaginary parts.
"""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from boundprop.regions.balls import ratio
from boundprop.regions.region import Hyperbox, Region
from boundprop.rounding import floor, gamma

Pair = tuple[Tensor, Tensor]

ROUNDOFF = gamma(16, torch.float64)


class Planar(Region):
    """A box of `reals`, and M plane sets whose coordinates `real` and `imaginary` bound."""

    width = 2

    def __init__(self, reals: Hyperbox, real: Pair, imaginary: Pair) -> None:
        self.reals = reals
        self.lower = torch.cat([reals.lower, real[0], imaginary[0]], 1)
        self.upper = torch.cat([reals.upper, real[1], imaginary[1]], 1)
        self.sizes = (reals.size, real[0].shape[1], real[0].shape[1])

    @abstractmethod
    def _minima(self, x: Tensor, y: Tensor) -> Tensor:
        """The least inner product of each set with (x, y), both N x K x M."""

    @abstractmethod
    def _project(self, x: Tensor, y: Tensor) -> Pair: ...

    @abstractmethod
    def _spread(self, along: Tensor, around: Tensor) -> Pair:
        """Points that are uniform in the sets, when the arguments are uniform in [0, 1]."""

    @abstractmethod
    def _misses(self, x: Pair, y: Pair) -> Tensor:
        """Where a rectangle, given by the ends of x and of y, surely misses its set."""

    def grouped(self, terms: Tensor) -> Tensor:
        reals, x, y = terms.split(self.sizes, -1)
        return torch.cat([reals, x + y], -1)

    def groups(self) -> Tensor:
        first = torch.arange(self.sizes[0] + self.sizes[1], device=self.lower.device)
        return torch.cat([first, first[self.sizes[0] :]])

    def minima(self, rows: Tensor) -> Tensor:
        reals, x, y = rows.split(self.sizes, -1)
        return torch.cat([self.reals.minima(reals), self._minima(x, y)], -1)

    def project(self, points: Tensor) -> Tensor:
        reals, x, y = points.split(self.sizes, 1)
        return torch.cat([self.reals.project(reals), *self._project(x, y)], 1)

    def sample(self, generator: torch.Generator) -> Tensor:
        shares = torch.rand(2, len(self.lower), self.sizes[1], generator=generator, device="cpu")
        points = self._spread(*shares.to(self.lower))
        return torch.cat([self.reals.sample(generator), *self._project(*points)], 1)

    def ascent(self, gradient: Tensor) -> Tensor:
        reals, x, y = gradient.split(self.sizes, 1)
        _, across, up = (self.upper - self.lower).split(self.sizes, 1)
        scale = ratio(torch.maximum(across, up) / 2, torch.hypot(x, y))
        return torch.cat([self.reals.ascent(reals), x * scale, y * scale], 1)

    def misses(self, lower: Tensor, upper: Tensor) -> Tensor:
        _, x, y = zip(lower.split(self.sizes, 1), upper.split(self.sizes, 1), strict=True)
        return super().misses(lower, upper) | self._misses(x, y).any(1)


class Discs(Planar):
    """|c| <= radius, N x M. Where the true radii are not float64 numbers, `inner` rounds down."""

    inscribed = True

    def __init__(self, reals: Hyperbox, radius: Tensor, inner: Tensor | None = None) -> None:
        super().__init__(reals, (-radius, radius), (-radius, radius))
        self.radius = radius
        self.inner = (radius if inner is None else inner) * (1 - ROUNDOFF)

    def _minima(self, x: Tensor, y: Tensor) -> Tensor:
        return _length(x, y) * -self.radius[:, None].to(x)

    def _project(self, x: Tensor, y: Tensor) -> Pair:
        scale = ratio(self.inner, torch.hypot(x, y)).clamp_max(1)
        return x * scale, y * scale

    def _spread(self, along: Tensor, around: Tensor) -> Pair:
        return _cartesian(self.radius * along.sqrt(), math.tau * around)

    def _misses(self, x: Pair, y: Pair) -> Tensor:
        return _nearest(x, y) > self.radius * (1 + ROUNDOFF)


class Sectors(Planar):
    """c = a exp(i phi), with a and phi (in radians) each between two N x M ends.

    A phase range may cross pi, and is the whole circle from a length of 2 pi on. Where a range is a
    single value the sector holds few or no float64 points, and members are right to a rounding.
    """

    def __init__(self, reals: Hyperbox, amplitude: Pair, phase: Pair) -> None:
        super().__init__(reals, *rectangles(amplitude, phase))
        self.least, self.most = amplitude
        self.middle, half, slack = _arc(phase)
        self.half = (half + slack).clamp_max(math.pi)
        self.inner_half = (half - slack).clamp(0, math.pi)

    def _minima(self, x: Tensor, y: Tensor) -> Tensor:
        """The best direction is opposite to (x, y) if the arc holds that, or else an end."""
        angles = self.middle.cos(), self.middle.sin(), self.half.cos(), self.half.sin()
        cos, sin, cos_half, sin_half, least, most = (
            value[:, None].to(x) for value in (*angles, self.least, self.most)
        )
        along, across, length = x * cos + y * sin, (y * cos - x * sin).abs(), _length(x, y)
        at_end = along * cos_half - across * sin_half
        unit = torch.where(-along >= length * cos_half, -length, at_end)
        unit = unit - gamma(32, x.dtype) * length
        return torch.minimum(unit * least, unit * most)

    def _project(self, x: Tensor, y: Tensor) -> Pair:
        cos, sin = self.middle.cos(), self.middle.sin()
        turn = torch.atan2(y * cos - x * sin, x * cos + y * sin)
        allowed = turn.clamp(-self.inner_half, self.inner_half)
        amplitude = torch.hypot(x, y) * (turn - allowed).cos()
        ends = _shrunk((self.least, self.most), (self.least * ROUNDOFF, self.most * ROUNDOFF))
        return _cartesian(amplitude.clamp(*ends), self.middle + allowed)

    def _spread(self, along: Tensor, around: Tensor) -> Pair:
        amplitude = torch.lerp(self.least.square(), self.most.square(), along).sqrt()
        return _cartesian(amplitude, self.middle + self.half * (2 * around - 1))

    def _misses(self, x: Pair, y: Pair) -> Tensor:
        """Up to a half turn a wedge is the meet of two half-planes, and beyond that their union."""
        farthest = torch.hypot(torch.maximum(-x[0], x[1]), torch.maximum(-y[0], y[1]))
        room = farthest * ROUNDOFF + floor(torch.float64)

        def beyond(side: int) -> Tensor:
            edge = self.middle + side * self.half
            a, b = -side * edge.sin(), side * edge.cos()
            return torch.minimum(a * x[0], a * x[1]) + torch.minimum(b * y[0], b * y[1]) > room

        left, right = beyond(1), beyond(-1)
        wedge = torch.where(self.half < math.pi / 2, left | right, left & right)
        ring = (_nearest(x, y) > self.most + room) | (farthest + room < self.least)
        return ring | (wedge & (self.half < math.pi))


def rectangles(amplitude: Pair, phase: Pair) -> tuple[Pair, Pair]:
    """The ends of the real and of the imaginary part over sectors, rounded outward."""
    real = real_parts(amplitude, phase)
    imaginary = real_parts(amplitude, (phase[0] - math.pi / 2, phase[1] - math.pi / 2))
    return (real.lower, real.upper), (imaginary.lower, imaginary.upper)


def real_parts(amplitude: Pair, phase: Pair) -> Hyperbox:
    """The interval of a cos(phi) over each sector."""
    least, most = amplitude
    low, high = cosines(phase)
    lower, upper = torch.minimum(low * least, low * most), torch.maximum(high * least, high * most)
    room = _arc(phase)[2] * most
    inner = _shrunk((lower, upper), (room, room))
    return Hyperbox((lower - room).clamp_min(-most), (upper + room).clamp_max(most), inner)


def cosines(phase: Pair) -> Pair:
    """The least and the greatest cosine over each range, up to rounding."""
    middle, half, _ = _arc(phase)
    distance = torch.atan2(middle.sin(), middle.cos()).abs()
    return (distance + half).clamp_max(math.pi).cos(), (distance - half).clamp_min(0).cos()


def _arc(phase: Pair) -> tuple[Tensor, Tensor, Tensor]:
    """A range's middle, half its length, and room for the rounding of angles made from them."""
    start, end = phase
    return (start + end) / 2, (end - start) / 2, ROUNDOFF * (start.abs() + end.abs() + math.pi)


def _shrunk(ends: Pair, room: Pair) -> Pair:
    """An interval with its ends moved inward, but not past its middle."""
    middle = (ends[0] + ends[1]) / 2
    return torch.minimum(ends[0] + room[0], middle), torch.maximum(ends[1] - room[1], middle)


def _cartesian(amplitude: Tensor, phase: Tensor) -> Pair:
    return amplitude * phase.cos(), amplitude * phase.sin()


def _nearest(x: Pair, y: Pair) -> Tensor:
    """The distance from the origin to a rectangle."""
    return torch.hypot(*(torch.maximum(low, -high).clamp_min(0) for low, high in (x, y)))


def _length(x: Tensor, y: Tensor) -> Tensor:
    """|(x, y)|, raised by what the squares can lose to underflow. Its gradient is finite at 0."""
    return torch.addcmul(x.square() + 2 * torch.finfo(x.dtype).tiny, y, y).sqrt()
