"""The interface of an elementwise nonlinearity f.

Everything derives from one primitive: the range of f(z) - slope z over an interval. It is sound
for any slope, so slopes may be chosen by a heuristic or by an optimiser, in rounded arithmetic.
"""

import math
import operator
from abc import ABC, abstractmethod
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from boundprop.rounding import floor, gamma


class Line(NamedTuple):
    slope: Tensor
    offset: Tensor


class Band(NamedTuple):
    """f(z) lies within `half` of slope z + offset.

    `half` is positive, and has room for four roundings of `offset`.
    """

    slope: Tensor
    offset: Tensor
    half: Tensor


class Activation(ABC):
    """An elementwise function. Bounds hold over the reals, and NaN stays NaN.

    Attributes:
        breakpoints: Where a search may split the input: the kinks of a piecewise-linear function.
        piecewise_linear: Whether f is linear between its breakpoints.
        fusable: Whether its bounds can be part of a `fused` formula. It is then hashed by value.
    """

    breakpoints: tuple[float, ...] = ()
    piecewise_linear: bool = False
    fusable: bool = False

    def __init_subclass__(cls) -> None:
        cls.fusable = vars(cls).get("fusable", False)  # a subclass may add what its hash ignores

    @abstractmethod
    def __call__(self, z: Tensor) -> Tensor: ...

    @abstractmethod
    def offsets(self, lower: Tensor, upper: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        """Bounds on f(z) - slope z over [lower, upper], their rounding included."""

    @abstractmethod
    def slopes(self, lower: Tensor, upper: Tensor, alpha: Tensor | None) -> tuple[Tensor, Tensor]:
        """Slopes for a lower and an upper line.

        As `alpha` runs over [0, 1] they sweep the useful lines. None asks for the least area.
        """

    @abstractmethod
    def execution_error(self, lower: Tensor, upper: Tensor, dtype: torch.dtype) -> Tensor:
        """How far a library's f in `dtype` can be off, the rounding of its input included."""

    def restricted(self, shape: tuple[int, ...], index: Tensor) -> "Activation":
        """The function of only some neurons, given by their flat positions in `shape`."""
        return self

    def chord(self, lower: Tensor, upper: Tensor) -> Tensor:
        """The slope through both ends, or 0 where they meet."""
        width = upper - lower
        return (self(upper) - self(lower)) / width.masked_fill(width < floor(width.dtype), math.inf)

    def unstable(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Where f is not linear on [lower, upper], so that tighter bounds would pay."""
        if not self.piecewise_linear:
            return lower < upper
        crossed = [(lower < point) & (upper > point) for point in self.breakpoints]
        return reduce(operator.or_, crossed or [torch.zeros_like(lower, dtype=torch.bool)])

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Bounds on f over [lower, upper]."""
        return self.offsets(lower, upper, torch.zeros_like(lower))

    def band(self, lower: Tensor, upper: Tensor) -> Band:
        """Two parallel lines around f."""
        slope = self.chord(lower, upper)
        least, most = self.offsets(lower, upper, slope)
        offset, half = (least + most) / 2, (most - least) / 2
        room = gamma(8, half.dtype) * (offset.abs() + half) + floor(half.dtype)
        return Band(slope, offset, half + room)

    def relax(self, lower: Tensor, upper: Tensor, alpha: Tensor | None = None) -> tuple[Line, Line]:
        """A line below f and a line above it, on [lower, upper]."""
        below, above = self.slopes(lower, upper, alpha)
        return (
            Line(below, self.offsets(lower, upper, below)[0]),
            Line(above, self.offsets(lower, upper, above)[1]),
        )
