"""Imports of pooling and upsampling.

An average is a sum of ones, which is exact, and then a division. A maximum is a tree of
b + relu(a - b) over each window, in which padding is replaced by an entry of the same window.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from boundprop.io.models.convolution import Sizes, as_map, pair, shaped_like, window_sums
from boundprop.io.models.elementwise import divide
from boundprop.io.models.graph import Refused, Value, rule
from boundprop.io.models.linear import along
from boundprop.io.models.reductions import largest


def _for_each_rank(name: str) -> Callable[[Callable[..., Value]], None]:
    """Register `name`1d and `name`2d. The function takes the rank and a 1 x C x H x W map."""

    def register(function: Callable[..., Value]) -> None:
        for rank in (1, 2):

            def pooled(input: Value, *args: Any, rank: int = rank, **kwargs: Any) -> Value:
                return shaped_like(
                    function(rank, as_map(input, rank), *args, **kwargs), input, rank
                )

            rule(f"{name}{rank}d")(pooled)

    return register


def _sides(x: Value, pooled: Tensor, *options: tuple[int, int]) -> list[int]:
    """The padding, in torch's order, that gives as many windows as `pooled` has."""
    axes = zip(x.shape[2:], pooled.shape[2:], *options, strict=True)
    rows, columns = ([p, max((m - 1) * s + span - n - p, 0)] for n, m, span, s, p in axes)
    return columns + rows


def _largest(windows: Tensor, x: Value) -> Value:
    """The maxima over the last axis of an index, where -1 is padding."""
    inside = windows.amax(-1, keepdim=True)
    if (inside < 0).any():
        raise Refused("a window holds nothing but padding")
    candidates = windows.where(windows >= 0, inside)[0].permute(3, 1, 2, 0)
    y = largest(x.moved(candidates.flatten(1)))
    return y.moved(y.index.reshape(candidates.shape[1:]).permute(2, 0, 1)[None])


@_for_each_rank("max_pool")
def max_pool(
    rank: int,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    kernel, step = pair(kernel_size, rank), pair(stride or kernel_size, rank)
    margin, (down, across) = pair(padding, rank, 0), pair(dilation, rank)
    span = (down * (kernel[0] - 1) + 1, across * (kernel[1] - 1) + 1)
    pooled = F.max_pool2d(x.index[:, :1].double(), kernel, step, margin, (down, across), ceil_mode)
    index = F.pad(x.index, _sides(x, pooled, span, step, margin), value=-1)
    windows = index.unfold(2, span[0], step[0]).unfold(3, span[1], step[1])
    return _largest(windows[..., ::down, ::across].flatten(4), x)


@_for_each_rank("avg_pool")
def average_pool(
    rank: int,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    kernel, step = pair(kernel_size, rank), pair(stride or kernel_size, rank)
    margin, ones = pair(padding, rank, 0), torch.ones_like(x.index[:, :1]).double()
    inside = F.avg_pool2d(ones, kernel, step, margin, ceil_mode, divisor_override=1)
    share = F.avg_pool2d(ones, kernel, step, margin, ceil_mode, count_include_pad, divisor_override)
    sums = window_sums(x, kernel, step, _sides(x, inside, kernel, step, margin))
    return _averaged(sums, (inside / share).round())


def _averaged(sums: Value, counts: Tensor) -> Value:
    first = counts.flatten()[0]
    return divide(sums, first if (counts == first).all() else counts)


def _bins(x: Value, rank: int, output_size: Any) -> list[Tensor]:
    """For each spatial axis, outputs x inputs: what each window of adaptive pooling covers."""
    sizes = pair(output_size, rank)
    bins = []
    for n, m in zip(x.shape[2:], sizes, strict=True):
        m = m or n
        inputs, outputs = x.graph.positions([n]), x.graph.positions([m, 1])
        bins.append((outputs * n // m <= inputs) & (inputs * m < (outputs + 1) * n))
    return bins


@_for_each_rank("adaptive_avg_pool")
def adaptive_average_pool(rank: int, x: Value, output_size: Any) -> Value:
    rows, columns = _bins(x, rank, output_size)
    counts = (rows.sum(1, keepdim=True) * columns.sum(1)).double()
    if all(bins.shape[1] % len(bins) == 0 for bins in (rows, columns)):
        kernel = (int(rows[0].sum()), int(columns[0].sum()))
        return _averaged(window_sums(x, kernel, kernel), counts)
    return _averaged(along(along(x, 2, rows.float()), 3, columns.float()), counts)


@_for_each_rank("adaptive_max_pool")
def adaptive_max_pool(rank: int, x: Value, output_size: Any, return_indices: bool = False) -> Value:
    def members(bins: Tensor) -> Tensor:
        first, count = bins.long().argmax(1, keepdim=True), bins.sum(1, keepdim=True)
        return first + x.graph.positions([int(count.max())]).minimum(count - 1)

    rows, columns = map(members, _bins(x, rank, output_size))
    return _largest(x.index[:, :, rows[:, None, :, None], columns[None, :, None]].flatten(4), x)


@rule("interpolate")
def interpolate(
    input: Value, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **options: Any
) -> Value:
    if mode.startswith("nearest"):
        index = F.interpolate(input.index.double(), size, scale_factor, mode, **options)
        return input.moved(index.long())
    if mode not in ("linear", "bilinear", "bicubic"):
        raise Refused(f"its mode is {mode}")
    # These modes act on each axis in turn, with weights that torch reveals on the identity.
    y, rank = input, len(input.shape) - 2
    dtype = torch.promote_types(input.graph.dtype, torch.float32)
    for axis, n in enumerate(input.shape[2:]):
        target = size or scale_factor
        # The other axis has two entries: torch's antialiasing is wrong on a map one pixel wide.
        only = [2 if size else 1] * rank
        only[axis] = target[axis] if isinstance(target, list | tuple) else target
        identity = torch.eye(n, dtype=dtype, device=input.graph.device)
        basis = identity.view(1, n, *(n if i == axis else 1 for i in range(rank)))
        basis = basis.expand(1, n, *(n if i == axis else 2 for i in range(rank)))
        images = F.interpolate(basis, size and only, scale_factor and only, mode, **options)
        y = along(y, axis + 2, torch.atleast_3d(images[0].movedim(axis + 1, 0))[..., 0])
    return y
