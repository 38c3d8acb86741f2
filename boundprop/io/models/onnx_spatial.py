"""ONNX's convolutions, pooling, padding and resizing, as torch calls."""

import math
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
            axes = zip(self.sizes, self.strides, self.spans, strict=True)
            self.pads = [_halves(max(-n % s + span - s, 0), auto_pad) for n, s, span in axes]
        limited([*x.shape[:2], *kernel, *self.padded()])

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
