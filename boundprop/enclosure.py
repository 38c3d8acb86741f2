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

from boundprop.layers import Activation, Add, Affine, Band, Shape
from boundprop.rounding import floor, gamma, round_up


@dataclass(frozen=True, eq=False)
class Enclosure:
    """B enclosures of a tensor.

    Attributes:
        centre: B x *shape.
        generators: B x d x *shape, or 1 x d x *shape when all B share them.
        error: B x *shape.
        radius: B x d. A bound on |t - t0|.
    """

    centre: Tensor
    generators: Tensor
    error: Tensor
    radius: Tensor

    @classmethod
    def within(cls, centre: Tensor, error: Tensor, radius: Tensor) -> "Enclosure":
        """Values that stay within `error` of `centre`, whatever the parameters."""
        return cls(centre, error.new_zeros(1, radius.shape[1], *centre.shape[1:]), error, radius)

    @classmethod
    def constant(cls, values: Tensor, radius: Tensor) -> "Enclosure":
        """Known float64 values, rounded to the dtype of `radius`."""
        centre = values.to(radius.dtype)
        return cls.within(centre, round_up((values - centre).detach().abs(), radius.dtype), radius)

    @classmethod
    def between(cls, lower: Tensor, upper: Tensor, radius: Tensor) -> "Enclosure":
        centre = (lower + upper) * 0.5
        half = torch.maximum(upper - centre, centre - lower)
        return cls.within(centre, half * (1 + gamma(2, half.dtype)) + floor(half.dtype), radius)

    @property
    def shape(self) -> Shape:
        return tuple(self.centre.shape[1:])

    @property
    def dtype(self) -> torch.dtype:
        return self.error.dtype

    @property
    def parameters(self) -> int:
        return self.radius.shape[1]

    @cached_property
    def size(self) -> Tensor:
        """|centre|, in the error's dtype."""
        return self.centre.to(self.dtype).abs()

    @cached_property
    def deviation(self) -> Tensor:
        """A bound on |x - centre|, short by at most gamma(d + 1)."""
        if not self.parameters:
            return self.error
        if self.parameters == 1:
            radius = self.radius.view(-1, *[1] * len(self.shape))
            return torch.addcmul(self.error, self.generators[:, 0].abs(), radius)
        size = self.generators.abs().reshape(len(self.generators), self.parameters, -1)
        return (self.radius[:, None] @ size).view(self.error.shape) + self.error

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The box around the enclosure. An overflow in the centre makes one of its ends NaN."""
        reach = torch.add(self.deviation, self.size, alpha=gamma(2, self.dtype))
        centre, outward = self.centre.to(self.dtype), 1 + gamma(self.parameters + 5, self.dtype)
        return torch.add(centre, reach, alpha=-outward), torch.add(centre, reach, alpha=outward)

    def __getitem__(self, index: Tensor | slice) -> "Enclosure":
        """Some of the B enclosures."""
        generators = self.generators if len(self.generators) == 1 else self.generators[index]
        return Enclosure(self.centre[index], generators, self.error[index], self.radius[index])

    def rearranged(self, move: Callable[[Tensor], Tensor]) -> "Enclosure":
        """The enclosure after `move`, which only copies the entries of a batch around."""
        return Enclosure(move(self.centre), _mapped(move, [self]), move(self.error), self.radius)

    def widened(self, extra: Tensor | float) -> "Enclosure":
        return replace(self, error=(self.error + extra) * (1 + gamma(2, self.dtype)))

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

    def banded(self, band: Band) -> "Enclosure":
        """The image under any function that lies in `band`."""
        slope, offset, half = band
        centre = torch.addcmul(offset, slope, self.centre)
        error = torch.add(self.error, self.deviation, alpha=gamma(6, self.dtype))
        error = torch.add(error, self.size, alpha=gamma(2, self.centre.dtype))
        error = torch.addcmul(half, slope.abs(), error)
        return Enclosure(centre, self.generators * slope[:, None], error, self.radius)

    def through(self, layer: Affine | Activation) -> "Enclosure":
        """The image under one layer."""
        if isinstance(layer, Affine):
            return affine(layer, [self])
        if self.parameters:
            return self.banded(layer.band(*self.bounds()))
        return Enclosure.between(*layer.interval(*self.bounds()), self.radius)


def affine(layer: Affine, inputs: Sequence[Enclosure]) -> Enclosure:
    """The image under an affine layer: the centre and generators go through W, the error |W|."""
    first = inputs[0]
    centre = layer(*(x.centre for x in inputs))
    generators = _mapped(layer.linear, inputs)
    if not layer.terms:
        return Enclosure(centre, generators, layer.linear(*(x.error for x in inputs)), first.radius)
    of_rest = layer.roundoff(layer.terms, first.dtype)
    of_centre = layer.roundoff(layer.terms, centre.dtype) * (1 + of_rest)
    errors = [x.error.add(x.deviation, alpha=of_rest).add(x.size, alpha=of_centre) for x in inputs]
    error = layer.magnitude(*errors) + layer.bias_error(of_centre, first.error)
    return Enclosure(centre, generators, error, first.radius)


def _mapped(linear: Callable[..., Tensor], inputs: Sequence[Enclosure]) -> Tensor:
    """The generators after a linear map that takes one batch axis."""
    count, d = max(len(x.generators) for x in inputs), inputs[0].parameters
    flat = [x.generators.expand(count, d, *x.shape).reshape(count * d, *x.shape) for x in inputs]
    mapped = linear(*flat)
    return mapped.reshape(count, d, *mapped.shape[1:])


def of_parameters(centre: Tensor, first: int, radius: Tensor) -> Enclosure:
    """The B x P parameters that own the generators from `first` on, as an exact enclosure."""
    identity = torch.eye(radius.shape[1], dtype=radius.dtype, device=radius.device)
    generators = identity[None, :, first : first + math.prod(centre.shape[1:])]
    return Enclosure(centre, generators, torch.zeros_like(centre, dtype=radius.dtype), radius)
