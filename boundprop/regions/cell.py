"""Subproblems: a product of regions, met with a box."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from boundprop.fusion import fused
from boundprop.regions.balls import Ball
from boundprop.regions.region import Hyperbox, Region
from boundprop.rounding import floor, gamma, reach, spread


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class Product:
    """Independent regions, with their parameters laid end to end."""

    def __init__(self, parts: Sequence[Region]) -> None:
        self.parts = tuple(parts)
        self.sizes = [part.size for part in parts]

    def __getitem__(self, index: Tensor | slice) -> "Product":
        return Product([part[index] for part in self.parts])

    @cached_property
    def lower(self) -> Tensor:
        return _joined([part.lower for part in self.parts])

    @cached_property
    def upper(self) -> Tensor:
        return _joined([part.upper for part in self.parts])

    def project(self, points: Tensor) -> Tensor:
        return self._each(points, lambda part, t: part.project(t))

    def ascent(self, gradient: Tensor) -> Tensor:
        return self._each(gradient, lambda part, g: part.ascent(g))

    def representable(self, members: Tensor, dtype: torch.dtype) -> Tensor:
        return self._each(members, lambda part, t: part.representable(t, dtype))

    def sample(self, generator: torch.Generator) -> Tensor:
        return torch.cat([part.sample(generator) for part in self.parts], 1)

    def misses(self, lower: Tensor, upper: Tensor) -> Tensor:
        boxes = zip(self.parts, lower.split(self.sizes, 1), upper.split(self.sizes, 1), strict=True)
        return torch.stack([part.misses(low, high) for part, low, high in boxes]).any(0)

    def _each(self, points: Tensor, act: Callable[[Region, Tensor], Tensor]) -> Tensor:
        pairs = zip(self.parts, points.split(self.sizes, 1), strict=True)
        return _joined([act(part, t) for part, t in pairs])


@dataclass(frozen=True, eq=False)
class Cell:
    """B subproblems of one region: its members within `radius` of `centre`, both B x P.

    Half a ball is no ball, so the region stays whole and `minimize` takes, group by group, the
    better of its bound and the box's.
    """

    region: Region
    centre: Tensor
    radius: Tensor

    @classmethod
    def covering(
        cls, region: Region, lower: Tensor, upper: Tensor, centre: torch.dtype, dtype: torch.dtype
    ) -> "Cell":
        """The cell around a float64 box, with its centre and its radius in the given formats."""
        return cls(region, *_covering(lower, upper, centre, dtype))

    @property
    def is_box(self) -> bool:
        return isinstance(self.region, Hyperbox)

    def __getitem__(self, index: Tensor | slice) -> "Cell":
        return Cell(self.region.support(index), self.centre[index], self.radius[index])

    def minimize(self, rows: Tensor) -> Tensor:
        """A sound lower bound on rows (t - centre): B x K x P gives B x K."""
        region, dtype = self.region, rows.dtype
        if self.is_box:
            fall = spread(rows, self.radius[:, None], 2)
            return fall * -(1 + gamma(region.size + 2, dtype)) - floor(dtype)

        centre, radius = self.centre[:, None], self.radius[:, None]
        if isinstance(region, Ball):
            by_box, at_centre, shift = (x[..., None] for x in _sums(rows, centre, radius))
        else:
            by_box, at_centre, shift = map(region.grouped, _products(rows, centre, radius))
        best = torch.maximum(by_box, region.minima(rows) - at_centre)
        room = gamma(best.shape[-1] + region.width + 24, dtype) * (best.abs() + 2 * shift).sum(-1)
        return best.sum(-1) - room - floor(dtype)


@fused
def _covering(
    lower: Tensor, upper: Tensor, centre: torch.dtype, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    middle = (0.5 * lower + 0.5 * upper).to(centre)
    radius = reach(lower, upper, middle, dtype)
    # `floor` covers underflow only if no input is more exact than it, and none much wider than its
    # inverse.
    return middle, torch.where(radius > 1 / floor(dtype), torch.inf, radius)


@fused
def _products(rows: Tensor, centre: Tensor, radius: Tensor) -> tuple[Tensor, ...]:
    """Each term's least change over the box, its value at the centre, and the size of that."""
    size, centre = rows.abs(), centre.to(rows.dtype)
    return -size * radius, rows * centre, size * (centre.abs() + floor(rows.dtype))


@fused
def _sums(rows: Tensor, centre: Tensor, radius: Tensor) -> tuple[Tensor, ...]:
    return tuple(terms.sum(2) for terms in _products(rows, centre, radius))
