"""A region shrunk towards one of its members: {(1 - s) a + s t : t in the region}.

It keeps its shape, so a ball stays a ball. If the region is convex, the shrunken sets are nested
and all hold the anchor a.
"""

import torch
from torch import Tensor

from boundprop.regions.region import Hyperbox, Region
from boundprop.rounding import floor, gamma


def shrunk(region: Region, anchor: Tensor, share: float) -> Region:
    """The anchors are N x P, in float64. A box stays a box, its ends rounded."""
    if not isinstance(region, Hyperbox):
        return Shrunk(region, (1 - share) * anchor, share)
    ends = region.lower, region.upper, region.inner_lower, region.inner_upper
    lower, upper, inner_lower, inner_upper = (torch.lerp(anchor, end, share) for end in ends)
    return Hyperbox(lower, upper, (inner_lower, inner_upper))


class Shrunk(Region):
    """shift + share * whole. Its bounds are sound; its members are right to two roundings."""

    def __init__(self, whole: Region, shift: Tensor, share: float) -> None:
        self.whole, self.shift, self.share, self.width = whole, shift, share, whole.width
        size = shift.abs() + share * torch.maximum(-whole.lower, whole.upper)
        room = gamma(3, torch.float64) * size
        self.lower, self.upper = self._placed(whole.lower) - room, self._placed(whole.upper) + room

    def grouped(self, terms: Tensor) -> Tensor:
        return self.whole.grouped(terms)

    def minima(self, rows: Tensor) -> Tensor:
        least = self.whole.minima(rows) * self.share
        moved = rows * self.shift[:, None].to(rows)
        room = gamma(self.width + 24, rows.dtype) * (least.abs() + self.grouped(moved.abs()))
        return least + self.grouped(moved) - room

    def project(self, points: Tensor) -> Tensor:
        enlarged = (points - self.shift) / max(self.share, floor(torch.float32))
        return self._placed(self.whole.project(enlarged))

    def sample(self, generator: torch.Generator) -> Tensor:
        return self._placed(self.whole.sample(generator))

    def ascent(self, gradient: Tensor) -> Tensor:
        return self.share * self.whole.ascent(gradient)

    def _placed(self, members: Tensor) -> Tensor:
        return self.shift + self.share * members
