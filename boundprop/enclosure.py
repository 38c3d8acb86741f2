"""Affine forms in a few parameters, with sound arithmetic.

An enclosure of x(t) says that, for every t in a cell with centre t0,

    |x(t) - centre - generators (t - t0)| <= error

over the reals. With no generators it is an interval. Every operation adds its own rounding to
`error`. The centre may have a wider dtype than the rest; see `rounding.Precision`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from boundprop.fusion import fused
from boundprop.layers import Activation, Add, Affine, Shape
from boundprop.rounding import floor, gamma, reach, round_up, spread


@dataclass(frozen=True, eq=False)
class Enclosure:
    """B enclosures of a tensor.

    Attributes:
        centre: B x *shape.
        generators: B x d x *shape, or 1 x d x *shape when all B share them.
        error: B x *shape.
        radius: B x d. A bound on |t - t0|.
        known_deviation: `deviation`, where the operation that made the enclosure could tell it.
    """

    centre: Tensor
    generators: Tensor
    error: Tensor
    radius: Tensor
    known_deviation: Tensor | None = None

    @classmethod
    def within(cls, centre: Tensor, error: Tensor, radius: Tensor) -> "Enclosure":
        """Values that stay within `error` of `centre`, whatever the parameters."""
        return cls(centre, error.new_zeros(1, radius.shape[1], *centre.shape[1:]), error, radius)

    @classmethod
    def constant(cls, values: Tensor, radius: Tensor) -> "Enclosure":
        """Known float64 values, rounded to the dtype of `radius`."""
        centre = values.to(radius.dtype)
        return cls.within(centre, _rounded_off(values.detach(), radius.dtype), radius)

    @classmethod
    def between(cls, lower: Tensor, upper: Tensor, radius: Tensor) -> "Enclosure":
        return cls.within(*_ball(lower, upper), radius)

    @property
    def shape(self) -> Shape:
        return tuple(self.centre.shape[1:])

    @property
    def dtype(self) -> torch.dtype:
        return self.error.dtype

    @property
    def parameters(self) -> int:
        return self.radius.shape[1]

    @property
    def radii(self) -> Tensor:
        """`radius`, shaped to meet the generators."""
        return self.radius.view(*self.radius.shape, *[1] * len(self.shape))

    @cached_property
    def size(self) -> Tensor:
        """|centre|, in the error's dtype."""
        return self.centre.to(self.dtype).abs()

    @cached_property
    def deviation(self) -> Tensor:
        """A bound on |x - centre|, short by at most gamma(d + 1)."""
        if not self.parameters:
            return self.error
        if self.known_deviation is not None:
            return self.known_deviation
        return spread(self.generators, self.radii, 1).add_(self.error)

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The box around the enclosure. An overflow in the centre makes one of its ends NaN."""
        return ends(self.centre, self.deviation, slack(self.parameters, self.dtype))

    def __getitem__(self, index: Tensor | slice) -> "Enclosure":
        """Some of the B enclosures."""
        generators = self.generators if len(self.generators) == 1 else self.generators[index]
        return Enclosure(self.centre[index], generators, self.error[index], self.radius[index])

    def rearranged(self, move: Callable[[Tensor], Tensor]) -> "Enclosure":
        """The enclosure after `move`, which only copies the entries of a batch around."""
        return Enclosure(move(self.centre), mapped(move, [self]), move(self.error), self.radius)

    def widened(self, extra: Tensor | float) -> "Enclosure":
        error = (self.error + extra) * (1 + gamma(2, self.dtype))
        return replace(self, error=error, known_deviation=None)

    def plain(self) -> "Enclosure":
        """The same values, with an error that does not depend on the parameters."""
        return self

    def to(self, dtype: torch.dtype) -> "Enclosure":
        """The enclosure with all but its centre in a narrower format."""
        if dtype == self.dtype:
            return self
        underflow = torch.finfo(dtype).tiny * self.radius.sum(1).view(-1, *[1] * len(self.shape))
        error = self.error + gamma(2, dtype) * self.deviation + underflow + floor(dtype)
        radius = round_up(self.radius, dtype)
        return Enclosure(self.centre, self.generators.to(dtype), round_up(error, dtype), radius)

    def __add__(self, other: "Enclosure") -> "Enclosure":
        return affine(Add(), [self, other])

    def __sub__(self, other: "Enclosure") -> "Enclosure":
        return affine(Add((1, -1)), [self, other])

    def __mul__(self, other: "Enclosure") -> "Enclosure":
        """The elementwise product of two enclosures of one dtype and rank, with broadcasting."""
        a, b = self.centre[:, None], other.centre[:, None]
        error = self.size * other.error + other.size * self.error + self.deviation * other.deviation
        size = (self.size + self.deviation) * (other.size + other.deviation)
        error = error + gamma(2 * self.parameters + 10, self.dtype) * size + self.underflow()
        generators = a * other.generators + b * self.generators
        return Enclosure(self.centre * other.centre, generators, error, self.radius)

    def underflow(self) -> Tensor:
        """What underflow can cost in one operation: on the centre, and on each generator."""
        return floor(self.dtype) * (1 + self.radius.sum(1).view(-1, *[1] * len(self.shape)))

    def banded(self, layer: Activation, *bounds: Tensor) -> "Enclosure":
        """The image under an activation. With two `bounds`, of only the values between them."""
        outward = slack(self.parameters + 5, self.dtype)
        form = self.centre, self.error, self.deviation, outward
        slope, centre, error, deviation = _banded(layer, *form, *bounds)
        return Enclosure(centre, self.generators * slope[:, None], error, self.radius, deviation)

    def boxed(self, layer: Activation, *bounds: Tensor) -> "Enclosure":
        """The same as an interval, which forgets the generators."""
        outward = slack(self.parameters, self.dtype)
        ball = _boxed(layer, self.centre, self.deviation, outward, *bounds)
        return Enclosure.within(*ball, self.radius)

    def through(self, layer: Affine | Activation, *bounds: Tensor) -> "Enclosure":
        """The image under one layer."""
        if isinstance(layer, Affine):
            return affine(layer, [self])
        return (self.banded if self.parameters else self.boxed)(layer, *bounds)


def slack(parameters: int, dtype: torch.dtype) -> float:
    """A factor that covers the rounding of a deviation, and of the ends that are made from it."""
    return 1 + gamma(parameters + 5, dtype)


@fused
def _rounded_off(values: Tensor, dtype: torch.dtype) -> Tensor:
    """At least what a cast loses: nothing where it is exact, and else at least `floor`."""
    cast = values.to(dtype)
    return torch.where(cast == values, 0.0, reach(values, values, cast, dtype))


@fused
def _ball(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    centre = (lower + upper) * 0.5
    half = torch.maximum(upper - centre, centre - lower)
    return centre, half * (1 + gamma(2, half.dtype)) + floor(half.dtype)


@fused
def ends(centre: Tensor, deviation: Tensor, outward: float) -> tuple[Tensor, Tensor]:
    centre = centre.to(deviation.dtype)
    half = outward * (deviation + gamma(2, centre.dtype) * centre.abs())
    return centre - half, centre + half


@fused
def _boxed(
    layer: Activation, centre: Tensor, deviation: Tensor, outward: float, *bounds: Tensor
) -> tuple[Tensor, Tensor]:
    middle, half = _ball(*layer.interval(*bounds or ends(centre, deviation, outward)))
    return middle.to(centre.dtype), half


@fused
def _banded(
    layer: Activation,
    centre: Tensor,
    error: Tensor,
    deviation: Tensor,
    outward: float,
    *bounds: Tensor,
) -> tuple[Tensor, ...]:
    band = layer.band(*bounds or ends(centre, deviation, outward))
    return band.slope, *_scaled(*band, centre, error, deviation, outward)


@fused
def _scaled(
    slope: Tensor,
    offset: Tensor,
    half: Tensor,
    centre: Tensor,
    error: Tensor,
    deviation: Tensor,
    outward: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The new centre, error and deviation. The last saves another pass over the generators."""
    dtype = error.dtype
    rounding = gamma(6, dtype) * deviation + gamma(2, centre.dtype) * centre.to(dtype).abs()
    return (
        offset + slope * centre,
        half + slope.abs() * (error + rounding),
        outward * (half + slope.abs() * (deviation + rounding)) + floor(dtype),
    )


