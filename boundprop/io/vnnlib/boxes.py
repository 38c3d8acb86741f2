"""Boxes of inputs whose ends are exact numbers, which float64 may not hold."""

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from boundprop.io.vnnlib.formula import End, Exact, to_float
from boundprop.regions import Hyperbox
from boundprop.specs.perturbation import Context, Perturbation, Step
from boundprop.specs.pixel import Pixels

# The tightest end known for each (input, whether it is the upper end).
Ends = Mapping[tuple[int, bool], End]


def tightened(ends: Iterable[End], base: Ends) -> dict[tuple[int, bool], End]:
    """Those of the ends that cut more off than `base` and the others do."""
    tightest: dict[tuple[int, bool], End] = {}
    for end in ends:
        key = end[:2]
        known = tightest.get(key) or base.get(key)
        if known is None or _cuts(end, known):
            tightest[key] = end
    return tightest


def _cuts(end: End, known: End) -> bool:
    if end.value == known.value:
        return (end.strict, end.widened) > (known.strict, known.widened)
    return (end.value < known.value) == end.upper


def crossed(own: Ends, base: Ends) -> tuple[End, End] | None:
    """A lower and an upper end, one of them in `own`, between which there is no number."""
    for (variable, upper), end in own.items():
        other = own.get((variable, not upper)) or base.get((variable, not upper))
        if other is not None:
            low, high = (other, end) if upper else (end, other)
            if low.value >= high.value and (low.value > high.value or low.strict or high.strict):
                return low, high
    return None


class ExactBoxes(Perturbation):
    """N boxes of P inputs. Each has the ends in `base`, but for those that it has of its own.

    Attributes:
        nearest, outer, inner: 2 x N x P. The lower and upper ends, each rounded three ways.
            An end that is not given is infinite.
    """

    leading = True

    def __init__(self, base: Ends, own: Sequence[Ends], size: int) -> None:
        self._ends = [ChainMap(dict(ends), base) for ends in own]  # type: ignore[arg-type]
        table = np.empty((3, 2, len(own), size))
        table[:, 0], table[:, 1] = -math.inf, math.inf
        for boxes, ends in (
            (slice(None), base),
            *((slice(n, n + 1), e) for n, e in enumerate(own)),
        ):
            if ends:
                variable, side = np.array(list(ends)).T
                rounded = np.array([_rounded(end) for end in ends.values()])
                table[:, :, boxes].transpose(1, 3, 0, 2)[side, variable] = rounded[..., None]
        self.nearest, self.outer, self.inner = torch.from_numpy(table)

    def __repr__(self) -> str:
        return f"ExactBoxes({len(self._ends)} of {self.outer.shape[2]} inputs)"

    def bind(self, context: Context) -> Step:
        inner = torch.where(self.inner[0] > self.inner[1], self.nearest, self.inner)
        lower, upper, *within = torch.cat([self.outer, inner]).to(context.images.device)
        return Pixels.clipped(Hyperbox(lower, upper, (within[0], within[1])), context)

    def around(self, input: Tensor) -> list[int]:
        """The boxes that hold `input` once they are rounded to its format."""
        x, (lower, upper) = input.flatten().cpu(), self.nearest.to(input.dtype)
        return ((lower <= x) & (x <= upper)).all(1).nonzero()[:, 0].tolist()

    def member(self, box: int, input: Tensor) -> list[Exact]:
        """The exact inputs that the model, in its own format, receives as `input`.

        They are `input` itself, unless a range is so narrow that the format has no number in it
        and all of it rounds to the same one, as with `(== X_0 0.1)`. Then its middle stands in.
        """
        x = input.flatten().cpu()
        values: list[Exact] = list(map(Decimal.from_float, x.tolist()))
        outside = (x < self.inner[0, box]) | (x > self.inner[1, box])
        for i in (
            (outside & (self.nearest[:, box].to(x.dtype) == x).all(0)).nonzero()[:, 0].tolist()
        ):
            values[i] = sum(
                Fraction(self._ends[box][i, side].value) for side in (False, True)
            ) / Fraction(2)
        return values


def _rounded(end: End) -> tuple[float, float, float]:
    """An end rounded to the nearest float64, outward, and inward to one that it admits."""
    nearest, outward = to_float(end.value), math.inf if end.upper else -math.inf
    exact = Decimal.from_float(nearest)
    if exact == end.value:
        avoided = end.strict or end.widened
        return nearest, nearest, math.nextafter(nearest, -outward) if avoided else nearest
    if (exact < end.value) == end.upper:
        return nearest, math.nextafter(nearest, outward), nearest
    return nearest, nearest, math.nextafter(nearest, -outward)
