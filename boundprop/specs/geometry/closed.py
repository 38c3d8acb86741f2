"""Planes in closed form, for boxes that move a pixel by less than a cell or so.

Within one pixel of a node, at offset (a, b), the interpolated image is exactly

    sum over i, j of k[i, j] (1, b, |b|)[i] (1, a, |a|)[j],

where k holds the node's value and its first and second differences. Over a box, a = a0 + u and
|a| = m + s u + e, with s the slope of the chord and |e| at most half its gap, as for a ReLU.
Substituting gives the same sum over (1, v, f) and (1, u, e). Its terms in 1, u and v are the plane,
and the other six are the error.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from boundprop.enclosure import Enclosure
from boundprop.fusion import fused
from boundprop.rounding import floor, gamma
from boundprop.specs.geometry.coordinates import Sources

# The tables reach this many nodes past the frame. From there on, every neighbour is zero.
MARGIN = 2


class Stencils:
    """The nine coefficients k of every node of U x C x H x W images, and a bound on rounding.

    Attributes:
        images: In float64.
        table: 10 x (U C nodes), so that one lookup gives each coefficient as a contiguous block.
    """

    def __init__(self, images: Tensor, dtype: torch.dtype) -> None:
        self.images = images
        k = pad(images, (MARGIN + 1,) * 4)
        for axis in (-1, -2):
            before, here, after = (k.narrow(axis, i, k.shape[axis] - 2) for i in range(3))
            k = torch.stack([here, (after - before) / 2, (after + before) / 2 - here])
        k = k.reshape(9, -1)
        # No basis function exceeds 1, so each rounding in `closed_form` costs at most u |k|.
        value, differences = k[0].detach().abs(), k[1:].detach().abs().sum(0)
        room = gamma(7, dtype) * value + gamma(20, dtype) * differences + floor(dtype)
        room += gamma(80, k.dtype) * (value + differences)
        self.table = torch.cat([k.to(dtype), room[None].to(dtype)])

    def at(self, owner: Tensor, column: Tensor, row: Tensor) -> Tensor:
        """The entries nearest to B x 1 x N sources, in the images `owner` (B): 10 x B x C x N."""
        channels, height, width = self.images.shape[1:]
        height, width = height + 2 * MARGIN, width + 2 * MARGIN
        maps = owner[:, None] * channels + torch.arange(channels, device=owner.device)
        place = _place(column, row, float(width), float(height)).long()
        place = place + maps[..., None] * (height * width)
        return self.table.gather(1, place.view(1, -1).expand(10, -1)).view(10, *place.shape)


def closed_form(stencils: Stencils, owner: Tensor, sources: Sources) -> tuple[Enclosure, Tensor]:
    """B x C x N pixels as an enclosure in the warp's own parameters, and where it does not hold.

    The second result lists the (box, pixel) pairs, 2 x T, that can leave their node's four cells.
    """
    (x, y), reach, error = (t[:, :, None] for t in (sources.centre, sources.reach, sources.error))
    along_x, along_y = sources.slopes
    squares = (total[:, None] for total in _squares(along_x, along_y, sources.radius[..., None]))
    share = 0.5 - gamma(2 * sources.radius.shape[1] + 8, error.dtype)
    entries = stencils.at(owner, x, y)
    centre, by_x, by_y, error = _plane(share, x, y, *reach, *error, *squares, *entries)
    slopes = _chained(by_x[:, None], by_y[:, None], *sources.slopes[:, :, :, None])
    strays = (_overshoot(sources.centre, sources.reach).amax(0) > 0).nonzero().T
    return Enclosure(centre, slopes, error, sources.radius), strays


@fused
def _place(column: Tensor, row: Tensor, width: float, height: float) -> Tensor:
    """Where the nearest node is in one map of the table."""
    column, row = (x.round() + MARGIN for x in (column, row))
    place = column.clamp(0, width - 1) + width * row.clamp(0, height - 1)
    return torch.where(place.isnan(), 0.0, place)


@fused
def _squares(along_x: Tensor, along_y: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    """The terms of u v in which both follow one parameter, and so have one sign: sum and size."""
    squares = (along_x * radius) * (along_y * radius)
    return squares.sum(1), squares.abs().sum(1)


def _offset(source: Tensor, reach: Tensor) -> Tensor:
    return (source - source.round()).to(reach.dtype)


def _relaxed(terms: Sequence[Tensor], source: Tensor, reach: Tensor) -> tuple[Tensor, ...]:
    """Coefficients of (1, a, |a|) as those of (1, u, e), and then the bound on |e|."""
    offset = _offset(source, reach)
    chord = (offset / reach).clamp(-1, 1)
    half = 0.5 * (reach - chord * offset).clamp_min(0)
    level, (value, slope, bend) = chord * offset + half, terms
    return value + slope * offset + bend * level, slope + bend * chord, bend, half


@fused
def _plane(
    share: float,
    x: Tensor,
    y: Tensor,
    reach_x: Tensor,
    reach_y: Tensor,
    error_x: Tensor,
    error_y: Tensor,
    signed: Tensor,
    size: Tensor,
    *entries: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The plane's value, its slopes in u and in v, and its error."""
    *rows, halves_x = zip(
        *(_relaxed(entries[i : i + 3], x, reach_x) for i in (0, 3, 6)), strict=True
    )
    (one, v, f, half_y), (u, uv, uf, _), (e, ev, ef, _) = (_relaxed(k, y, reach_y) for k in rows)
    half_x = halves_x[0]
    weighted = (
        *((u, error_x), (v, error_y), (uv, reach_x * reach_y - share * size)),
        *((e, half_x), (ev, reach_y * half_x)),
        *((f, half_y), (uf, half_y * reach_x), (ef, half_y * half_x)),
    )
    outward = 1 + gamma(18, one.dtype)
    error = sum((outward * (k.abs() * weight) for k, weight in weighted), entries[9])
    return one + uv * (0.5 * signed), u, v, error


@fused
def _chained(by_x: Tensor, by_y: Tensor, along_x: Tensor, along_y: Tensor) -> Tensor:
    return by_x * along_x + by_y * along_y


@fused
def _overshoot(source: Tensor, reach: Tensor) -> Tensor:
    """1 where the source can leave its node's cells, and else 0."""
    within = (reach <= 0.5) | (_offset(source, reach).abs() + reach < 1)
    return 1 - within.to(reach.dtype)