@fused
def with_rounding(
    error: Tensor | float, centre: Tensor, of_centre: float, deviation: Tensor, of_rest: float
) -> Tensor:
    """`error`, plus relative errors of the centre and of the deviation from it."""
    return error + of_rest * deviation + of_centre * centre.to(deviation.dtype).abs()


def affine(layer: Affine, inputs: Sequence[Enclosure]) -> Enclosure:
    """The image under an affine layer: the centre and generators go through W, the error |W|."""
    first = inputs[0]
    centre = layer(*(x.centre for x in inputs))
    if not first.parameters:
        generators = first.error.new_empty(1, 0, *centre.shape[1:])
    else:
        generators = mapped(layer.linear, inputs)
    if not layer.terms:
        return Enclosure(centre, generators, layer.linear(*(x.error for x in inputs)), first.radius)
    of_rest = layer.roundoff(layer.terms, first.dtype)
    of_centre = layer.roundoff(layer.terms, centre.dtype) * (1 + of_rest)
    errors = [with_rounding(x.error, x.centre, of_centre, x.deviation, of_rest) for x in inputs]
    return Enclosure(centre, generators, layer.error(of_centre, *errors), first.radius)


def mapped(linear: Callable[..., Tensor], inputs: Sequence[Enclosure]) -> Tensor:
    """The generators after a linear map that takes one batch axis."""
    count, d = max(len(x.generators) for x in inputs), inputs[0].parameters
    flat = [x.generators.expand(count, d, *x.shape).reshape(count * d, *x.shape) for x in inputs]
    images = linear(*flat)
    return images.reshape(count, d, *images.shape[1:])


def of_parameters(centre: Tensor, first: int, radius: Tensor) -> Enclosure:
    """The B x P parameters that own the generators from `first` on, as an exact enclosure."""
    identity = torch.eye(radius.shape[1], dtype=radius.dtype, device=radius.device)
    generators = identity[None, :, first : first + math.prod(centre.shape[1:])]
    return Enclosure(centre, generators, torch.zeros_like(centre, dtype=radius.dtype), radius)
