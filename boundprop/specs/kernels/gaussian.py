"""Gaussian blur, as a true family in the one parameter sigma.

Along each axis, the tap at distance i is bell(sigma / i) over the sum of all taps, where

    bell(u) = exp(-1 / (2 u^2))

rises smoothly from bell(0) = 0, so sigma = 0 is the image itself. A function differs from its chord
over a width w by at most w^2 / 8 times its second derivative. That encloses `bell` and the
reciprocal of the sum, and the rest is products of enclosures. So the remainder is quadratic in w.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from boundprop.enclosure import Enclosure
from boundprop.errors import SpecError
from boundprop.layers import Band, Dense, Reshape, Scale
from boundprop.regions import Hyperbox
from boundprop.rounding import floor, gamma, round_up
from boundprop.specs import checks
from boundprop.specs.frequency.bands import picture
from boundprop.specs.kernels.padding import LARGEST, PADDINGS, check_side, sources
from boundprop.specs.mapping import run
from boundprop.specs.perturbation import Context, Perturbation, Relaxation, Step

FLAT = 0.02  # below this, `bell` and its derivatives are 0 in float64
BENDS = [math.sqrt(2 / (9 + sign * math.sqrt(33))) for sign in (-1, 1)]  # where bell'' is extreme
SIGMAS = 4  # how far a kernel reaches by default


def bell(u: Tensor) -> Tensor:
    return (-0.5 / u.clamp_min(FLAT).square()).exp()


def _bell_curvature(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    inside = [torch.full_like(lower, bend).clamp(lower, upper) for bend in BENDS]
    u = torch.stack([lower, upper, *inside]).clamp_min(FLAT)
    second = bell(u) * (u**-2 - 3) * u**-4
    return second.amin(0), second.amax(0)


def _reciprocal_curvature(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    return 2 / upper**3, 2 / lower**3


def _through(
    x: Enclosure,
    least: float,
    f: Callable[[Tensor], Tensor],
    curvature: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
) -> Enclosure:
    """f(x), for x >= `least` and a monotonic f with values in [0, 1] and |f''| < 10."""
    ends = torch.stack(x.bounds()).double().clamp_min(least)
    values, width = f(ends), ends[1] - ends[0]
    concave, convex = curvature(ends[0], ends[1])
    below, above = (bend.clamp_min(0) * width.square() / 8 for bend in (convex, -concave))
    rise = values[1] - values[0]
    sloped = below + above < rise.abs() - floor(x.dtype)  # or else a level band is narrower
    slope = (rise * sloped / width.clamp_min(floor(x.dtype))).to(x.dtype)
    residuals = values - slope * ends
    low, high = residuals.amin(0) - below * sloped, residuals.amax(0) + above * sloped
    offset = (low + high) / 2
    room = gamma(256, torch.float64) * (1 + slope.abs() * ends[1] + width.square() * sloped)
    half = (high - low) / 2 + room + gamma(8, x.dtype) * offset.abs() + floor(x.dtype)
    return x.banded(Band(slope, offset.to(x.dtype), round_up(half, x.dtype)))


class Blurring(Step):
    """The blur of a plane x is A x B^T, where the matrices A and B are linear in the taps."""

    def __init__(
        self, sigma: tuple[float, float], reach: int, padding: str, images: Tensor
    ) -> None:
        self.region = Hyperbox(*(images.new_full((len(images), 1), end) for end in sigma))
        self.reach, self.averages = reach, padding != "zeros"
        distance = torch.arange(reach + 1, device=images.device).double()
        middle = (distance == 0).double()
        self.arguments = Dense(((1 - middle) / distance.clamp_min(1))[:, None], folded=1)
        self.with_middle = Scale(1 - middle, middle)
        self.total = Dense(2 - middle[None])
        height, width = images.shape[2:]
        self.matrices = [
            [Dense(counts.flatten(0, 1)), Reshape((len(counts) ** 2,), (1, *counts.shape[:2]))]
            for counts in (
                self._counts(height, padding, images),
                self._counts(width, padding, images).transpose(0, 1),
            )
        ]

    def _counts(self, length: int, padding: str, like: Tensor) -> Tensor:
        """How often each output reads each input at each distance: length x length x taps."""
        read = sources(length, self.reach, padding, like.device).unfold(0, 2 * self.reach + 1, 1)
        output, tap = ((read >= 0) & (read < length)).nonzero().T
        counts = like.new_zeros(length, length, self.reach + 1)
        entries = output, read[output, tap], (tap - self.reach).abs()
        return counts.index_put_(entries, like.new_ones(()), accumulate=True)

    def apply(self, images: Tensor, parameters: Tensor, index: Tensor) -> Tensor:
        taps = self.with_middle(bell(self.arguments(parameters)))
        down, along = (run(layers, taps / self.total(taps)) for layers in self.matrices)
        return down @ images @ along

    def enclose(
        self, images: Enclosure, parameters: Enclosure, index: Tensor, relaxation: Relaxation
    ) -> Enclosure:
        """The taps' remainder scales with the pixels, so an average first loses their mean."""
        taps = _through(parameters.through(self.arguments), 0.0, bell, _bell_curvature)
        taps = taps.through(self.with_middle)
        share = _through(taps.through(self.total), 1.0, torch.reciprocal, _reciprocal_curvature)
        taps = taps * share
        down, along = (run(layers, taps) for layers in self.matrices)

        mean = (images.centre.mean((2, 3), keepdim=True) * self.averages).expand_as(images.centre)
        level = Enclosure.within(mean, torch.zeros_like(mean), images.radius)
        terms = 2 * self.reach + 1
        columns = down.product(images - level, torch.matmul, terms)
        return columns.product(along, torch.matmul, terms) + level

    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        return {"sigma": parameters.item()}


@dataclass(frozen=True)
class GaussianBlur(Perturbation):
    """Each channel is blurred with one sigma between `lo` and `hi`, in pixels. 0 is no blur.

    Args:
        padding: "circular", "zeros" or "replicate".
        size: The side of the kernel, which samples the Gaussian at whole pixels and sums to 1. The
            default, 2 ceil(4 hi) + 1, serves every sigma in the range.
    """

    lo: float
    hi: float
    padding: str = "circular"
    size: int | None = None

    def __post_init__(self) -> None:
        checks.non_negative("sigma", checks.span("sigma", (self.lo, self.hi)))
        checks.one_of("padding", self.padding, PADDINGS)
        if self.size is not None:
            check_side("size", self.size)
        elif SIGMAS * self.hi > LARGEST // 2:
            raise SpecError(f"sigma = {self.hi!r} needs a kernel of over {LARGEST} taps: give size")

    def bind(self, context: Context) -> Step:
        picture(self, context.images)
        sigma = checks.span("sigma", (self.lo, self.hi))
        reach = math.ceil(SIGMAS * sigma[1]) if self.size is None else self.size // 2
        return Blurring(sigma, reach, self.padding, context.images)
