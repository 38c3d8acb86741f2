"""DeepG's relaxation: fit planes to samples, bound their violation, and shift them by it.

Balunović, Baader, Singh, Gehr and Vechev, "Certifying Geometric Robustness of Neural Networks".
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from boundprop.specs.geometry import lp
from boundprop.specs.geometry.violation import Family, largest_excess

# Pixels are fitted in groups of at most this many samples, and this many open pieces, in all.
MOST_VALUES = 1 << 22
MOST_PIECES = 1 << 18


@dataclass(frozen=True)
class DeepG:
    """The effort spent on each plane.

    Attributes:
        samples: How many points the LP sees, besides the corners and the centre.
        tolerance: How much further than necessary a plane may be shifted.
        relative: A further tolerance, as a share of the distance between a pixel's planes.
        breadth: The most open pieces of the box for each plane, on average.
        parallel: Fit the closest parallel pair, where DeepG fits each plane on its own.
    """

    samples: int = 128
    tolerance: float = 1e-5
    relative: float = 0.0
    breadth: int = 16
    parallel: bool = False

    def fit(self, family: Family, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Sound planes for K flat pixels, lower then upper.

        Returns:
            Their values at the box's centre, 2 x K, and their slopes, 2 x K x P.
        """
        # A range that is one number has, at most, the width of its own rounding.
        free = family.radius > torch.finfo(torch.float32).eps * family.centre.abs() + 1e-15
        free[(family.radius / family.grain).argmax()] = True
        points = lp.sample_points(int(free.sum()), self.samples).to(family.centre)
        size = max(1, min(MOST_VALUES // len(points), MOST_PIECES // (2 * self.breadth)))
        groups = [self._group(family, group, points, free) for group in pixels.split(size)]
        values, slopes = zip(*groups, strict=True)
        return torch.cat(values, 1), torch.cat(slopes, 1)

    def _group(
        self, family: Family, pixels: Tensor, points: Tensor, free: Tensor
    ) -> tuple[Tensor, Tensor]:
        offsets = points.new_zeros(len(points), len(free))
        offsets[:, free] = points * family.radius[free]
        batches = (family.centre + offsets).split(32)
        values = torch.cat([family.images(batch).flatten(1)[:, pixels] for batch in batches]).T
        varying = values.amin(1) < values.amax(1)
        shapes = values[varying] - values[varying].mean(1, keepdim=True)

        if self.parallel:
            fitted = lp.parallel_slopes(points, shapes)
        else:
            below, above = lp.lower_slopes(points, torch.cat([shapes, -shapes])).tensor_split(2)
            fitted = torch.stack([below, -above])
        slopes = values.new_zeros(2, len(pixels), len(free))
        slopes[:, varying[:, None] & free] = (fitted / family.radius[free]).flatten(-2)

        sign = values.new_tensor([[-1.0], [1.0]]).expand(2, len(pixels))
        attained = (sign[..., None] * (values - slopes @ offsets.T)).amax(2)
        tolerance = self.tolerance + self.relative * attained.sum(0)
        excess = largest_excess(
            family,
            pixels.repeat(2),
            sign.flatten(),
            (sign[..., None] * slopes).flatten(0, 1),
            attained.flatten(),
            tolerance.repeat(2),
            self.breadth,
        )
        return sign * excess.view(2, -1), slopes
