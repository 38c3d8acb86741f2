"""ONNX's Resize and Upsample: along each axis in turn, a choice of entries or a matrix."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from boundprop.io.models.graph import Refused
from boundprop.io.models.onnx_file import limited
from boundprop.io.models.onnx_operators import listed, operator

_COORDINATES = {
    "asymmetric": lambda at, n, m, scale: at / scale,
    "half_pixel": lambda at, n, m, scale: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, n, m, scale: ((at + 0.5) / scale - 0.5) * (m > 1),
    "align_corners": lambda at, n, m, scale: at * (n - 1) / max(m - 1, 1),
}
_NEAREST = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda at: (at - 0.5).ceil(),
    "round_prefer_ceil": lambda at: (at + 0.5).floor(),
}


@operator("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Any = None,
    sizes: Tensor | None = None,
    /,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Sequence[int] | None = None,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    _opset: int,
) -> Tensor:
    """`roi` and `extrapolation_value` concern only a mode that is refused."""
    transformation = coordinate_transformation_mode
    if _opset < 11:
        scales, transformation, nearest_mode = roi, "asymmetric", "floor"
        if min(listed(scales)) < 1:
            raise Refused("before opset 11, shrinking is not well defined")
    if mode not in ("nearest", "linear", "cubic") or transformation not in _COORDINATES:
        raise Refused(f"its mode is {mode}, with {transformation} coordinates")
    if antialias or keep_aspect_ratio_policy != "stretch":
        raise Refused("it antialiases or keeps the aspect ratio")
    for axis, target in zip(axes or range(x.ndim), listed(sizes) or listed(scales), strict=True):
        n = x.shape[axis]
        scale = torch.tensor(target / n if listed(sizes) else target, dtype=torch.float32)
        m = target if listed(sizes) else math.floor(n * scale)
        if scale == 1:
            continue
        limited([m, max(n, x.numel() // n)])
        at = torch.arange(m, dtype=torch.float32)
        at = _COORDINATES[transformation](at, n, m, scale)
        if mode == "nearest":
            x = x.index_select(axis, _NEAREST[nearest_mode](at).long().clamp(0, n - 1))
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            weights = _interpolation(at, n, cubic, exclude_outside).to(x.dtype)
            x = F.linear(x.movedim(axis, -1), weights).movedim(-1, axis)
    return x


def _interpolation(at: Tensor, n: int, cubic: float | None, exclude_outside: int) -> Tensor:
    """The matrix that reads n entries at the positions `at`: linearly, or with Keys's cubic."""
    if cubic is None:
        # Each weight is one difference, so it rounds as a runtime's does, however small it is.
        at, taps = at.clamp(0, n - 1)[:, None], torch.arange(n)
        return torch.minimum(at - (taps - 1), taps + 1 - at).relu()
    taps = torch.arange(-2, n + 2)
    d = (at[:, None] - taps).abs().clamp_max(2)
    near, far = ((cubic + 2) * d - (cubic + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * cubic
    weights = near.where(d <= 1, far)
    if exclude_outside:
        return weights[:, 2:-2] / weights[:, 2:-2].sum(1, keepdim=True)
    return weights.new_zeros(len(at), n).index_add(1, taps.clamp(0, n - 1), weights)


@operator("Upsample")
def upsample(x: Tensor, /, scales: Any, *, mode: str = "nearest") -> Tensor:
    return resize(x, scales, mode=mode, _opset=10)
