"""Planes in closed form, for boxes that move a pixel by less than a cell or so.

Within one pixel of a node, at offset (a, b), the interpolated image is exactly

    sum over i, j of k[i, j] (1, b, |b|)[i] (1, a, |a|)[j],

where k holds the node's value and its first and second differences. Over a box, a = a0 + u and
|a| = m + s u + e, with s the slope of the chord and |e| at most half its gap, as for a ReLU.
Substituting gives the same sum over (1, v, f) and (1, u, e). Its terms in 1, u and v are the plane,
and the other six are the error.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from boundprop.enclosure import Enclosure
from boundprop.rounding import floor, gamma
from boundprop.specs.geometry.coordinates import Sources

# The tables reach this many nodes past the frame. From there on, every neighbour is zero.
MARGIN = 2


class Stencils:
    """The nine coefficients k of every node of U x C x H x W images, and a bound on rounding.

    Attributes:
        images: In float64.
        table: 10 C x (U nodes), so that one lookup gives each coefficient as a contiguous block.
    """

    def __init__(self, images: Tensor, dtype: torch.dtype) -> None:
        self.images = images
        k = pad(images, (MARGIN + 1,) * 4).transpose(0, 1).contiguous()
        for axis in (-1, -2):
            before, here, after = (k.narrow(axis, i, k.shape[axis] - 2) for i in range(3))
            k = torch.stack([here, (after - before) / 2, (after + before) / 2 - here])
        k = k.reshape(9, len(k[0, 0]), -1)
        # No basis function exceeds 1, so each rounding in `closed_form` costs at most u |k|.
        value, differences = k[0].detach().abs(), k[1:].detach().abs().sum(0)
        room = gamma(7, dtype) * value + gamma(20, dtype) * differences + floor(dtype)
        room += gamma(80, k.dtype) * (value + differences)
        self.table = torch.cat([k.to(dtype), room[None].to(dtype)]).flatten(0, 1)

    def at(self, owner: Tensor, nodes: Tensor) -> Tensor:
        """The entries of 2 x B x N nodes, in the images `owner` (B): 10 x C x B x N."""
        height, width = (n + 2 * MARGIN for n in self.images.shape[2:])
        column = nodes[0].clamp(-MARGIN, width - MARGIN - 1)
        row = nodes[1].clamp(-MARGIN, height - MARGIN - 1)
        place = column.add_(row, alpha=width).nan_to_num_(0.0).long()
        place += (owner * (height * width) + MARGIN * (width + 1))[:, None]
        return self.table.index_select(1, place.view(-1)).view(10, -1, *place.shape)


def closed_form(stencils: Stencils, owner: Tensor, sources: Sources) -> tuple[Enclosure, Tensor]:
    """B x C x N pixels as an enclosure in the warp's own parameters, and where it does not hold.

    The second result lists the (box, pixel) pairs, 2 x T, that can leave their node's four cells.
    """
    reach, dtype = sources.reach, sources.error.dtype
    nodes = sources.centre.round()
    offset = (sources.centre - nodes).to(dtype)
    chord = (offset / reach).clamp_(-1, 1)
    level = chord * offset
    half = (reach - level).clamp_min_(0).mul_(0.5)
    level += half

    entries = stencils.at(owner, nodes)
    k = entries[:9].unflatten(0, (3, 3))
    for axis, terms in enumerate((k.transpose(0, 1), k)):
        terms[0].addcmul_(terms[1], offset[axis]).addcmul_(terms[2], level[axis])
        terms[1].addcmul_(terms[2], chord[axis])

    middle, spread = _product_range(sources)
    centre = torch.addcmul(k[0, 0], k[1, 1], middle)
    slopes = (k[0, 1] * sources.slopes[:, :1]).addcmul_(k[1, 0], sources.slopes[:, 1:])
    weights = (
        *(sources.error[0], half[0]),
        *(sources.error[1], spread, reach[1] * half[0]),
        *(half[1], half[1] * reach[0], half[1] * half[0]),
    )
    entries[1:9].abs_()
    error = entries[9].clone()
    for term, weight in enumerate(weights, 1):
        error.addcmul_(entries[term], weight, value=1 + gamma(16, dtype))
    planes = centre.transpose(0, 1), slopes.permute(2, 0, 1, 3), error.transpose(0, 1)
    return Enclosure(*planes, sources.radius), _strays(offset, reach)


def _product_range(sources: Sources) -> tuple[Tensor, Tensor]:
    """The middle and the half width of u v. Where both follow one parameter, it has one sign."""
    squares = sources.moves[:, 0] * sources.moves[:, 1]
    signed, size = (sum(terms[1:], terms[0]) for terms in (squares, squares.abs()))
    share = 0.5 - gamma(2 * len(squares) + 8, size.dtype)
    return signed * 0.5, torch.add(sources.reach[0] * sources.reach[1], size, alpha=-share)


def _strays(offset: Tensor, reach: Tensor) -> Tensor:
    if reach.max() <= 0.5:
        return offset.new_empty((2, 0), dtype=torch.long)
    return (~((offset.abs() + reach).amax(0) < 1)).nonzero().T
