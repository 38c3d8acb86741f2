"""Bands: which frequencies may change, and values given for each of them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from boundprop.errors import SpecError
from boundprop.specs import checks


@dataclass(frozen=True, repr=False)
class Ring:
    """The frequencies with lo <= max(|k|, |l|) < hi. With no `hi`, all from `lo` on."""

    lo: int
    hi: int | None

    def __repr__(self) -> str:
        if self.hi is None:
            return f"highpass({self.lo})"
        return f"bandpass({self.lo}, {self.hi})" if self.lo else f"lowpass({self.hi})"


def lowpass(radius: int) -> Ring:
    """The frequencies with max(|k|, |l|) < radius."""
    checks.whole("the radius of lowpass", radius, 1)
    return Ring(0, radius)


def bandpass(lo: int, hi: int) -> Ring:
    """The frequencies with lo <= max(|k|, |l|) < hi."""
    checks.whole("lo of bandpass", lo, 0)
    checks.whole("hi of bandpass", hi, lo + 1)
    return Ring(lo, hi)


def highpass(radius: int) -> Ring:
    """All frequencies but those of `lowpass(radius)`. `highpass(0)` is the full band."""
    checks.whole("the radius of highpass", radius, 0)
    return Ring(radius, None)


def check_band(band: Any) -> None:
    if not isinstance(band, Ring):
        _as_mask(band)


def _as_mask(band: Any) -> Tensor:
    advice = "band must be lowpass(R), bandpass(lo, hi), highpass(R) or a 2-D boolean mask"
    try:
        mask = checks.finite("band", band)
    except SpecError as error:
        raise SpecError(f"{advice}, not {band!r}") from error
    if mask.ndim != 2 or ((mask != 0) & (mask != 1)).any():
        raise SpecError(f"{advice}, not {band!r}")
    if not mask.any():
        raise SpecError("the band is empty: its mask has no true entry")
    return mask.bool()


def mask_of(band: Any, rows: Tensor, columns: Tensor) -> Tensor:
    """The band on the grid whose rows and columns have the given frequencies."""
    grid = f"{len(rows)} x {len(columns)}"
    if not isinstance(band, Ring):
        mask = _as_mask(band)
        if mask.shape != (len(rows), len(columns)):
            raise SpecError(f"the band's mask has shape {tuple(mask.shape)}; the grid is {grid}")
        return mask.to(rows.device)
    distance = torch.maximum(rows.abs()[:, None], columns.abs())
    mask = distance >= band.lo if band.hi is None else (distance >= band.lo) & (distance < band.hi)
    if not mask.any():
        raise SpecError(f"the band is empty: {band} holds no frequency of a {grid} grid")
    return mask


def per_coefficient(name: str, value: Any, mask: Tensor, count: int, planes: int) -> Tensor:
    """A number for each frequency of a band, as n x planes x d, where n is 1 or `count`.

    A plain list follows the band row by row. Any other shape broadcasts to count x planes x grid.
    """
    tensor, d = checks.finite(name, value).to(mask.device), int(mask.sum())
    if tensor.ndim == 1:
        if len(tensor) not in (1, d):
            raise SpecError(f"{name} has {len(tensor)} values for a band of {d} frequencies")
        return tensor.expand(1, planes, d)
    n = count if tensor.ndim == 4 and len(tensor) > 1 else 1
    return checks.broadcast(name, tensor, (n, planes, *mask.shape))[:, :, mask]
