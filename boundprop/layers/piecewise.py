"""Piecewise-linear activations: f(z) - slope z has its extremes at the ends and the kinks."""

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from boundprop.layers.activation import Activation, Band, Line
from boundprop.layers.affine import Constant
from boundprop.rounding import floor, gamma


class PiecewiseLinear(Activation):
    """Declare the function, its `breakpoints` and its `steepness`, the largest |slope|."""

    piecewise_linear = True
    steepness: float = 1.0

    def offsets(self, lower: Tensor, upper: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        kinks = [lower.clamp_min(point).minimum(upper) for point in self.breakpoints]
        gaps = [torch.addcmul(self(z), slope, z, value=-1) for z in (lower, *kinks, upper)]
        least, most = reduce(torch.minimum, gaps), reduce(torch.maximum, gaps)
        relative = gamma(8, lower.dtype)
        room = relative * torch.maximum(-lower, upper) * (slope.abs() + self.steepness)
        room = room + relative * torch.maximum(-least, most) + floor(lower.dtype)
        return least - room, most + room

    def slopes(self, lower: Tensor, upper: Tensor, alpha: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each line turns about a kink, from the chord on its left to the chord on its right.

        The lower line takes the kink that lies furthest below the whole chord, and the upper line
        the one furthest above it. A line that has no such kink is the chord.
        """
        middle = (lower + upper) / 2
        slopes = dict.fromkeys((1, -1), self.chord(lower, upper))
        depths = dict.fromkeys((1, -1), torch.zeros_like(middle))
        for point in self.breakpoints:
            kink = lower.clamp_min(point).minimum(upper)
            left, right = self.chord(lower, kink), self.chord(kink, upper)
            share = (middle > kink).to(left.dtype) if alpha is None else alpha
            depth = (right - left) * (kink - lower) * (upper - kink)
            for side in slopes:
                deeper = side * depth > depths[side]
                slopes[side] = torch.where(deeper, torch.lerp(left, right, share), slopes[side])
                depths[side] = torch.maximum(depths[side], side * depth)
        return slopes[1], slopes[-1]

    def execution_error(self, lower: Tensor, upper: Tensor, dtype: torch.dtype) -> Tensor:
        size = self.steepness * torch.maximum(-lower, upper) + self(lower).abs()
        return gamma(8, dtype) * size + floor(dtype)


class LeakyReLU(PiecewiseLinear):
    """z above 0, and `slope` z below. Any sign will do, so -1 gives |z|.

    A tensor of slopes, broadcastable to the stored shape, gives PReLU.
    """

    breakpoints = (0.0,)

    def __init__(self, slope: float | Tensor = 0.01) -> None:
        if not isinstance(slope, Tensor):
            slope = torch.tensor(slope, dtype=torch.float64, device="cpu")
        self.slope = Constant(slope)
        self.steepness = max(1.0, float(slope.detach().abs().max()))

    def __call__(self, z: Tensor) -> Tensor:
        return torch.where(z > 0, z, z * self.slope.like(z))

    def restricted(self, shape: tuple[int, ...], index: Tensor) -> Activation:
        return LeakyReLU(self.slope.value.to(index.device).expand(1, *shape).flatten()[index])

    def chord(self, lower: Tensor, upper: Tensor) -> Tensor:
        share = _ratio(upper.relu(), upper.relu() - lower.clamp_max(0))
        return share + (1 - share) * self.slope.like(lower)


@dataclass(unsafe_hash=True)
class Clamp(PiecewiseLinear):
    """min(max(z, low), high), as one three-piece function. Either limit may be infinite.

    It runs on every image, so the relaxations are closed forms. Let a and b be its values at the
    two ends. A line through (a, a) is below it, and one through (b, b) above it, for any slope
    from 0 up to that of the chord to the far end. Rounding that slope costs a few ulps of b - a.
    """

    low: float = -math.inf
    high: float = math.inf

    fusable = True

    def __post_init__(self) -> None:
        # Crossed limits give the constant `high`, as in torch.
        self.low = min(self.low, self.high)
        self.breakpoints = tuple(point for point in (self.low, self.high) if math.isfinite(point))
        limits = torch.tensor([self.low, self.high], dtype=torch.float64, device="cpu")
        self._narrow = limits.float().tolist()

    def __call__(self, z: Tensor) -> Tensor:
        return z.clamp(*self._limits(z))

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        a, b = self(lower), self(upper)
        return -self._padded(-a, a), self._padded(b, b)

    def band(self, lower: Tensor, upper: Tensor) -> Band:
        a, b = self(lower), self(upper)
        rise, relative = b - a, gamma(12, a.dtype)
        slope = _ratio(rise, upper - lower)
        rest = 0.5 - 0.5 * slope
        offset = (a + b) * rest
        half = rise * (rest + relative) + relative * offset.abs() + floor(a.dtype)
        return Band(slope, offset, self._padded(half, a, b))

    def relax(self, lower: Tensor, upper: Tensor, alpha: Tensor | None = None) -> tuple[Line, Line]:
        a, b = self(lower), self(upper)
        rise, relative = b - a, gamma(6, a.dtype)
        if alpha is None:
            twice = lower + upper
            shares = (twice > 2 * a).to(a.dtype), (twice < 2 * b).to(a.dtype)
        else:
            shares = alpha, 1 - alpha
        below = _ratio(rise * torch.where(lower < a, shares[0], 1.0), upper - a)
        above = _ratio(rise * torch.where(upper > b, shares[1], 1.0), b - lower)
        least, most = a * (1 - below), b * (1 - above)
        room = self._padded(rise * relative + floor(a.dtype), a, b)
        return (
            Line(below, least - (room + relative * least.abs())),
            Line(above, most + (room + relative * most.abs())),
        )

    def _limits(self, z: Tensor) -> list[float]:
        return [self.low, self.high] if z.dtype == torch.float64 else self._narrow

    def _padded(self, bound: Tensor, *values: Tensor) -> Tensor:
        """`bound`, raised by what rounding the limits may have changed in `values`."""
        if self._limits(bound) == [self.low, self.high]:
            return bound
        size = reduce(torch.maximum, (value.abs() for value in values))
        return bound + (gamma(3, bound.dtype) * size + floor(bound.dtype))


@dataclass(frozen=True)
class ReLU(PiecewiseLinear):
    """max(z, 0). Most of a bound's elementwise work is here, so its lines are closed forms."""

    breakpoints = (0.0,)
    fusable = True

    def __call__(self, z: Tensor) -> Tensor:
        return z.relu()

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return lower.relu(), upper.relu()

    def band(self, lower: Tensor, upper: Tensor) -> Band:
        slope, offset = self._chord(lower, upper, 0.5)
        return Band(slope, offset, offset * (1 + gamma(6, offset.dtype)) + floor(offset.dtype))

    def relax(self, lower: Tensor, upper: Tensor, alpha: Tensor | None = None) -> tuple[Line, Line]:
        above, gap = self._chord(lower, upper, 1.0)
        below = above.detach().round()
        if alpha is not None:
            below = torch.where(self.unstable(lower, upper), alpha, below)
        return Line(below, gap.new_zeros(())), Line(above, gap)

    def _chord(self, lower: Tensor, upper: Tensor, share: float) -> tuple[Tensor, Tensor]:
        """The slope of the upper line, and a share of its offset.

        The offset clears both ends, so it holds even if the slope has underflowed or the width has
        overflowed. A stable neuron gets a slope of exactly 0 or 1, and no offset.
        """
        above, below = upper.relu(), lower.clamp_max(0)
        slope = above / (above - below).clamp_min(torch.finfo(lower.dtype).tiny)
        depth = torch.minimum(slope * below, (slope - 1) * above)
        return slope, depth * (-share * (1 + gamma(4, lower.dtype)))


def _ratio(rise: Tensor, run: Tensor) -> Tensor:
    """rise / run, or less where either `run` or the result is too small to be accurate."""
    tiny = torch.finfo(run.dtype).tiny
    ratio = rise / run.clamp_min(tiny)
    return torch.where(ratio <= tiny, 0.0, ratio)
