"""One-parameter motions of the plane, each given by its inverse in homogeneous coordinates.

The origin is the image centre, x points right, y points down, and the unit is one pixel.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from boundprop.rounding import gamma

DEGREE = math.pi / 180


class Expansion(NamedTuple):
    """B x 3 x 3 each: the inverse at centre + d is within `error` of value + slope d.

    A few roundings of each entry, relative to its size, are left for the caller to charge.
    """

    value: Tensor
    slope: Tensor
    error: Tensor


@dataclass(frozen=True)
class Motion(ABC):
    """A family of affine maps with one named parameter in [lo, hi]. At `rest` nothing moves."""

    rest: ClassVar[float] = 0.0

    name: str
    lo: float
    hi: float

    @abstractmethod
    def inverse(self, t: Tensor) -> Tensor:
        """B parameters give B x 3 x 3 matrices, from an output pixel to its source."""

    @abstractmethod
    def expansion(self, centre: Tensor, radius: Tensor) -> Expansion:
        """The inverse over B intervals, in float64."""


def _similarity(diagonal: Tensor, across: Tensor, last: float) -> Tensor:
    """[[diagonal, -across, 0], [across, diagonal, 0], [0, 0, last]]."""
    zero = torch.zeros_like(diagonal)
    entries = diagonal, -across, zero, across, diagonal, zero, zero, zero, zero + last
    return torch.stack(entries, 1).view(-1, 3, 3)


class Turn(Motion):
    """R(c + d) = cos(d) R(c) + sin(d) R'(c), with 1 - d^2/2 <= cos d <= 1, |sin d - d| <= d^3/6."""

    def inverse(self, t: Tensor) -> Tensor:
        return _similarity((t * DEGREE).cos(), (t * DEGREE).sin(), 1)

    def expansion(self, centre: Tensor, radius: Tensor) -> Expansion:
        angle, reach = centre * DEGREE, radius * DEGREE
        cos, sin = angle.cos(), angle.sin()
        sag, lag = (reach * reach / 4).clamp_max(1), reach**3 / 6
        rounding = gamma(8, angle.dtype) * (1 + angle.abs()) * (1 + reach + lag)
        sizes = torch.stack([cos, sin]).abs()
        error = sag * sizes + lag * sizes.flip(0) + rounding
        return Expansion(
            _similarity(cos * (1 - sag), sin * (1 - sag), 1),
            _similarity(sin * -DEGREE, cos * DEGREE, 0),
            _similarity(error[0], error[1], 0).abs(),
        )


class Zoom(Motion):
    """With m = c^2 - r^2, 1/(c + d) is the chord (c - d)/m less (r^2 - d^2) / (m (c + d))."""

    rest = 1.0

    def inverse(self, t: Tensor) -> Tensor:
        return _similarity(1 / t, torch.zeros_like(t), 1)

    def expansion(self, centre: Tensor, radius: Tensor) -> Expansion:
        nearest = (centre.abs() - radius).clamp_min(0)
        slope, zero = -1 / (nearest * (centre.abs() + radius)), torch.zeros_like(centre)
        sag = slope * radius * radius / (-2 * nearest)
        rounding = gamma(8, centre.dtype) * (slope * centre).abs()
        return Expansion(
            _similarity(-slope * centre - sag.copysign(centre), zero, 1),
            _similarity(slope, zero, 0),
            _similarity(sag + rounding, zero, 0),
        )


@dataclass(frozen=True)
class Slide(Motion):
    """A shift or a shear: the identity, less the parameter in one entry. It is exactly affine."""

    entry: tuple[int, int]

    def inverse(self, t: Tensor) -> Tensor:
        matrix = torch.eye(3, dtype=t.dtype, device=t.device).repeat(len(t), 1, 1)
        matrix[:, *self.entry] = -t
        return matrix

    def expansion(self, centre: Tensor, radius: Tensor) -> Expansion:
        slope, error = centre.new_zeros(2, len(centre), 3, 3)
        slope[:, *self.entry] = -1
        return Expansion(self.inverse(centre), slope, error)
