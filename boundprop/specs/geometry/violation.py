"""How far pixels rise above planes, by branch and bound over the parameters.

On a piece of the box, an enclosure of the pixel bounds pixel - plane from above, and shows that it
comes within twice the enclosure's error of that bound. A piece is halved until its bound is within
a tolerance of the best value known. All pieces of one level have the same shape, so pixels share
the work that depends only on the piece.
"""

from abc import ABC, abstractmethod
from functools import reduce

import torch
from torch import Tensor

from boundprop import clock
from boundprop.enclosure import Enclosure
from boundprop.rounding import floor, gamma


class Family(ABC):
    """The pixels of one image, as functions of P parameters in a box. All is in float64.

    Attributes:
        centre, radius: P each.
        grain: P widths that change the image about equally.
        depth: The most halvings that a piece may get.
    """

    centre: Tensor
    radius: Tensor
    grain: Tensor
    depth: int = 48

    @abstractmethod
    def images(self, parameters: Tensor) -> Tensor:
        """The images of S x P parameters."""

    @abstractmethod
    def forms(
        self, centres: Tensor, radii: Tensor, piece: Tensor, pixel: Tensor
    ) -> list[Enclosure]:
        """One or more enclosures of T values: flat `pixel` over the box `piece` of M x P boxes."""


def largest_excess(
    family: Family,
    pixel: Tensor,
    sign: Tensor,
    slopes: Tensor,
    attained: Tensor,
    tolerance: Tensor,
    breadth: int,
) -> Tensor:
    """For K planes, an upper bound on sign * pixel(t) - slopes (t - centre) over the box.

    Args:
        pixel, sign: K each.
        slopes: K x P.
        attained: K values that the function is known to reach. They only steer the search.
        tolerance: K. How far above the true maximum the bound may stay.
        breadth: The most open pieces for each plane, on average. Past it, the pieces whose bounds
            matter least are closed as they stand, and the tolerance may be missed.
    """
    bound = torch.full_like(attained, -torch.inf)
    plane = torch.arange(len(pixel), device=pixel.device)
    piece = torch.zeros_like(plane)
    # The pieces' centres and their half width, in units of the radius, where halving is exact.
    places, share = torch.zeros_like(slopes[:1]), torch.ones_like(slopes[0])
    overlap = gamma(4, slopes.dtype) * (family.centre.abs() + family.radius)
    for remaining in range(family.depth, -1, -1):
        clock.check()
        centres = family.centre + places * family.radius
        radii = (share * family.radius + overlap).expand_as(centres)
        forms = family.forms(centres, radii, piece, pixel[plane])
        offsets = (centres - family.centre)[piece]
        ranges = [_peak(form, sign[plane], slopes[plane], offsets) for form in forms]
        least = reduce(torch.fmax, (low for low, _ in ranges))
        most = reduce(torch.fmin, (high for _, high in ranges))
        most = most.nan_to_num(torch.inf, torch.inf, torch.inf)
        attained = attained.scatter_reduce(0, plane, least.nan_to_num(-torch.inf), "amax")

        slack = most - torch.maximum(attained + tolerance, bound)[plane]
        kept = (slack > 0).nonzero()[:, 0]
        room = breadth * len(pixel) // 2 if remaining else 0
        if len(kept) > room:
            kept = slack.topk(room, sorted=False).indices
        bound = bound.scatter_reduce(0, plane, most.index_fill(0, kept, -torch.inf), "amax")
        if not len(kept):
            break

        used, piece = piece[kept].unique(return_inverse=True)
        step = torch.zeros_like(share)
        axis = (share * family.radius / family.grain).argmax()
        step[axis] = share[axis] / 2
        places, share = torch.cat([places[used] - step, places[used] + step]), share - step
        piece, plane = torch.cat([piece, piece + len(used)]), plane[kept].repeat(2)
    return bound


def _peak(form: Enclosure, sign: Tensor, slopes: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Bounds on the maximum of sign * form - slopes (offsets + d) over each of T pieces."""
    centre, error, level = form.centre.flatten(), form.error.flatten(), slopes * offsets
    tilt = (sign[:, None] * form.generators.flatten(1) - slopes).abs() * form.radius
    ones = level.new_ones(form.parameters)
    peak = sign * centre + (tilt - level) @ ones
    size = centre.abs() + error + (tilt + level.abs()) @ ones
    room = gamma(form.parameters + 8, size.dtype) * size + floor(size.dtype)
    return peak - error, peak + error + room
