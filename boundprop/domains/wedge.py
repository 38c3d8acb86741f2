"""A lower and an upper affine form for each value, as in the Fourier paper's forward pass.

They are kept as their middle and half their distance, so that with d = t - t0

    |x(t) - centre - generators d| <= error + taper d.

The right side goes through |W| as a whole, which doubles the passes of a plain enclosure. In return
an activation may use lines that are not parallel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from boundprop.enclosure import Enclosure, affine, ends, mapped, slack
from boundprop.fusion import fused
from boundprop.layers import Activation, Affine
from boundprop.rounding import floor, gamma, spread


@dataclass(frozen=True, eq=False)
class Wedge(Enclosure):
    """`taper` is shaped as `generators`. Only `plain` may meet code that knows nothing of it."""

    taper: Tensor = field(kw_only=True)

    @classmethod
    def of(cls, x: Enclosure) -> "Wedge":
        if isinstance(x, Wedge):
            return x
        return cls(x.centre, x.generators, x.error, x.radius, taper=torch.zeros_like(x.generators))

    @cached_property
    def _spreads(self) -> tuple[Tensor, ...]:
        """How far the parameters move x: down, up, and by all terms' magnitudes."""
        return _spreads(self.generators, self.taper, self.radii)

    @cached_property
    def deviation(self) -> Tensor:
        return self._spreads[2] + self.error

    def bounds(self) -> tuple[Tensor, Tensor]:
        down, up, _ = self._spreads
        return _ends(self.centre, self.error, down, up, slack(self.parameters + 2, self.dtype))

    def plain(self) -> Enclosure:
        error = spread(self.taper, self.radii, 1) + self.error
        outward = 1 + gamma(self.parameters + 3, self.dtype)
        return Enclosure(self.centre, self.generators, error * outward, self.radius)

    def activated(self, layer: Activation, lower: Tensor, upper: Tensor) -> "Wedge":
        """The image of those values that lie between `lower` and `upper`."""
        form = self.centre, self.error, self.deviation
        low, high, centre, error = _relaxed(layer, lower, upper, *form)
        generators, taper = _between(low[:, None], high[:, None], self.generators, self.taper)
        return Wedge(centre, generators, error, self.radius, taper=taper)


def tapered(layer: Affine, inputs: Sequence[Enclosure]) -> Enclosure:
    """`affine`, for inputs of which some may be wedges. Their deviation covers the rounding."""
    y = affine(layer, inputs)
    if not any(isinstance(x, Wedge) for x in inputs):
        return y
    tapers = [replace(x, generators=x.taper) for x in map(Wedge.of, inputs)]
    return Wedge(y.centre, y.generators, y.error, y.radius, taper=mapped(layer.magnitude, tapers))


@fused
def _spreads(generators: Tensor, taper: Tensor, radius: Tensor) -> tuple[Tensor, ...]:
    terms = generators - taper, generators + taper, generators.abs() + taper.abs()
    return tuple(spread(term, radius, 1) for term in terms)


@fused
def _ends(
    centre: Tensor, error: Tensor, down: Tensor, up: Tensor, outward: float
) -> tuple[Tensor, Tensor]:
    return ends(centre, down + error, outward)[0], ends(centre, up + error, outward)[1]


@fused
def _relaxed(layer: Activation, lower: Tensor, upper: Tensor, *form: Tensor) -> tuple[Tensor, ...]:
    below, above = layer.relax(lower, upper)
    return below.slope, above.slope, *_levels(*below, *above, *form)


@fused
def _between(low: Tensor, high: Tensor, middle: Tensor, half: Tensor) -> tuple[Tensor, Tensor]:
    """The middle and half the distance of low z at its least and high z at its most."""
    steep, tilt = 0.5 * (high.abs() + low.abs()), 0.5 * (high.abs() - low.abs())
    return 0.5 * (high + low) * middle + tilt * half, 0.5 * (high - low) * middle + steep * half


@fused
def _levels(
    low: Tensor,
    least: Tensor,
    high: Tensor,
    most: Tensor,
    centre: Tensor,
    error: Tensor,
    deviation: Tensor,
) -> tuple[Tensor, Tensor]:
    """The centre and the error between the lines low z + least and high z + most.

    Parallel lines are combined exactly, so they keep the precision of a wide centre.
    """
    dtype, turned = error.dtype, (high - low).abs() > 0
    middle, half = _between(low, high, centre, error)
    size, steep = centre.to(dtype).abs(), high.abs() + low.abs()
    terms = torch.where(turned, (steep + floor(dtype)) * (deviation + size), steep * deviation)
    room = gamma(10, dtype) * (terms + least.abs() + most.abs())
    room = room + gamma(4, centre.dtype) * (steep * size) + floor(dtype)
    return middle + 0.5 * (most + least), (half.to(dtype) + 0.5 * (most - least)).relu() + room
