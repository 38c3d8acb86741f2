"""The model of floating-point arithmetic that every kernel relies on.

One operation returns its exact result times (1 + d), with |d| at most the unit roundoff u, plus an
underflow error below the smallest normal number. A sum of n products, in any order, is then off by
at most gamma(n) times the sum of their magnitudes, plus `floor`. Overflow gives infinity or NaN,
which kernels pass on and `proved` turns into "no bound".
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from boundprop.fusion import fused


@cache
def gamma(terms: int, dtype: torch.dtype) -> float:
    """The relative error of `terms` roundings, with room for the rounding of the bound itself."""
    first_order = (terms + 1) * torch.finfo(dtype).eps / 2
    return first_order / (1 - 2 * first_order) if first_order < 0.25 else math.inf


@cache
def floor(dtype: torch.dtype) -> float:
    """An absolute error that covers the underflow of any one kernel.

    It is far above the smallest normal number, so its products with weights are not subnormal,
    which many processors handle slowly.
    """
    return math.sqrt(torch.finfo(dtype).tiny)


def round_down(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The largest values of `dtype` that do not exceed `x`."""
    nearest = x.to(dtype)
    if dtype == x.dtype:
        return nearest
    fixed = nearest.detach()
    below = torch.nextafter(fixed, fixed.new_tensor(-math.inf))
    return torch.where(nearest > x, below, fixed) + (nearest - fixed).nan_to_num(0.0)


def round_up(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The smallest values of `dtype` that are not below `x`."""
    return -round_down(-x, dtype)


@fused
def sum_bracket(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The floats next below and above a + b, which are one float when the sum is exact.

    Knuth's error-free sum says to which side it was rounded. A little over half an ulp, added in
    that direction, then rounds to the neighbour.
    """
    total = a + b
    share, info = total - a, torch.finfo(total.dtype)
    side = ((b - share) - ((total - share) - a)).sign()
    step = (side * (total.abs() * (info.eps / 2 * (1 + info.eps)) + info.tiny * info.eps)).detach()
    other = total + torch.where(step.isnan(), 0.0, step)
    return torch.minimum(total, other), torch.maximum(total, other)


@fused
def reach(lower: Tensor, upper: Tensor, centre: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`, at least the distance from `centre` to either end, and at least `floor`."""
    distance = torch.maximum(upper - centre, centre - lower).to(dtype)
    return (distance * (1 + gamma(3, dtype))).clamp_min(floor(dtype))


@fused
def spread(coefficients: Tensor, radius: Tensor, axis: int) -> Tensor:
    """How far a linear function can move when its arguments move by `radius`, up to rounding."""
    return (coefficients.abs() * radius).sum(axis)


def sum_down(a: Tensor, b: Tensor) -> Tensor:
    return sum_bracket(a, b)[0]


def sum_up(a: Tensor, b: Tensor) -> Tensor:
    return sum_bracket(a, b)[1]


def total(terms: list[Tensor]) -> Tensor:
    """A lower bound on the sum of a few terms, each of which may have been rounded once."""
    return terms[0] if len(terms) == 1 else _total(*terms)


@fused
def _total(*terms: Tensor) -> Tensor:
    dtype = reduce(torch.promote_types, (term.dtype for term in terms))
    first, *rest = (term.to(dtype) for term in terms)
    value, size = sum(rest, first), sum((term.abs() for term in rest), first.abs())
    return value - gamma(len(terms) + 3, dtype) * size


def proved(lower: Tensor) -> Tensor:
    """Lower bounds with every overflow and NaN replaced by minus infinity."""
    return lower.nan_to_num(-math.inf, -math.inf, -math.inf)


@dataclass(frozen=True)
class Precision:
    """The number formats of one bound.

    Rounding in the `centre` does not shrink with the set, so it can be given a wider format than
    `dtype`, which serves everything else. With `execution`, the bound also covers a run of the
    network in that format, in any order of summation.
    """

    dtype: torch.dtype = torch.float32
    centre: torch.dtype = torch.float32
    execution: torch.dtype | None = None


@contextmanager
def _setting(owner: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def standard_arithmetic() -> Iterator[None]:
    """Switch off whatever breaks the model above, and restore the caller's settings afterwards.

    That is TF32, bfloat16 products, autocast, and the libraries (cuDNN, NNPACK) that may choose a
    Winograd or FFT convolution.
    """
    backends: Any = torch.backends
    with ExitStack() as stack:
        for products in (backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv):
            stack.enter_context(_setting(products, "fp32_precision", "ieee"))
        stack.enter_context(_setting(backends.cudnn, "enabled", False))
        stack.enter_context(backends.nnpack.flags(enabled=False))
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        yield
