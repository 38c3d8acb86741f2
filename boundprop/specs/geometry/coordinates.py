"""Where each output pixel comes from, as a first-order Taylor form in the parameters.

The source of pixel p is M(t) p, with M the product of the motions' inverses. So the form is built
once a box, on the six entries of M, and every pixel's form is a linear image of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from boundprop.rounding import gamma
from boundprop.specs.geometry.motions import Motion

ALL = slice(None)


def pixel_grid(height: int, width: int, device: torch.device) -> Tensor:
    """Every pixel's (x, y, 1), row by row: 3 x pixels, in float64."""
    y, x = (
        torch.arange(n, dtype=torch.float64, device=device) - (n - 1) / 2 for n in (height, width)
    )
    return torch.stack([x.repeat(height), y.repeat_interleave(width), x.new_ones(height * width)])


@dataclass(frozen=True, eq=False)
class Sources:
    """The (column, row) that N pixels read in each of B boxes: centre + slopes d +- error.

    Attributes:
        centre: 2 x B x N, in float64.
        slopes: 2 x B x P x N.
        error: 2 x B x N. It has room for rounding `reach`, and the centre's offset from a node.
        radius: B x P. A bound on |d|.
    """

    centre: Tensor
    slopes: Tensor
    error: Tensor
    radius: Tensor

    @cached_property
    def reach(self) -> Tensor:
        """A bound on the distance from the centre along each axis: 2 x B x N."""
        return (self.slopes.abs() * self.radius[..., None]).sum(2).add_(self.error)

    def ends(self, box: Tensor | slice = ALL, pixel: Tensor | slice = ALL) -> tuple[Tensor, Tensor]:
        """The corners of the box around each source, or around those at some (box, pixel)."""
        centre, reach = self.centre[:, box, pixel], self.reach[:, box, pixel]
        return centre - reach, centre + reach


@dataclass(frozen=True, eq=False)
class Maps:
    """The affine maps of B boxes, from (x, y, 1) to (column, row): value + slopes d +- error.

    Attributes:
        value: 2 x B x 3, in float64.
        slopes: 2 x B x P x 3.
        error: 2 x B x 3. It has room for the rounding of `Sources`.
        radius: B x P.
    """

    value: Tensor
    slopes: Tensor
    error: Tensor
    radius: Tensor

    @classmethod
    def over(
        cls, motions: Sequence[Motion], centre: Tensor, radius: Tensor, size: Sequence[int]
    ) -> "Maps":
        """The maps of B x P boxes for images of `size` (H, W), in the dtype of `radius`."""
        dtype, count = radius.dtype, len(motions)
        value, slopes, error, swing = _product(motions, centre.double(), radius.double())
        value[:, :2, 2] += value.new_tensor([(size[1] - 1) / 2, (size[0] - 1) / 2])
        error = error + gamma(8, value.dtype) * value.abs() + gamma(2 * count + 12, dtype) * swing
        error[:, :2, 2] += gamma(1, dtype)
        error = error * (1 + gamma(24 * count, dtype))
        return cls(
            _rows(value), _rows(slopes.transpose(0, 1)).to(dtype), _rows(error).to(dtype), radius
        )

    def __getitem__(self, index: Tensor | slice) -> "Maps":
        return Maps(
            self.value[:, index], self.slopes[:, index], self.error[:, index], self.radius[index]
        )

    def of_all(self, grid: Tensor) -> Sources:
        """The sources of the same 3 x N pixels under each map."""
        narrow = grid.to(self.error.dtype)
        forms = self.value @ grid, self.slopes @ narrow, self.error @ narrow.abs()
        return Sources(*forms, self.radius)

    def of_each(self, points: Tensor) -> Sources:
        """The source of one pixel under each map, for B x 3 pixels and float64 maps."""
        ones = points.new_ones(3, 1)
        terms = self.value * points, self.slopes * points[:, None], self.error * points.abs()
        centre, slopes, error = (term @ ones for term in terms)
        return Sources(centre, slopes, error, self.radius)


def _rows(matrices: Tensor) -> Tensor:
    """... x 3 x 3 as 2 x ... x 3, without the constant last row."""
    return matrices[..., :2, :].movedim(-2, 0).contiguous()


def _product(
    motions: Sequence[Motion], centre: Tensor, radius: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The product's value, its P slopes, its error, and its swing: the sum of |slope| radius."""
    for k, motion in enumerate(motions):
        factor, slope, slack = motion.expansion(centre[:, k], radius[:, k])
        size, move = factor.abs(), slope.abs() * radius[:, k, None, None]
        slack = torch.add(slack, size + move, alpha=gamma(16, centre.dtype))
        if k == 0:
            value, slopes, error, swing = factor, slope[None], slack, move
            continue
        change = move + slack
        error = value.abs() @ slack + swing @ change + error @ (size + change)
        value, slopes = value @ factor, torch.cat([slopes @ factor, (value @ slope)[None]])
        swing = (slopes.abs() * radius.T[: k + 1, :, None, None]).sum(0)
    return value, slopes, error, swing
