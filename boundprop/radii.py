"""How far a perturbation can grow: a bracket between a proof and a counterexample.

A radius is a factor on the specification (`specs/growth.py`). From 1 it doubles while proofs hold,
and then bisects. Where `verify` leaves a gap, an attack narrows the bracket from above. All inputs
walk the same tree of factors, so those at one node share a batch.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from boundprop import verifier
from boundprop.errors import SpecError
from boundprop.io.models import Model, load
from boundprop.results import Counterexample, Result, Results, Status
from boundprop.specs import checks
from boundprop.specs.frequency import Fourier
from boundprop.specs.frequency.bands import mask_of
from boundprop.specs.growth import grown, grows_by_input, with_fixed_kernels
from boundprop.specs.spec import Spec, check_spec

# Below this factor, the search gives up on a proof.
SMALLEST = 2**-10
_PROVED, _UNBROKEN = {Status.VERIFIED}, {Status.VERIFIED, Status.UNKNOWN}


@dataclass(frozen=True, eq=False)
class Radius:
    """One input's bracket.

    Attributes:
        proved: The largest factor that was verified, or 0 if none was.
        broken: The smallest factor that was falsified, or infinity if none was.
        counterexample: The one found at `broken`.
    """

    proved: float = 0.0
    broken: float = math.inf
    counterexample: Counterexample | None = None
    misclassified: bool = False
    seconds: float = 0.0

    def __repr__(self) -> str:
        return f"Radius(proved={self.proved:.4g}, broken={self.broken:.4g})"

    def _after(self, factor: float, result: Result) -> "Radius":
        known = replace(
            self, misclassified=result.misclassified, seconds=self.seconds + result.seconds
        )
        if result.status == Status.FALSIFIED:
            return replace(known, broken=factor, counterexample=result.counterexample)
        return replace(known, proved=factor) if result.status == Status.VERIFIED else known


def certified_radius(
    net: Model,
    spec: Spec,
    *,
    largest: float = 8.0,
    precision: float = 0.05,
    timeout: float = 2.0,
    **options: Any,
) -> list[Radius]:
    """For each input, the factors by which the specification can and cannot grow.

    Args:
        largest: The largest factor that is tried.
        precision: The search ends when its bracket is this share of its upper end.
        timeout: Seconds of work for each input at each factor.
        options: As for `verify`.
    """
    check_spec(spec)
    if not checks.finite("largest", largest) >= 1:
        raise SpecError(f"largest must be at least 1, not {largest!r}")
    if not 1e-9 <= checks.finite("precision", precision) < 1:
        raise SpecError(f"precision must be at least 1e-9 and below 1, not {precision!r}")
    network, spec = load(net, spec.images.shape[1:]), with_fixed_kernels(spec, largest)
    search = _Bisection(spec, largest, precision)
    prove = partial(verifier.verify, network, timeout=timeout, **options)
    if (hunt := options.get("attack", True)) is False:
        search.run(prove, _PROVED)
        return search.radii

    method, device = None if hunt is True else hunt, options.get("device")
    attack = partial(verifier.attack, network, method=method, timeout=timeout, device=device)
    # An input that is broken at the factor 0 needs no search.
    search.probe(prove, dict.fromkeys(range(len(spec)), 0.0), _UNBROKEN)
    search.run(prove, _PROVED)
    search.brackets = [
        (min(high, largest), radius.broken)
        for (_, high), radius in zip(search.brackets, search.radii, strict=True)
    ]
    search.run(attack, _UNBROKEN)
    return search.radii


class _Bisection:
    """For each input, a factor at which a test passed and one at which it did not."""

    def __init__(self, spec: Spec, largest: float, precision: float) -> None:
        self.spec, self.largest, self.precision = spec, largest, precision
        self.brackets = [(0.0, math.inf)] * len(spec)
        self.radii = [Radius()] * len(spec)

    def run(self, test: Callable[[Spec], Results], passed: set[Status]) -> None:
        while True:
            factors = {n: f for n, ends in enumerate(self.brackets) if (f := self._next(*ends))}
            if not factors:
                return
            self.probe(test, factors, passed)

    def _next(self, low: float, high: float) -> float | None:
        if high == math.inf:
            return min(2 * low or 1.0, self.largest) if low < self.largest else None
        if high <= SMALLEST or high - low <= self.precision * high:
            return None
        return (low + high) / 2 if low else high / 4

    def probe(
        self, test: Callable[[Spec], Results], factors: dict[int, float], passed: set[Status]
    ) -> None:
        together, groups = grows_by_input(self.spec), defaultdict(list)
        for n, factor in factors.items():
            groups[None if together else factor].append(n)
        for shared, index in groups.items():
            spec = grown(self.spec, [factors[n] for n in index] if together else shared, index)
            for n, result in zip(index, test(spec), strict=True):
                (low, high), factor = self.brackets[n], factors[n]
                self.brackets[n] = (factor, high) if result.status in passed else (low, factor)
                self.radii[n] = self.radii[n]._after(factor, result)


@dataclass(frozen=True, eq=False)
class Spectrum:
    """How strong the waves of each of B bands can be, in pixel values, on each of N images.

    Attributes:
        bands: B x H x W masks on the `fftshift` grid.
        proved, broken: B x N. The ends of the bracket on `pixel_eps`.
        misclassified: N.
    """

    bands: Tensor
    proved: Tensor
    broken: Tensor
    misclassified: Tensor
    seconds: Tensor

    def grid(self, end: str = "proved") -> Tensor:
        """H x W: the median over correctly classified images, and NaN outside the bands."""
        checks.one_of("end", end, ("proved", "broken"))
        grid = torch.full(self.bands.shape[1:], math.nan, dtype=torch.float64, device="cpu")
        for band, radii in zip(self.bands, getattr(self, end)[:, ~self.misclassified], strict=True):
            grid[band] = statistics.median_low(radii.tolist() or [math.nan])
        return grid


def spectrum_bands(bands: int | Iterable[Any], size: Sequence[int]) -> Tensor:
    """Bands as B x H x W masks. R gives each frequency of `lowpass(R)` with its partner."""
    rows, columns = (torch.arange(n, device="cpu") - n // 2 for n in size)
    if isinstance(bands, Iterable):
        masks = [mask_of(band, rows, columns) for band in bands]
        if not masks:
            raise SpecError("the list of bands is empty")
        return torch.stack(masks)
    checks.whole("bands", bands, 1)

    def at(k: int, m: int) -> Tensor:
        return ((rows - k) % size[0] == 0)[:, None] & ((columns - m) % size[1] == 0)

    pairs: dict[frozenset[tuple[int, int]], Tensor] = {}
    for k in rows[rows.abs() < bands].tolist():
        for m in columns[columns.abs() < bands].tolist():
            partners = frozenset((s * k % size[0], s * m % size[1]) for s in (1, -1))
            pairs[partners] = at(k, m) | at(-k, -m)
    return torch.stack([*pairs.values()])


def certified_spectrum(
    net: Model,
    images: Any,
    labels: Any,
    bands: int | Iterable[Any] = 4,
    *,
    pixel_eps: float = 16 / 255,
    precision: float = 0.1,
    timeout: float = 0.5,
    **options: Any,
) -> Spectrum:
    """The certified radius of `Fourier(band, pixel_eps=...)` for each frequency or band.

    Args:
        bands: R, for each frequency of `lowpass(R)` alone, at any phase. Or a list of bands.
        pixel_eps: The strength from which the search starts.
        precision, timeout, options: As for `certified_radius`.
    """
    images = checks.finite("images", images)
    shape = checks.picture("certified_spectrum", images)
    checks.positive("pixel_eps", pixel_eps)
    network, masks = load(net, shape), spectrum_bands(bands, shape[1:])
    specs = (Spec(images, labels, Fourier(mask, pixel_eps=pixel_eps)) for mask in masks)
    options |= {"precision": precision, "timeout": timeout}
    found = [certified_radius(network, spec, **options) for spec in specs]

    def table(name: str) -> Tensor:
        values = [[getattr(radius, name) for radius in radii] for radii in found]
        return torch.tensor(values, dtype=torch.float64, device="cpu")

    proved, broken = table("proved") * pixel_eps, table("broken") * pixel_eps
    return Spectrum(
        masks, proved, broken, table("misclassified")[0].bool(), table("seconds").sum(0)
    )
