"""ONNX's convolutions, pooling and padding, as torch calls."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from boundprop.io.models.graph import Refused
from boundprop.io.models.onnx_file import limited
from boundprop.io.models.onnx_operators import OPERATORS, listed, operator

Ints = Sequence[int] | None


class _Windows:
    """Where a kernel falls on the spatial axes of x. `pads` has (before, after) for each."""

    def __init__(
        self,
        x: Tensor,
        kernel: Sequence[int],
        strides: Ints,
        dilations: Ints,
        pads: Ints,
        auto_pad: str,
    ) -> None:
        self.rank, self.sizes = len(kernel), x.shape[2:]
        if self.rank not in (1, 2):
            raise Refused(f"it has {self.rank} spatial axes")
        self.strides, self.dilations = strides or [1] * self.rank, dilations or [1] * self.rank
        self.spans = [d * (k - 1) + 1 for d, k in zip(self.dilations, kernel, strict=True)]
        if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER") or (
            auto_pad != "NOTSET" and any(pads or [])
        ):
            raise Refused(f"it has auto_pad={auto_pad} and pads={pads}")
        pads = pads or [0] * 2 * self.rank
        self.pads = list(zip(pads[: self.rank], pads[self.rank :], strict=True))
        if auto_pad.startswith("SAME"):
            if max(self.dilations) > 1:
                raise Refused("onnxruntime departs from the standard on auto_pad with dilation")
            axes = zip(self.sizes, self.strides, self.spans, strict=True)
            self.pads = [_halves(max(-n % s + span - s, 0), auto_pad) for n, s, span in axes]
        limited([*x.shape[:2], *self.padded()])

    def padded(self) -> list[int]:
        return [n + sum(sides) for n, sides in zip(self.sizes, self.pads, strict=True)]

    def overhang(self, ceil_mode: int) -> list[tuple[int, int]]:
        """The further padding that lets a last, partial window in, if it starts on the input."""
        extra = []
        for axis, n in enumerate(self.padded()):
            more = -(n - self.spans[axis]) % self.strides[axis]
            on_input = n + more - self.spans[axis] < n - self.pads[axis][1]
            extra.append((0, more if ceil_mode and on_input else 0))
        return extra


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _flat(pads: Sequence[Sequence[int]]) -> list[int]:
    """Padding for each axis, in torch's order."""
    return [n for sides in reversed(pads) for n in sides]


def _kernel(weight: Tensor, kernel_shape: Ints) -> list[int]:
    kernel = list(weight.shape[2:])
    if kernel_shape not in (None, kernel):
        raise Refused(f"its kernel_shape is {kernel_shape}, and its weight's is {kernel}")
    return kernel


@operator("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    at = _Windows(x, _kernel(weight, kernel_shape), strides, dilations, pads, auto_pad)
    limited([len(x), len(weight), *at.padded()])
    shared = [min(sides) for sides in at.pads]
    rest = [(a - n, b - n) for (a, b), n in zip(at.pads, shared, strict=True)]
    function = F.conv2d if at.rank == 2 else F.conv1d
    return function(F.pad(x, _flat(rest)), weight, bias, at.strides, shared, at.dilations, group)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    at = _Windows(x, _kernel(weight, kernel_shape), strides, dilations, pads, auto_pad)
    extra, cuts = output_padding or [0] * at.rank, at.pads
    axes = list(zip(at.sizes, at.strides, at.spans, extra, strict=True))
    limited([len(x), group, *weight.shape[:2], *(n * s + span + e for n, s, span, e in axes)])
    if auto_pad.startswith("SAME"):
        cuts = [_halves(max(span + e - s, 0), auto_pad) for _, s, span, e in axes]
    function = F.conv_transpose2d if at.rank == 2 else F.conv_transpose1d
    y = function(x, weight, bias, at.strides, 0, extra, group, at.dilations)
    return F.pad(y, [-n for n in _flat(cuts)])


@operator("MaxPool")
def max_pool(
    x: Tensor,
    /,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Tensor:
    """`storage_order` concerns only the second output, which is refused."""
    at = _Windows(x, kernel_shape, strides, dilations, pads, auto_pad)
    steps = (n // s for n, s in zip(at.padded(), at.strides, strict=True))
    limited([*x.shape[:2], *kernel_shape, *steps])
    function: Any = F.max_pool2d if at.rank == 2 else F.max_pool1d
    if max(at.dilations) > 1:
        if any(before != after for before, after in at.pads):
            raise Refused("it has both dilation and uneven padding")
        margin = [before for before, _ in at.pads]
        return function(x, kernel_shape, at.strides, margin, at.dilations, bool(ceil_mode))
    # A window that reaches into the padding holds the edge, so copies of the edge change nothing.
    sides = [a + b for a, b in zip(_flat(at.pads), _flat(at.overhang(ceil_mode)), strict=True)]
    return function(F.pad(x, sides, "replicate"), kernel_shape, at.strides)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    /,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    at = _Windows(x, kernel_shape, strides, dilations, pads, auto_pad)

    def sums(maps: Tensor, padding: float) -> Tensor:
        maps = F.pad(F.pad(maps, _flat(at.pads), value=padding), _flat(at.overhang(ceil_mode)))
        function, channels = F.conv2d if at.rank == 2 else F.conv1d, maps.shape[1]
        ones = maps.new_ones(channels, 1, *kernel_shape)
        return function(maps, ones, None, at.strides, 0, at.dilations, channels)

    counts = sums(torch.ones(1, 1, *at.sizes, dtype=torch.float64), count_include_pad)
    uniform = counts.min() == counts.max()
    return sums(x, 0) / (counts.max() if uniform else counts.to(x.dtype))


OPERATORS["GlobalAveragePool"] = lambda x, /: x.mean(list(range(2, x.ndim)), keepdim=True)
OPERATORS["GlobalMaxPool"] = lambda x, /: x.amax(list(range(2, x.ndim)), keepdim=True)


@operator("Pad")
def pad(
    x: Tensor,
    /,
    pads: Any,
    value: Any = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    sides, amounts = [(0, 0)] * x.ndim, listed(pads)
    chosen = listed(axes) or range(x.ndim)
    for axis, *both in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        sides[axis] = (both[0], both[1])
    limited([n + max(a, 0) + max(b, 0) for n, (a, b) in zip(x.shape, sides, strict=True)])
    if mode == "constant":
        return F.pad(x, _flat(sides), value=0.0 if value is None else float(value))
    for axis, (n, (before, after)) in enumerate(zip(x.shape, sides, strict=True)):
        if min(before, after) < 0 or mode not in ("edge", "wrap", "reflect"):
            raise Refused(f"it has mode={mode} and pads={amounts}")
        at = torch.arange(-before, n + after)
        mirrored = n - 1 - (at % max(2 * n - 2, 1) - (n - 1)).abs()
        x = x.index_select(axis, {"edge": at.clamp(0, n - 1), "wrap": at % n}.get(mode, mirrored))
    return x


@operator("DepthToSpace")
def depth_to_space(x: Tensor, /, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode not in ("DCR", "CRD"):
        raise Refused(f"its mode is {mode}")
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, /, *, blocksize: int) -> Tensor:
    y = F.pixel_unshuffle(x, blocksize)
    return y.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)
