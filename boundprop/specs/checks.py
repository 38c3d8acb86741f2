"""Checks on what users pass, each raising an error that names the value."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from boundprop.errors import SpecError


def finite(name: str, value: Any) -> Tensor:
    """`value` as a new float64 tensor, with no NaN or infinity."""
    try:
        tensor = _copied(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SpecError(f"{name} must be a number or an array of numbers, not {value!r}") from error
    if tensor.numel() and not all(map(math.isfinite, tensor.detach().aminmax())):
        where = (~tensor.isfinite()).nonzero()[0].tolist()
        place = f" at {where}" if where else ""
        raise SpecError(f"{name} must be finite, but holds {tensor[tuple(where)].item()}{place}")
    return tensor


def _copied(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    if isinstance(value, str | bytes) or value is None:
        raise TypeError
    return torch.from_numpy(np.array(value, dtype=np.float64, order="C"))


def non_negative(name: str, value: Any) -> Tensor:
    tensor = finite(name, value)
    if (tensor < 0).any():
        raise SpecError(f"{name} must not be negative, but holds {tensor.min().item():g}")
    return tensor


def number(name: str, value: Any) -> float:
    tensor = finite(name, value)
    if tensor.ndim:
        raise SpecError(f"{name} must be one number, not {value!r}")
    return tensor.item()


def positive(name: str, value: Any) -> None:
    if number(name, value) <= 0:
        raise SpecError(f"{name} must be positive, not {value!r}")


def span(name: str, value: Any) -> tuple[float, float]:
    """A pair (lo, hi) of finite numbers with lo <= hi."""
    pair = finite(name, value)
    if pair.shape != (2,):
        raise SpecError(f"{name} must be a pair (lo, hi), not {value!r}")
    lo, hi = pair.tolist()
    if lo > hi:
        raise SpecError(f"{name} is an empty range: lo = {lo!r} exceeds hi = {hi!r}")
    return lo, hi


def one_of(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise SpecError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def whole(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise SpecError(f"{name} must be a whole number, at least {least}, not {value!r}")


def classes(name: str, value: Any) -> Tensor:
    """One class or a list of them, as a 1-D integer tensor."""
    tensor = finite(name, value).detach()
    if tensor.squeeze().ndim > 1:
        raise SpecError(f"{name} must be a list of classes, not of shape {tuple(tensor.shape)}")
    if not tensor.equal(whole := tensor.round()):
        raise SpecError(f"{name} must be whole numbers, not {tensor[tensor != whole][0].item():g}")
    return tensor.flatten().long()


def picture(name: str, images: Tensor) -> tuple[int, int, int]:
    """The C, H and W of a batch, for `name`, which takes no other kind of input."""
    if images.ndim != 4:
        raise SpecError(f"{name} needs images of shape N x C x H x W, not {tuple(images.shape)}")
    return images.shape[1], images.shape[2], images.shape[3]


def broadcast(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    try:
        return tensor.expand(shape)
    except RuntimeError as error:
        found = tuple(tensor.shape)
        raise SpecError(f"{name} has shape {found}, which does not fit {tuple(shape)}") from error


def in_clip_range(name: str, tensor: Tensor, clip: tuple[float, float] | None) -> None:
    least, most = (end.item() for end in tensor.detach().aminmax())
    if clip is not None and (least < clip[0] or most > clip[1]):
        if least >= 0 and 2 * clip[1] < most <= np.iinfo(np.uint8).max:
            cause = "they look like 0-255, so divide them by 255"
        else:
            cause = (
                "if they are already normalised, move that step into the model or pass clip=None"
            )
        raise SpecError(
            f"{name} run from {least:g} to {most:g}, outside the clip range {clip}: {cause}"
        )
