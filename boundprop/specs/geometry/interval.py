"""The range of an interpolated image over boxes of source coordinates.

The image is bilinear in each cell, so its extremes over a box lie where the box's edges and the
grid lines cross. Boxes that span many cells take the extremes of the pixels around them instead.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from boundprop.rounding import floor, gamma

# A box of at most this many cells each way gets its exact range.
EXACT_CELLS = 5


def extremes(images: Tensor, owner: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Bounds on each channel over T boxes: T x C twice.

    Args:
        images: U x C x H x W, in float64. They are zero outside the frame.
        owner: The image that each box reads.
        lower, upper: 2 x T, column first. NaN means unbounded.
    """
    used, owner = owner.unique(return_inverse=True)
    framed = pad(images[used].permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    edge = lower.new_tensor([[images.shape[3]], [images.shape[2]]])
    lower = lower.nan_to_num(-1).clamp_min(-1).minimum(edge)
    upper = upper.nan_to_num(torch.inf).clamp_min(-1).minimum(edge)
    first = lower.floor().minimum(edge - 1)
    last = upper.ceil().maximum(first + 1)
    start, cells = (first + 1).long(), (last - first).long()
    kinds = torch.where(cells.amax(0) > EXACT_CELLS, 0, cells[0] * (EXACT_CELLS + 1) + cells[1])
    least, most = (framed.new_empty(len(owner), images.shape[1]) for _ in range(2))
    for kind in kinds.unique().tolist():
        own = (kinds == kind).nonzero()[:, 0]
        if kind:
            window = _windows(framed, owner[own], start[:, own], *divmod(kind, EXACT_CELLS + 1))
            insets = lower[:, own] - first[:, own], last[:, own] - upper[:, own]
            least[own], most[own] = _at_crossings(window, *insets)
        else:
            both = torch.cat([-framed, framed], 3)
            negated, highest = _largest(both, owner[own], start[:, own], cells[:, own]).chunk(2, 1)
            least[own], most[own] = -negated, highest
    return least, most


def ball(least: Tensor, most: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A centre and a radius in `dtype` that cover a float64 interval."""
    middle = ((least + most) / 2).to(dtype)
    half = torch.maximum(most - middle, middle - least).to(dtype)
    return middle, half * (1 + gamma(4, dtype)) + floor(dtype)


def _windows(framed: Tensor, owner: Tensor, start: Tensor, across: int, down: int) -> Tensor:
    """The nodes of `across` by `down` cells from each start: columns x rows x T x C."""
    _, height, width, channels = framed.shape
    columns, rows = (torch.arange(n + 1, device=owner.device) for n in (across, down))
    nodes = (columns[:, None] + rows * width)[..., None] + (owner * height + start[1]) * width
    return framed.reshape(-1, channels)[nodes + start[0]]


def _at_crossings(window: Tensor, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """The extremes once the windows' outer lines have moved in by `before` and `after` (2 x T)."""
    room = gamma(16, window.dtype) * window.abs().amax((0, 1)) + floor(window.dtype)
    for axis in range(2):
        first = torch.lerp(window[:1], window[1:2], before[axis, :, None])
        last = torch.lerp(window[-1:], window[-2:-1], after[axis, :, None])
        window = torch.cat([first, window[1:-1], last]).transpose(0, 1)
    return window.amin((0, 1)) - room, window.amax((0, 1)) + room


def _largest(framed: Tensor, owner: Tensor, start: Tensor, cells: Tensor) -> Tensor:
    """The largest node in four squares that cover each window: T x C.

    The squares' side doubles at each step, and `framed` holds the maximum over the square that
    starts at each node.
    """
    largest = framed.new_empty(len(owner), framed.shape[3])
    span, side = cells.amax(0), 1
    while side <= span.max():
        own = ((side <= span) & (span < 2 * side)).nonzero()[:, 0]
        near = start[:, own]
        x, y = torch.stack([near, near + (cells[:, own] + 1 - side).clamp_min(0)], 1)
        largest[own] = framed[owner[own], y[:, None], x].amax((0, 1))
        for axis in (1, 2):
            ahead = torch.arange(side, side + framed.shape[axis], device=owner.device)
            framed = framed.maximum(framed.index_select(axis, ahead.clamp_max(len(ahead) - 1)))
        side *= 2
    return largest
