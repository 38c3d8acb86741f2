"""Piecewise-linear activations: f(z) - slope z has its extremes at the ends and the kinks."""

import math
from functools import reduce

import torch
from torch import Tensor

from boundprop.layers.activation import Activation, Band, Line
from boundprop.rounding import floor, gamma


class PiecewiseLinear(Activation):
    """Declare the function, its `breakpoints` and its `steepness`, the largest |slope|."""

    piecewise_linear = True
    steepness: float = 1.0

    def offsets(self, lower: Tensor, upper: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        kinks = [lower.clamp_min(point).minimum(upper) for point in self.breakpoints]
        gaps = [torch.addcmul(self(z), slope, z, value=-1) for z in (lower, *kinks, upper)]
        least, most = reduce(torch.minimum, gaps), reduce(torch.maximum, gaps)
        size = torch.maximum(-lower, upper) * (slope.abs() + self.steepness)
        room = gamma(6, lower.dtype) * (size + torch.maximum(-least, most)) + floor(lower.dtype)
        return least - room, most + room

    def slopes(self, lower: Tensor, upper: Tensor, alpha: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each line turns about a kink, from the chord on its left to the chord on its right.

        The lower line takes the first breakpoint and the upper line the last, which suits a
        function that is convex, concave, or convex and then concave.
        """
        whole, middle = self.chord(lower, upper), (lower + upper) / 2

        def turning(point: float, side: int) -> Tensor:
            kink = lower.clamp_min(point).minimum(upper)
            left, right = self.chord(lower, kink), self.chord(kink, upper)
            pivots = (lower < kink) & (kink < upper) & (side * (right - left) > 0)
            share = (middle > kink).to(whole.dtype) if alpha is None else alpha
            return torch.where(pivots, torch.lerp(left, right, share), whole)

        return turning(self.breakpoints[0], 1), turning(self.breakpoints[-1], -1)

    def execution_error(self, lower: Tensor, upper: Tensor, dtype: torch.dtype) -> Tensor:
        size = self.steepness * torch.maximum(-lower, upper) + self(lower).abs()
        return gamma(8, dtype) * size + floor(dtype)


class Clamp(PiecewiseLinear):
    """min(max(z, low), high), as one three-piece function. Either limit may be infinite."""

    def __init__(self, low: float = -math.inf, high: float = math.inf) -> None:
        self.low, self.high = low, high
        self.breakpoints = tuple(point for point in (low, high) if math.isfinite(point))

    def __call__(self, z: Tensor) -> Tensor:
        return z.clamp(self.low, self.high)

    def band(self, lower: Tensor, upper: Tensor) -> Band:
        # Strictly between its limits the function is the identity, with no rounding to charge.
        slope, offset, half = super().band(lower, upper)
        bent = ~((lower > self.low) & (upper < self.high))
        return Band(torch.where(bent, slope, 1.0), offset * bent, half * bent + floor(half.dtype))


class ReLU(PiecewiseLinear):
    """max(z, 0). Most of a bound's elementwise work is here, so the relaxations are closed forms."""

    breakpoints = (0.0,)

    def __call__(self, z: Tensor) -> Tensor:
        return z.relu()

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return lower.relu(), upper.relu()

    def band(self, lower: Tensor, upper: Tensor) -> Band:
        slope, gap = self._chord(lower, upper)
        offset = gap * 0.5
        return Band(slope, offset, offset * (1 + gamma(6, gap.dtype)) + floor(gap.dtype))

    def relax(self, lower: Tensor, upper: Tensor, alpha: Tensor | None = None) -> tuple[Line, Line]:
        slope, gap = self._chord(lower, upper)
        if alpha is None:
            below = slope.detach().round()
        else:
            below = torch.where(self.unstable(lower, upper), alpha, slope.detach().round())
        return Line(below, gap.new_zeros(())), Line(slope, gap)

    def _chord(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """The upper line. Its slope is rounded up, so that the gap at `lower` is the larger one.

        A stable neuron gets a slope of exactly 0 or 1, and no gap.
        """
        margin = 1 + gamma(4, lower.dtype)
        above, below = upper.relu(), lower.clamp_max(0)
        width = (above - below).clamp_min(torch.finfo(lower.dtype).tiny)
        slope = (above * margin / width).clamp_max(1)
        return slope, slope * below * -margin
