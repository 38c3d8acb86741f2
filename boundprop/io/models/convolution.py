"""Imports of convolutions and padding. A 1-D signal is a map of height 1."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from boundprop.io.models.graph import Refused, Value, rule
from boundprop.io.models.linear import filled
from boundprop.layers import Conv

Pair = tuple[int, int]
Sizes = int | Sequence[int]


def pair(sizes: Sizes, rank: int, neutral: int = 1) -> Pair:
    """torch's option for `rank` spatial axes, as one for the height and one for the width."""
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return (given[0] if rank == 2 else neutral), given[-1]


def as_map(x: Value, rank: int) -> Value:
    """A tensor with channels and `rank` spatial axes, as 1 x C x H x W."""
    if len(x.shape) == rank + 2 and x.shape[0] != 1:
        raise Refused("one sample has become a batch of several")
    index = x.index.reshape(1, x.shape[-rank - 1], -1, x.shape[-1])
    return x if index.shape == x.shape else x.moved(index)


def shaped_like(y: Value, x: Value, rank: int) -> Value:
    """The inverse of `as_map(x, rank)`, for a result y."""
    return y.moved(y.index.reshape(*x.shape[: -rank - 1], y.shape[1], *y.shape[-rank:]))


def convolved(
    x: Value,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = (1, 1),
    padding: Sequence[int] = (0, 0, 0, 0),
    dilation: Pair = (1, 1),
    groups: int = 1,
) -> Value:
    """The convolution of a 1 x C x H x W map. `padding` is (left, right, top, bottom)."""
    if x.unpadded is not None:
        x, earlier = x.unpadded
        padding = [a + b for a, b in zip(padding, earlier, strict=True)]
    graph, index = x.graph, x.index[0].permute(1, 2, 0)
    graph.channels_last |= x.stored_shape == graph.input.stored_shape and any(
        index.shape == given.shape and index.equal(given)
        for given in (graph.input.index, graph.input.index[0])
    )
    (left, right, top, bottom), (height, width) = padding, x.shape[2:]
    layer = Conv(
        graph.constant(weight),
        None if bias is None else graph.constant(bias),
        size=(height, width),
        stride=stride,
        padding=(top, left, bottom, right),
        dilation=dilation,
        groups=groups,
    )
    padded = (height + top + bottom, width + left + right)
    axes = zip(padded, weight.shape[2:], dilation, stride, strict=True)
    shape = (*((n - d * (k - 1) - 1) // s + 1 for n, k, d, s in axes), len(weight))
    return graph.emit(layer, (x.arranged(index),), shape, graph.map_positions(shape))


def window_sums(
    x: Value, kernel: Sequence[int], stride: Pair = (1, 1), padding: Sequence[int] = (0, 0, 0, 0)
) -> Value:
    """Each channel's sums over windows, as a depthwise convolution."""
    ones = x.index.new_ones(x.shape[1], 1, *kernel).float()
    return convolved(x, ones, None, stride, padding, groups=x.shape[1])


def _kernel(input: Any, weight: Any) -> tuple[Tensor, int]:
    """A kernel with two spatial axes, and how many it had."""
    if isinstance(weight, Value) or not isinstance(input, Value):
        raise Refused("a weight depends on the input")
    return weight.reshape(*weight.shape[:2], -1, weight.shape[-1]), weight.ndim - 2


@rule("conv1d conv2d")
def convolution(
    input: Value,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Value:
    kernel, rank = _kernel(input, weight)
    spacing = pair(dilation, rank)
    if padding == "same":
        rows, columns = (d * (k - 1) for d, k in zip(spacing, kernel.shape[2:], strict=True))
    else:
        rows, columns = (2 * n for n in pair(0 if isinstance(padding, str) else padding, rank, 0))
    sides = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
    y = convolved(as_map(input, rank), kernel, bias, pair(stride, rank), sides, spacing, groups)
    return shaped_like(y, input, rank)


@rule("conv_transpose1d conv_transpose2d")
def transposed_convolution(
    input: Value,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Value:
    """Spread the map out with zeros, then convolve it with the flipped kernel."""
    kernel, rank = _kernel(input, weight)
    x, (down, across), spacing = as_map(input, rank), pair(stride, rank), pair(dilation, rank)
    _, channels, height, width = x.shape
    index = x.index.new_full((1, channels, (height - 1) * down + 1, (width - 1) * across + 1), -1)
    index[:, :, ::down, ::across] = x.index
    sides = []
    for axis in (1, 0):
        before = spacing[axis] * (kernel.shape[axis + 2] - 1) - pair(padding, rank, 0)[axis]
        sides += [before, before + pair(output_padding, rank, 0)[axis]]
    spread = pad(filled(x, index, x.graph.constant(0.0)), sides)
    flipped = kernel.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
    return shaped_like(
        convolved(spread, flipped, bias, dilation=spacing, groups=groups), input, rank
    )


@rule("pad")
def pad(input: Value, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Value:
    if not any(pad):
        return input
    if mode != "constant":
        return input.moved(F.pad(input.index.double(), pad, mode).long())
    y = filled(input, F.pad(input.index, pad, value=-1), input.graph.constant(value or 0.0))
    if not value and len(input.shape) == 4 and min(pad) >= 0 and not any(pad[4:]):
        return replace(y, unpadded=(input, (*pad, 0, 0)[:4]))
    return y
